"""allreduce, the tape and the v1 optimizer, on two ranks of each upstream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from support.known_gradients import STEPS, gradient, plain_means, top_k_means

SHAPE = (4, 6)
TOP_K = np.stack([top_k_means(SHAPE, index) for index in range(2)])
PLAIN = np.stack([plain_means(SHAPE, index) for index in range(2)])


def assert_every_way_gives(by_rank, expected):
    assert_equal(*by_rank)
    assert by_rank[0]
    for way, result in by_rank[0].items():
        assert_allclose(result, expected, atol=1e-5, err_msg=way)


@pytest.mark.parametrize(
    "case",
    ["tape", "allreduce", "two_tapes_share_a_grace", "checkpoint", "own_compressor", "own_memory", "own_communicator"],
)
def test_each_tensor_is_compressed_with_its_own_memory(outcomes, case):
    assert_every_way_gives(outcomes[case], TOP_K)


def test_without_grace_the_tape_averages(outcomes):
    assert_every_way_gives(outcomes["stock_tape"], PLAIN)


def test_a_sum_is_the_mean_times_the_ranks(outcomes):
    assert_every_way_gives(outcomes["tape_sum"], 2 * TOP_K)


def test_both_positional_orders(outcomes):
    for results in outcomes["allreduce_by_position"]:
        assert_equal(results, {"mean": [1.5, 3], "sum": [3, 6], "stock mean": [1.5, 3], "stock sum": [3, 6]})


def test_shapes_and_types_are_kept(outcomes):
    for results in outcomes["shapes_and_types"]:
        assert len(results) == 32
        assert all(kept and np.all(mean == 1.5) for kept, mean in results)


def test_no_step_changes_an_input_or_an_earlier_result(outcomes):
    for rank, results in enumerate(outcomes["results_outlive_later_steps"]):
        expected = [[[number + rank] for number in range(4)], [[number + 0.5] for number in range(4)]]
        assert results == {"eager": expected, "function": expected}


def test_sparse_and_missing_gradients(outcomes, upstream):
    for results in outcomes["sparse_and_missing"]:
        assert len(results) == 4
        for (_, as_dense), (is_sparse, table, dense, unused) in results.items():
            assert is_sparse == (upstream == "horovod" and not as_dense)
            assert_array_equal(table, [[0.5, 0.5], [0.5, 0.5], [1, 1]])
            assert_array_equal(dense, 0.5)
            assert unused is None


def test_a_gradient_that_one_rank_lacks_counts_as_zero(outcomes):
    for means in outcomes["ranks_take_different_branches"]:
        assert_array_equal(means, [[1, 1], [2, 2], [0, 3]])


def test_a_head_that_no_rank_uses_in_a_step_loses_nothing(outcomes):
    mean = np.mean([computed for _, computed in outcomes["rotating_heads"]], axis=0)
    for results, _ in outcomes["rotating_heads"]:
        assert_allclose(results, mean, atol=1e-5)


def test_v1_optimizer_trains_and_resumes_from_a_saver(outcomes):
    assert_every_way_gives(outcomes["v1_optimizer"], -TOP_K.sum(axis=1))


def test_two_v1_optimizers_in_one_run(outcomes):
    assert_every_way_gives(outcomes["two_optimizers_in_one_run"], -TOP_K.sum(axis=1))


def test_v1_optimizer_without_grace(outcomes):
    for weights in outcomes["stock_v1_optimizer"]:
        assert_allclose(weights, -PLAIN.sum(axis=1), atol=1e-5)


def test_any_object_with_a_step_serves_without_grace_dl(outcomes):
    for rank, (results, names) in enumerate(outcomes["plain_objects"]):
        doubled = [[2 * gradient(SHAPE, rank, step, index) for step in range(STEPS)] for index in range(2)]
        assert_array_equal(results, [doubled, doubled])
        assert names == ["w:0", "w:0#2"] * STEPS


def test_every_kind_of_collective(outcomes):
    results, other_rank = outcomes["communicators"]
    assert_equal(results, other_rank)
    assert_allclose(results["topk:0.25,communicator=broadcast"], TOP_K, atol=1e-5)
    assert_allclose(results["fp16"], PLAIN, atol=5e-3)
    for spec, means in results.items():
        assert np.corrcoef(means.sum(axis=1).ravel(), PLAIN.sum(axis=1).ravel())[0, 1] > 0.5, spec


def test_powersgd_takes_its_tensorflow_arguments(outcomes):
    assert_allclose(outcomes["powersgd_signature"][0], np.outer(np.arange(1, 9), np.arange(1, 7)), rtol=1e-4)


def test_signatures_show_grace(outcomes):
    assert outcomes["signatures"] == [[True] * 7] * 2


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        *(
            (f"compression in {where}", ["grace", "compression"])
            for where in ("allreduce", "the tape", "the optimizer", "Keras")
        ),
        ("adasum", ["grace", "Adasum"]),
        ("option", ["grace cannot be combined"]),
        ("string in allreduce", ["topk:0.01", "once"]),
        ("string in the tape", ["topk:0.01", "once"]),
        ("misspelt string", ["topq", "topk"]),
        ("compressor for a communicator", ["TopKCompressor", "grace_from_params"]),
        ("unnamed", ["name="]),
        ("unnamed step", ["name"]),
        ("sum of a vote", ["majority vote"]),
        ("xla", ["XLA", "jit_compile=False"]),
        ("other framework", ["torch", "tensorflow"]),
    ],
)
def test_mistakes_are_named(outcomes, mistake, words):
    for failures in outcomes["refusals"]:
        classes, message = failures[mistake]
        assert "SettingsError" in classes, message
        assert all(word in message for word in words), message


def test_ranks_that_disagree_both_hear_of_it(outcomes):
    for _, message in outcomes["ranks_disagree"]:
        assert "DisagreementError" in message and "0.25" in message and "0.5" in message


class TestHorovodOnly:
    @pytest.fixture
    def upstream(self):
        return "horovod"

    def test_predivide_cancels_out(self, outcomes):
        assert_every_way_gives(outcomes["predivide"], TOP_K)

    def test_several_backward_passes_make_one_exchange(self, outcomes):
        for results in outcomes["backward_passes"]:
            assert set(results) == {"eager", "function", "session"}
            for weights, exchanges in results.values():
                assert_allclose(weights, -TOP_K.sum(axis=1), atol=1e-5)
                assert exchanges == STEPS

    def test_local_variables_stay_local(self, outcomes):
        assert outcomes["local_variables"] == [[[-3, -1]] * 2, [[-3, -2]] * 2]

    def test_a_process_set_leaves_the_other_ranks_out(self, outcomes):
        for rank, means in enumerate(outcomes["process_set"]):
            assert_array_equal(means, [[gradient(SHAPE, rank, step, i) for step in range(STEPS)] for i in range(2)])

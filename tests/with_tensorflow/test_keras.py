"""Keras 3, on two ranks of each upstream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from support.known_gradients import STEPS, top_k_means


def test_fit_equals_one_process_on_both_batches(outcomes):
    (expected, results), (_, other_rank) = outcomes["fit_equals_one_process"]
    assert_equal(results, other_rank)
    assert len(results) == 4
    for way, weights in results.items():
        assert_allclose(weights, expected, atol=1e-5, err_msg=way)


def test_callbacks_leave_identical_weights_and_metrics(outcomes):
    results, other_rank = outcomes["callbacks"]
    assert_equal(results, other_rank)
    assert results["grace"]["steps"] == STEPS
    for result in results.values():
        assert np.isfinite(result["weights"]).all() and result["history"]["loss"][0] > 0
        assert result["history"]["lr"] == [pytest.approx(0.0075)]


def test_all_ranks_skip_a_step_that_overflows_on_one(outcomes):
    results, other_rank = outcomes["one_rank_overflows"]
    assert_equal(results, other_rank)
    assert len(results) == 3
    for weights, updates, scale in results.values():
        assert np.isfinite(weights).all()
        assert (updates, scale) == (STEPS - 1, 2.0**7)


def test_broadcast_and_tape_take_keras_variables(outcomes):
    results, other_rank = outcomes["tape_with_keras_variables"]
    assert_equal(results, other_rank)
    for before, after in results.values():
        assert np.isfinite(after).all() and (before != after).any()


@pytest.mark.parametrize("how", ["load_model", "load_weights", "tf.train.Checkpoint"])
def test_a_resumed_run_is_bit_identical(outcomes, how):
    for never_stopped, resumed, _ in outcomes["resume"]:
        assert_array_equal(resumed[how], never_stopped)


def test_plain_keras_loads_a_saved_model(outcomes):
    assert [plain for _, _, plain in outcomes["resume"]] == [(True, STEPS)] * 2


def test_all_ranks_go_on_from_the_file_of_rank_0(outcomes):
    results, other_rank = outcomes["all_ranks_load_one_file"]
    assert_equal(results, other_rank)
    for before, after, updates in results.values():
        assert (before != after).any() and updates == 2 * STEPS


def test_a_model_that_only_rank_0_loaded_trains_on(outcomes):
    first, second = outcomes["only_rank_0_loads"]
    assert_equal(first, second)
    assert first[1:] == (2 * STEPS, 0)


def test_under_xla_it_says_how_to_turn_xla_off(outcomes):
    for failures in outcomes["keras_under_xla"]:
        assert ["jit_compile=False" in message for _, message in failures] == [True, True]


def test_memory_follows_a_changing_loss_scale(outcomes):
    for weights, scale in outcomes["tape_with_a_loss_scale"]:
        assert scale == 4 * 2**STEPS
        assert_allclose(weights, -top_k_means((4, 6)).sum(axis=0), atol=1e-5)


def test_sync_batch_norm_uses_all_ranks(launched):
    assert_allclose(launched("horovod")["sync_batch_norm"], [[[-1], [-1]], [[1], [1]]], atol=1e-5)


def test_elastic_state_comes_from_rank_0(launched):
    first, second = launched("horovod")["elastic_state"]
    assert_equal(first, second)
    assert second[1] == 0 and second[2][0] == 1 and second[2][2].any()


def test_elastic_state_rolls_each_ranks_memory_back_with_the_model(launched):
    for (weights, memory), (weights_again, memory_again) in launched("horovod")["elastic_rollback"]:
        assert (weights == weights_again).all() and memory == memory_again

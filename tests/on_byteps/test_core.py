"""The patched core, server and stock torch calls, on clusters of two shapes."""

from pathlib import Path

import numpy as np
import pytest
import torch

from support.byteps_cluster import cluster
from support.launch import run_cases

WORKER = Path(__file__).with_name("core_worker.py")


@pytest.fixture(scope="module", params=[(2, 1), (3, 2)], ids=["2 workers, 1 server", "3 workers, 2 servers"])
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def size(shape):
    return shape[0]


@pytest.fixture(scope="module")
def outcomes(shape, tmp_path_factory):
    env = {"SCRATCH": tmp_path_factory.mktemp("scratch"), "BYTEPS_TIMEOUT": 120}
    return run_cases(lambda command: cluster(shape[0], command, servers=shape[1], env=env), WORKER)


def test_1000_steps_give_no_wrong_sum(outcomes, size):
    assert outcomes["wrong_sums_in_1000_steps"] == [0] * size


@pytest.mark.parametrize(
    "case", ["wrong_sums_around_the_partition_size", "thousands_of_names_in_any_order", "sums_are_in_rank_order"]
)
def test_no_sum_is_wrong(outcomes, size, case):
    assert outcomes[case] == [[]] * size


def test_the_next_round_does_not_overwrite_a_slow_workers_sum(outcomes, size):
    assert outcomes["a_frozen_worker_gets_the_sum"] == [([size], [100 * size])] * size


def test_an_exchange_starts_before_the_others_have_joined(outcomes, size):
    results = outcomes["starting_waits_for_nobody"]
    assert results[0][0] is False
    assert [joined for _, joined in results] == [list(range(size))] * size


def test_a_gather_joins_any_lengths(outcomes, size):
    assert outcomes["gather_of_very_different_lengths"] == [True] * size


def test_the_upload_of_a_gather_does_not_grow_with_the_workers(outcomes, size):
    for sent, received in outcomes["wire_bytes_of_a_gather"]:
        assert 0 < sent - 100_000 < 200
        assert 0 < received - 100_000 * (size - 1) < 300


def test_exchanges_that_disagree_fail_on_every_rank_and_the_name_stays_usable(outcomes, size):
    for messages, afterwards in outcomes["exchanges_that_disagree"]:
        assert all(f"disagree on odd: rank {size - 2} sums" in message for message in messages.values())
        assert f"rank {size - 1} sums 8192000 bytes" in messages["length"]
        assert f"rank {size - 1} sums 16 bytes of float64" in messages["type"]
        assert f"rank {size - 1} gathers" in messages["kind"]
        assert afterwards == [size]


def test_a_key_with_another_size_or_type_is_named_and_stays_usable(outcomes, size):
    for messages, *afterwards in outcomes["keys_that_change"]:
        assert "byteps.fixed was first used for 4 float32 values, and now for 5 float32" in messages["size"]
        assert "now for 0 float32" in messages["empty"]
        assert "now for 4 int32" in messages["type"]
        assert "disagree on the key byteps.uneven" in messages["ranks"]
        assert "rank 0 has 4 float32" in messages["ranks"]
        assert afterwards == [[size] * 4] * 2


def test_an_out_of_place_call_keeps_its_input(outcomes, size):
    assert outcomes["out_of_place"] == [([sum(range(size + 1))] * 3, [rank + 1] * 3) for rank in range(size)]


def test_inf_nan_and_denormals_survive(outcomes, size):
    for single, half in outcomes["special_values"]:
        np.testing.assert_array_equal(single[:3], [np.inf, -np.inf, np.nan])
        assert single.view(np.int32)[3] == 71362 * size
        np.testing.assert_array_equal(half, [np.inf, -np.inf, np.nan, 0] * 4)


def test_types_and_shapes_are_kept(outcomes, size):
    for dtypes, results, empty, scalar in outcomes["types_and_shapes"]:
        for dtype, result in zip(dtypes, results):
            torch.testing.assert_close(result, torch.tensor([0, sum(range(size + 1))]).to(dtype))
        assert empty == (0, 3)
        assert scalar.tolist() == size


def test_waiting_releases_the_gil(outcomes, size):
    assert outcomes["waiting_lets_other_threads_run"] == [size] * size


def test_idle_nodes_do_not_poll(outcomes, shape):
    used = outcomes["cpu_seconds_of_an_idle_second"][0]
    assert len(used) == sum(shape) + 1
    assert max(used) < 0.1


def test_nodes_listen_on_loopback_and_name_no_shared_file(outcomes, shape):
    for listening, files in outcomes["what_the_cluster_holds"]:
        assert listening == ["127.0.0.1"] * (sum(shape) + 1)
        assert files == []


def test_a_broadcast_keeps_every_bit(outcomes):
    for received, expected in outcomes["broadcast_of_awkward_tensors"]:
        assert received == expected


def test_optimizer_state_is_broadcast_without_a_step(outcomes):
    for weights, lr, average in outcomes["broadcast_of_optimizer_state"]:
        assert (weights, lr) == ([1] * 4, 0.5)
        assert average == pytest.approx([0, 0.1, 0.2, 0.3])


def test_the_stock_optimizer_takes_any_gradient(outcomes, size):
    expected = [[2, 2], [2, 2, 2], [0, 2, 4, 6, 8, 10], [2, 2] * size]
    assert outcomes["stock_optimizer_with_awkward_gradients"] == [expected] * size


def test_the_methods_keep_their_promises(outcomes):
    first, *others = outcomes["promises_of_the_methods"]
    assert all(other == first for other in others)

"""Ranks that disagree or fall silent, on three real processes of each transport."""

import json
from functools import lru_cache
from pathlib import Path

import pytest

from support.launch import OWN_NETWORK, run, run_cases
from support.real_job import TRANSPORTS, launcher

DIFFERENCES = {
    "method": "compressor is topk on ranks 0, 2, randomk on rank 1",
    "setting": "compress_ratio is 0.25 on ranks 0, 2, 0.5 on rank 1",
    "memory": "memory is residual on ranks 0, 2, none on rank 1",
    "communicator": "communicator is allgather on ranks 0, 2, broadcast on rank 1",
    "seed": "seed is 0 on ranks 0, 2, 7 on rank 1",
    "shape": "'b' is float32 of shape (16, 16) on ranks 0, 2, float32 of shape (16, 8) on rank 1",
    "dtype": "'b' is float32 of shape (16, 16) on ranks 0, 2, float16 of shape (16, 16) on rank 1",
    "one tensor less": "'b' is float32 of shape (16, 16) on ranks 0, 2, absent on rank 1",
    "one tensor more": "'c' is absent on ranks 0, 2, float32 of shape (3,) on rank 1",
    "order": "the place of 'a' among the tensors is 0 on ranks 0, 2, 1 on rank 1",
    "version": "version is 1.1 on ranks 0, 2, 9.9 on rank 1",
    "checkpoints": "steps that 'a' has taken is 1 on ranks 0, 2, 2 on rank 1",
    "in training": "compress_ratio is 0.25 on ranks 0, 2, 0.5 on rank 1",
}
#: Two buckets: the check, then one gather or two sums for each.
COLLECTIVES = {"topk:0.25": 3, "efsignsgd": 3, "none": 3, "powersgd:1": 5}
POINTS = [[spec, number] for spec, count in COLLECTIVES.items() for number in range(count)]
MOMENTS = ["at the first step", "in a round", "with overlap", "in settle"]
on_each_transport = pytest.mark.parametrize("transport", TRANSPORTS)


@lru_cache(maxsize=None)
def outcomes(transport):
    worker = Path(__file__).with_name("living_worker.py")
    start = [*OWN_NETWORK, *launcher(transport, 3)]
    arguments = transport, json.dumps(POINTS), json.dumps(MOMENTS)
    return run_cases(lambda command: run([*start, *command], timeout=400), worker, *arguments)


@on_each_transport
@pytest.mark.parametrize("case", DIFFERENCES)
def test_every_rank_hears_how_they_differ(transport, case):
    for kind, message, seconds in outcomes(transport)[case]:
        assert kind == "DisagreementError"
        assert DIFFERENCES[case] in message
        assert seconds < 30


@on_each_transport
@pytest.mark.parametrize("point", POINTS, ids=str)
def test_a_step_that_a_rank_leaves_changes_nothing_or_is_not_built_on(transport, point):
    first, odd, third = outcomes(transport)[f"silence {point}"]
    for found in (first, odd, third):
        assert found["as_before"] or "failed halfway" in found["saving"][1]
        assert found["as_before"] or point[1] > 0
    for found in (first, third):
        assert found["step"][0] == "TransportError" and "within 0.3 s" in found["step"][1]
        assert ("no longer line up" if found["as_before"] else "failed halfway") in found["next_step"][1]


@on_each_transport
@pytest.mark.parametrize("when", MOMENTS)
def test_a_silent_rank_ends_an_exchange_of_updates_and_nothing_builds_on_it(transport, when):
    first, _, third = outcomes(transport)[f"updates {when}"]
    for (kind, message, _), (_, refusal, _) in (first, third):
        assert kind == "TransportError" and "within 0.3 s" in message
        assert "no longer line up" in refusal or "failed halfway" in refusal


@on_each_transport
def test_control_c_ends_a_wait_and_no_step_follows_it(transport):
    first, _, third = outcomes(transport)["Ctrl-C"]
    for seconds, steps, refusal in (first, third):
        assert seconds < 60 and steps == 1 and "no longer line up (KeyboardInterrupt" in refusal


def test_a_timeout_stops_every_object_on_its_process_group_and_no_other():
    """There collectives are matched by their order, so a late rank would pair the next one with the wrong one."""
    first, _, third = outcomes("distributed")["another object"]
    for (timeout, refusal), on_another_group in (first, third):
        assert "within 0.3 s" in timeout and "no longer line up" in refusal and on_another_group is None


def test_join_is_refused_by_name_in_a_first_step_and_a_later_one():
    first, _, third = outcomes("horovod")["join"]
    for kind, message, _ in first + third:
        assert kind == "SettingsError" and "hvd.join() cannot be combined with grace" in message


@pytest.mark.parametrize("case, step", [("rank 0 ahead", 2), ("rank 0 behind", 1)])
def test_after_a_broken_commit_each_memory_fits_the_model_of_rank_0(case, step):
    assert outcomes("horovod")[case] == [(step, step, True, None)] * 3


def test_a_gather_beyond_horovods_counters_is_refused():
    assert all("8 GiB" in message for _, message, _ in outcomes("horovod")["too much to gather"])


@on_each_transport
def test_a_short_soak_loses_nothing(transport):
    for found in outcomes(transport)["soak"]:
        assert found["identical"] and found["lost"] < 1e-4


@pytest.mark.parametrize("transport", ["horovod", "byteps"])
def test_the_launcher_and_its_ranks_listen_on_loopback_only(transport):
    assert set(outcomes(transport)["listeners"][0]) == {"127.0.0.1"}

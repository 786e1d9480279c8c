"""Training goes on when workers come and go. The jobs mostly wait, so they run together."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.launch import BIN, OWN_NETWORK, run
from updates.harness import Expected, assert_close, assert_identical

HERE = Path(__file__).parent
#: Horovod drops whole hosts, so each worker has its own spelling of loopback.
HOSTS = ["localhost", "127.0.0.1", "127.0.1", "127.1"]
UPDATES = "topk:0.1,every=3,outer_lr=1.4,outer_momentum=0.5,overlap=true"


def run_elastically(folder, *worker):
    (folder / "hosts").write_text("".join(f"{host}:1\n" for host in HOSTS[:2]))
    discover = folder / "discover"
    discover.write_text(f"#!/bin/sh\ncat '{folder}/hosts'\n")
    discover.chmod(0o755)
    command = [BIN / "horovodrun", "-np", 2, "--min-np", 1, "--max-np", 4, "--host-discovery-script", discover]
    command += ["--network-interface", "lo", "--elastic-timeout", 12, "--gloo-timeout-seconds", 300]
    run([*OWN_NETWORK, *command, sys.executable, *worker], linger=30)


def by_stage(records_by_host):
    stages = {}
    for host, records in records_by_host.items():
        for record in records:
            if record["event"] == "start":
                stage = stages.setdefault((record["step"], record["size"]), {}).setdefault(host, [])
            stage.append(record)
    return [stages[key] for key in sorted(stages)]


def under_horovodrun(folder):
    """Each host's records, by the job's stage: two workers, four, three, two again, one."""
    run_elastically(folder, HERE / "elastic_worker.py", folder, *HOSTS)
    return by_stage({host: torch.load(folder / f"{host}.pt", weights_only=False) for host in HOSTS})


def with_updates(folder):
    """The same, of two workers, three, two again and one."""
    run_elastically(folder, HERE / "elastic_updates_worker.py", folder, UPDATES, *HOSTS[:3])
    return by_stage({host: pickle.loads((folder / host).read_bytes()) for host in HOSTS[:3]})


def under_torchrun(folder):
    # With a shared store, torchrun 2.13 never tells a node that joins late where the store is.
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    run([*OWN_NETWORK, sys.executable, HERE / "two_nodes.py", folder], env=variables, linger=30)
    return torch.load(folder / "checkpoint.pt")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with ThreadPoolExecutor(3) as pool:
        yield {
            "horovod": pool.submit(under_horovodrun, tmp_path_factory.mktemp("horovod")),
            "updates": pool.submit(with_updates, tmp_path_factory.mktemp("updates")),
            "torchrun": pool.submit(under_torchrun, tmp_path_factory.mktemp("torchrun")),
        }


def at(records, step):
    return next(record for record in records if record["step"] == step)


def unaccounted(stage, step, grace):
    """Inputs less results less the mean memory."""
    records = [at(each, step) for each in stage.values()]
    return records[0]["unsent"][grace] - torch.stack([each["memories"][grace] for each in records]).mean(0)


def steps_of(stage):
    return sorted(set.intersection(*({record["step"] for record in records} for records in stage.values())))


def test_a_horovod_job_outlives_a_removed_worker_a_killed_rank_0_and_a_frozen_one(jobs):
    stages = jobs["horovod"].result()
    assert [len(stage) for stage in stages] == [2, 4, 3, 2, 1]
    for stage in stages:
        assert len(steps_of(stage)) > 3
        for step in steps_of(stage):
            first, *others = (at(records, step) for records in stage.values())
            assert all(torch.equal(each["weights"], first["weights"]) for each in others)
            assert all(each["counted"] == {step} for each in (first, *others))


@pytest.mark.parametrize("grace", ["optimizer", "sliced", "powersgd"])
def test_growth_and_steps_lose_nothing(jobs, grace):
    stages = jobs["horovod"].result()
    for index, stage in enumerate(stages):
        # A worker that leaves takes its share of the memory along.
        gone = unaccounted(stage, steps_of(stage)[0], grace) if index > 1 else 0
        assert all((unaccounted(stage, step, grace) - gone).abs().max() < 1e-3 for step in steps_of(stage))


@pytest.mark.parametrize("grace", ["optimizer", "sliced", "powersgd"])
def test_each_worker_goes_on_with_its_own_committed_memory_and_a_new_one_with_none(jobs, grace):
    stages = jobs["horovod"].result()
    for before, after in zip(stages, stages[1:]):
        for host, (start, *_) in after.items():
            if host not in before:
                assert not start["memories"][grace].any()
                continue
            committed = at(before[host], start["step"])["memories"][grace]
            assert committed.any()
            torch.testing.assert_close(start["memories"][grace], max(len(after) / len(before), 1) * committed)


def test_updates_follow_the_rule_from_the_new_rank_0s_commit_as_workers_join_leave_and_die(jobs):
    stages, expected, ranks = jobs["updates"].result(), Expected(UPDATES, 2), {}
    assert [len(stage) for stage in stages] == [2, 3, 2, 1]
    ends = [steps_of(stage)[0] for stage in stages[1:]] + [steps_of(stages[-1])[-1]]
    for stage, end in zip(stages, ends):
        earlier, ranks = ranks, {host: records[0]["rank"] for host, records in stage.items()}
        expected.continue_from(earlier.get(min(ranks, key=ranks.get), 0), len(stage))
        assert end - expected.steps >= 6
        for step in range(expected.steps, end + 1):
            records = [at(each, step) for each in stage.values()]
            expected.train(step - expected.steps)
            for record in records:
                assert record["counted"] == step
                assert_close(record["weights"], {name: held[record["rank"]] for name, held in expected.held.items()})
                if step:
                    assert_identical(record["shared"], records[0]["shared"])
                    assert_close(record["shared"], {name: rule.shared for name, rule in expected.rules.items()})


def test_torchrun_restarts_on_more_and_fewer_nodes_and_loses_nothing(jobs):
    saved = jobs["torchrun"].result()
    assert saved["sizes"] == [1, 1, 1, 2, 2, 2, 1, 1, 1]
    (own,) = saved["grace"]["ranks"]
    assert own["tensors"]["weight"]["steps"] == 9 and saved["unsent"].any()
    torch.testing.assert_close(own["state"]["memory.residuals"]["weight"], saved["unsent"])

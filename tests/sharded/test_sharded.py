"""`fully_shard` and torch.distributed.checkpoint on four real ranks. It is one launch, in which the cases assert."""

from pathlib import Path

import pytest

from sharded.cases import CASES
from support.launch import OWN_NETWORK, ROOT, run, run_cases, torchrun
from support.real_job import launcher


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    start, worker = [*OWN_NETWORK, *launcher("distributed", 4)], Path(__file__).with_name("worker.py")
    folder = tmp_path_factory.mktemp("sharded")
    return run_cases(lambda command: run([*start, *command], timeout=900, linger=30), worker, folder)


@pytest.mark.parametrize("case", CASES)
def test_on_four_ranks(outcomes, case):
    assert len(outcomes[case]) == 4


def test_the_example_trains_and_resumes(tmp_path):
    command = torchrun(4, ROOT / "examples" / "fsdp.py", "--checkpoint", tmp_path / "saved", "--steps", 30)
    first, second = (run(command).stdout for _ in range(2))
    assert "30 steps" in first and "60 steps" in second
    losses = [float(output.rpartition("loss ")[2].split()[0].rstrip(",")) for output in (first, second)]
    assert losses[1] < losses[0]

"""What only a real GPU can show: the hook among CUDA's streams and graphs, and NCCL."""

from pathlib import Path

import pytest

from support.gpus import needs_gpu
from support.launch import run, run_cases, torchrun

pytestmark = needs_gpu
#: The first sends everything, so it must train as DDP alone does.
SPECS = ["topk:1", "qsgd:127", "powersgd:4"]
LOOPS = [
    *("plain", "bucket views", "static graph", "unused parameters", "channels last", "SyncBatchNorm", "GradScaler"),
    *("graphed callables", "reduce-overhead"),
]


@pytest.fixture(scope="module")
def outcomes():
    worker = Path(__file__).parent / "loops_worker.py"
    return run_cases(lambda command: run(torchrun(2, *command[1:]), timeout=600), worker, *SPECS)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("loop", LOOPS)
def test_the_ranks_stay_alike_and_learn_as_dense_does(outcomes, loop, spec):
    (first, losses), (second, _) = outcomes[f"{loop} {spec}"]
    (_, dense), _ = outcomes[f"{loop} dense"]
    assert first == second and sum(dense[-5:]) < 0.7 * sum(dense[:5])
    assert losses == pytest.approx(dense, rel=0.01 if spec == "topk:1" else 0.2)


def test_a_lost_rank_is_reported_before_nccl_ends_the_process(outcomes):
    assert "NCCL is about to end this process at its limit of 20 s" in outcomes["stays away"][0]

"""One rank of a whole exchange of the ResNet-50 gradient through the patched Horovod optimizer."""

from __future__ import annotations

import tracemalloc
import warnings
from typing import Any, Callable

import horovod.torch as hvd
import torch

from grace_dl.bench.floor import Trial, Workload, compare
from grace_dl.bench.rivals import HOROVOD as STOCK
from grace_dl.local_ranks import serve


def _allocated_bytes(trial: Trial) -> int:
    """The peak of what NumPy, Numba and Python allocate in a step, plus all that PyTorch does."""
    trial.line_up()
    tracemalloc.start()
    trial.work()
    peak = tracemalloc.get_traced_memory()[1]
    # CPython can crash if tracing stops while Horovod's thread is freeing a tensor.
    trial.line_up()
    tracemalloc.stop()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        trial.work()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)


def optimizer_steps(spec: str, gradients: list[torch.Tensor]) -> tuple[Callable[[], None], Callable[[], None]]:
    """The first hands the gradients to an optimizer and waits for the other rank. The second exchanges them."""
    # Only the exchange is timed, so no step takes its result.
    warnings.filterwarnings("ignore", "Gradients were exchanged and then thrown away")
    named = [(f"{spec}.{index}", torch.nn.Parameter(torch.empty_like(each))) for index, each in enumerate(gradients)]
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([parameter for _, parameter in named], lr=0),
        named_parameters=named,
        grace=None if spec == STOCK else spec,
    )

    def line_up() -> None:
        optimizer.zero_grad()
        for (_, parameter), gradient in zip(named, gradients):
            parameter.grad = gradient
        hvd.barrier()

    return line_up, optimizer.synchronize


def work(methods: list[str], steps: int) -> list[dict[str, Any]] | None:
    hvd.init()
    workload, trials = Workload(hvd.rank()), {}
    for spec in dict.fromkeys([STOCK, *methods]):
        line_up, exchange = optimizer_steps(spec, workload.gradients)
        trials[spec] = Trial(workload, exchange, line_up)
    rows = [
        {"method": spec, **times, "allocated": _allocated_bytes(trials[spec]) / workload.bytes}
        for spec, times in compare(trials, steps, None if hvd.rank() else "through Horovod").items()
    ]
    return rows if hvd.rank() == 0 else None


if __name__ == "__main__":
    serve(work)

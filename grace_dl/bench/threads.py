"""One rank's own work on the ResNet-50 gradient with two threads against one, and the floor's gain beside it."""

from __future__ import annotations

import argparse
import os
from functools import partial

from grace_dl.bench import options, outputs
from grace_dl.errors import GraceError
from grace_dl.table import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, options.LEADING_METHODS)
    options.add_steps(parser, 15)
    outputs.add_arguments(parser)


def _measure(methods: list[str], steps: int) -> outputs.Rows:
    import torch

    from grace_dl.bench.floor import Trial, Workload, compare
    from grace_dl.bench.local_work import prepare

    workload, rows = Workload(0), []
    for spec in methods:
        step = prepare(spec, workload).step
        trials = {count: Trial(workload, step, partial(torch.set_num_threads, count)) for count in (1, 2)}
        one, two = compare(trials, steps, f"{spec}, one thread and two").values()
        gains = {"gain": one["ms"] / two["ms"], "floor_gain": one["floor_ms"] / two["floor_ms"]}
        rows.append({"method": spec, "one": one, "two": two, **gains})
    return rows


def run(args: argparse.Namespace) -> int:
    options.check(args)
    if len(os.sched_getaffinity(0)) < 2:
        raise GraceError(
            "Two threads need two cores, and this process may use only one. Allow it two, or run on another machine."
        )
    rows = _measure(args.methods, args.steps)
    cells = [
        [row["method"], *(f"{row[key]['ms']:.1f}" for key in ("one", "two"))]
        + [f"{row[key]:.2f}" for key in ("gain", "floor_gain")]
        for row in rows
    ]
    print("\nLocal work on two threads. The floor only moves memory, so its gain is the memory's limit\n")
    print(table(["method", "one thread, ms", "two, ms", "times faster", "the floor, times faster"], cells), flush=True)
    outputs.save(args, {"threads": rows})
    return 0

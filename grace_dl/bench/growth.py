"""How one rank's time and memory grow with ten times the parameters, and with ten times the tensors."""

from __future__ import annotations

import argparse

from grace_dl.bench import options, outputs
from grace_dl.local_ranks import positive
from grace_dl.table import table

_LARGE_TENSORS, _COLUMNS = 100, 400
#: So small that the work for each tensor outweighs that for each value.
_SMALL_SHAPE: tuple[int, ...] = (32, 32)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, options.LEADING_METHODS)
    options.add_steps(parser, 7)
    parser.add_argument(
        "--millions", type=positive, default=10, help="millions of parameters in the smaller case (default: 10)"
    )
    parser.add_argument("--tensors", type=positive, default=400, help="tensors in the smaller case (default: 400)")
    outputs.add_arguments(parser)


def _shapes(args: argparse.Namespace, times: int) -> dict[str, list[tuple[int, ...]]]:
    rows = times * args.millions * 10**6 // (_LARGE_TENSORS * _COLUMNS)
    return {"parameters": [(rows, _COLUMNS)] * _LARGE_TENSORS, "tensors": [_SMALL_SHAPE] * args.tensors * times}


def _measure(args: argparse.Namespace, what: str) -> outputs.Rows:
    import torch

    from grace_dl.bench.floor import Trial, Workload, compare
    from grace_dl.bench.local_work import prepare

    torch.set_num_threads(1)
    workloads, rows = {times: Workload(0, _shapes(args, times)[what]) for times in (1, 10)}, []
    for spec in args.methods:
        prepared = {times: prepare(spec, workload) for times, workload in workloads.items()}
        trials = {times: Trial(workloads[times], prepared[times].step) for times in workloads}
        found = compare(trials, args.steps, f"{spec}, ten times the {what}")
        small, large = ({**found[times], "peak_bytes": prepared[times].peak_bytes} for times in workloads)
        growth = {key: large[key] / small[key] for key in small}
        rows.append({"method": spec, "of": what, "small": small, "large": large, "growth": growth})
    return rows


def run(args: argparse.Namespace) -> int:
    options.check(args)
    rows = [row for what in _shapes(args, 1) for row in _measure(args, what)]
    cells = [
        [
            row["method"],
            row["of"],
            f"{row['small']['ms']:.1f} to {row['large']['ms']:.1f}",
            *(f"{row['growth'][key]:.1f}" for key in ("ms", "floor_ms", "peak_bytes")),
        ]
        for row in rows
    ]
    print(f"\nLocal work on ten times {args.millions} million parameters, and on ten times {args.tensors} tensors\n")
    header = ["method", "ten times the", "ms", "times the time", "the floor's", "times the peak memory"]
    print(table(header, cells), flush=True)
    outputs.save(args, {"growth": rows})
    return 0

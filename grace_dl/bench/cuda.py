"""The methods' speed on one GPU: the local work on the ResNet-50 gradient, and a DDP step of that model."""

from __future__ import annotations

import argparse

from grace_dl.bench import options, outputs, rivals
from grace_dl.bench.outputs import Row
from grace_dl.local_ranks import positive
from grace_dl.methods.catalogue import example_specs
from grace_dl.table import table

#: For an H100 or H200: the most ms of local work, and the most that a step may take, in steps without a hook.
_LOCAL_TARGETS = {
    **dict.fromkeys("signsgd efsignsgd onebit qsgd:127 terngrad natural randomk:0.1 fp16".split(), 1.0),
    **dict.fromkeys(["topk:0.01", "topk:0.01,bits=2", "dgc:0.01", "threshold:0.01"], 2.0),
    "powersgd:4": 3.0,
}
_STEP_TARGET = 1.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, [], "all for local work, three for the step")
    parser.add_argument(
        "--only",
        choices=["local", "step"],
        help="time only compression and decompression (local), or only the training step",
    )
    options.add_steps(parser, 40)
    parser.add_argument("--batch", type=positive, default=128, help="images in a step (default: 128)")
    outputs.add_arguments(parser)


def _verdict(value: float, target: float | None) -> str:
    return f"{target:g}: {'met' if value <= target else 'missed'}" if target else ""


def _local_cells(row: Row) -> list[str]:
    times = [f"{row[key]:.2f}" for key in ("ms", "host_ms", "floor_ms")]
    return [row["method"], *times, _verdict(row["ms"], _LOCAL_TARGETS.get(row["method"]))]


def _step_cells(row: Row, plain: Row) -> list[str]:
    ratio, target = row["ms"] / plain["ms"], None if row["method"] in rivals.ALL else _STEP_TARGET
    return [row["method"], f"{row['ms']:.1f}", f"{ratio:.3f}", _verdict(ratio, target)]


def run(args: argparse.Namespace) -> int:
    options.check(args)
    from grace_dl.bench import cuda_work

    gpu = cuda_work.find_gpu()
    found: Row = {"gpu": gpu.name}
    if args.only != "step":
        methods = args.methods or example_specs()
        found["local"] = cuda_work.local_work(gpu, methods, args.steps)
        print(f"\nLocal work on {gpu.name}: compensate, encode, update, decode two payloads\n")
        header = ["method", "ms", "until the host is done, ms", "floor, ms", "target, ms"]
        print(table(header, list(map(_local_cells, found["local"]))), flush=True)
        outputs.save(args, found)
    if args.only != "local":
        names = [rivals.DDP, *rivals.TORCH_HOOKS, *(args.methods or options.LEADING_METHODS)]
        rows = found["step"] = cuda_work.training_step(gpu, names, args.steps, args.batch)
        print(f"\nA DDP step of ResNet-50 on {gpu.name}: batch {args.batch}, bfloat16, one rank\n")
        print(table(["method", "ms", "times no hook", "target"], [_step_cells(row, rows[0]) for row in rows]))
    outputs.save(args, found)
    return 0

"""The methods' speed on the ResNet-50 gradient, as ratios to the floor of the same run."""

from __future__ import annotations

import argparse
import importlib.util
from typing import Any

from grace_dl.bench import options, outputs
from grace_dl.local_ranks import positive, under_horovodrun
from grace_dl.methods.catalogue import example_specs
from grace_dl.table import table

_EXCHANGED = ["none", *options.LEADING_METHODS]
_TIMES = ["method", "ms", "floor, ms", "times the floor"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, [], "all for local work, four for the exchange")
    parser.add_argument(
        "--only",
        choices=["local", "exchange"],
        help="time only compression and decompression (local), or only the exchange through Horovod",
    )
    options.add_steps(parser, 15)
    parser.add_argument(
        "--threads", type=positive, default=1, help="threads for compression and for its baseline (default: 1)"
    )
    outputs.add_arguments(parser)


def _times(row: dict[str, Any]) -> list[str]:
    return [row["method"], f"{row['ms']:.1f}", f"{row['floor_ms']:.1f}", f"{row['ms'] / row['floor_ms']:.2f}"]


def run(args: argparse.Namespace) -> int:
    options.check(args)
    found = {}
    if args.only != "exchange":
        from grace_dl.bench.local_work import measure

        found["local"] = measure(args.methods or example_specs(), args.steps, args.threads)
        cells = [[*_times(row), f"{row['saving']:.1f}", f"{row['held']:.2f}"] for row in found["local"]]
        print("\nLocal work: compensate, encode, update, decode two payloads\n")
        print(table([*_TIMES, "times less sent", "memory held, in gradients"], cells), flush=True)
        outputs.save(args, found)
    if args.only is None and importlib.util.find_spec("horovod") is None:
        print("\nTo time a whole exchange too, run `grace-dl build horovod`.")
    elif args.only != "local":
        arguments = {"methods": args.methods or _EXCHANGED, "steps": args.steps}
        found["exchange"] = under_horovodrun(2, "grace_dl.bench.exchange_worker", arguments)
        cells = [[*_times(row), f"{row['allocated']:.3f}"] for row in found["exchange"]]
        print("\nA whole exchange: two ranks on loopback, through Horovod's optimizer\n")
        print(table([*_TIMES, "allocated in a step, in gradients"], cells))
    outputs.save(args, found)
    return 0

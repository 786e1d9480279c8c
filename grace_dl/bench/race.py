"""The time that the MLP needs to reach an accuracy on Fashion-MNIST. A fast step that learns less gains nothing."""

from __future__ import annotations

import argparse

from grace_dl.bench import fashion_mnist, links, options, outputs, plots, rivals
from grace_dl.bench.outputs import Rows
from grace_dl.errors import SettingsError
from grace_dl.local_ranks import positive
from grace_dl.table import table

_LINKS = ["1 Gb/s"]
_METHODS = [*options.LEADING_METHODS, "auto"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, _METHODS)
    rivals.add_arguments(parser)
    links.add_arguments(parser, _LINKS)
    parser.add_argument(
        "--target", type=float, default=80, metavar="PERCENT", help="the test accuracy to reach (default: 80)"
    )
    parser.add_argument(
        "--steps", type=positive, default=300, help="the steps after which a run gives up (default: 300)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the seed of the weights and the images' order (default: 0)"
    )
    parser.add_argument(
        "--test-images",
        type=positive,
        default=4000,
        metavar="N",
        help="test images to evaluate on (default: the first 4000)",
    )
    fashion_mnist.add_arguments(parser)
    outputs.add_arguments(parser, "accuracy against time")


def report(rows: Rows) -> str:
    dense = next((row["seconds"] for row in rows if row["method"] in rivals.DENSE), None)
    cells = []
    for row in rows:
        steps, seconds, accuracy = row["curve"][-1]
        time = f"{seconds:.1f}" if row["seconds"] else f"not in {seconds:.1f}"
        speed_up = f"{dense / seconds:.2f}" if dense and row["seconds"] else ""
        cells.append([outputs.label(row), time, str(steps), f"{accuracy:.1f}", speed_up])
    return table(["method", "seconds", "steps", "test accuracy, %", "speed-up"], cells)


def run(args: argparse.Namespace) -> int:
    if not 10 < args.target <= 100:
        raise SettingsError(
            f"--target is a percentage above 10, which guessing reaches, up to 100; not {args.target:g}."
        )
    arguments = {key: getattr(args, key) for key in ("target", "steps", "seed", "data", "test_images")}
    # Ranks that send nothing train different models.
    arguments["names"] = [name for name in rivals.with_ours(args) if name != rivals.NOTHING]
    fashion_mnist.check(args.data)
    options.check(args)
    rows: Rows = []
    for link, found in links.on_each(args.links, _LINKS, "grace_dl.bench.race_worker", arguments):
        print(f"\nTime to {args.target:g}% with the MLP: {found[0]['ranks']} ranks on {link}\n")
        print(report(found), flush=True)
        rows += found
        outputs.save(args, {"race": rows})
    if args.plot and rows:
        plots.accuracy(rows, args.plot)
    return 0

"""Shows that each method learns: a small CNN on Fashion-MNIST, on two ranks of DDP."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from grace_dl.bench import fashion_mnist, options, outputs
from grace_dl.local_ranks import positive, under_torchrun
from grace_dl.methods.catalogue import example_specs
from grace_dl.methods.settings import read_setting
from grace_dl.table import table

METHODS = [*example_specs(), "dgc:0.01,momentum=0.5", "topk:0.01,memory=none"]


class Row(NamedTuple):
    method: str
    accuracies: list[float]
    bytes_a_step: float
    saving: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, METHODS, "every method")
    parser.add_argument("--seeds", type=positive, default=3, help="runs of each spec, one for each seed (default: 3)")
    parser.add_argument(
        "--steps", type=positive, default=1406, help="training steps of 128 images; the default is three epochs"
    )
    parser.add_argument("--momentum", default=0, help="the optimizer's momentum (default: 0)")
    fashion_mnist.add_arguments(parser)
    outputs.add_arguments(parser, "accuracy against bytes sent")


def summarise(runs: list[dict[str, Any]]) -> list[Row]:
    rows = []
    for method in dict.fromkeys(run["method"] for run in runs):
        own = [run for run in runs if run["method"] == method]
        sent, dense, steps = (sum(run[key] for run in own) for key in ("sent_bytes", "dense_bytes", "steps"))
        rows.append(Row(method, [run["accuracy"] for run in own], sent / steps, dense / sent))
    return rows


def report(rows: list[Row]) -> str:
    dense = next((mean(row.accuracies) for row in rows if row.method == "none"), None)
    cells = [
        [
            f"`{row.method}`",
            f"{mean(row.accuracies):.2f}",
            f"{min(row.accuracies):.2f} to {max(row.accuracies):.2f}",
            "" if dense is None else f"{mean(row.accuracies) - dense:+.2f}",
            f"{row.bytes_a_step / 1000:.1f}",
            f"{row.saving:.1f}",
        ]
        for row in rows
    ]
    return table(["method", "test accuracy, %", "range", "against dense", "kB a step", "times less"], cells)


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(rows):
        middle = mean(row.accuracies)
        spread = [[max(middle - min(row.accuracies), 0)], [max(max(row.accuracies) - middle, 0)]]
        marker = "os^"[index // 10 % 3]
        axes.errorbar([row.bytes_a_step / 1000], [middle], spread, fmt=marker, capsize=2, label=row.method)
        if row.method == "none":
            axes.axhspan(middle - 1, middle, color="0.92", zorder=0, label="within a point of dense")
    axes.set(xscale="log", xlabel="kB that a rank sends in a step", ylabel="test accuracy, %")
    axes.set_title("Fashion-MNIST on two ranks: mean and range over the seeds")
    figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def run(args: argparse.Namespace) -> int:
    options.check(args)
    fashion_mnist.check(args.data)
    arguments = {"methods": args.methods, "seeds": args.seeds, "steps": args.steps, "data": args.data}
    arguments["momentum"] = read_setting("momentum", args.momentum)
    runs = under_torchrun(2, "grace_dl.bench.learn_worker", arguments)
    print(report(summarise(runs)))
    outputs.save(args, runs)
    if args.plot:
        plot(summarise(runs), args.plot)
    return 0

"""`grace-dl demo`: trains on scikit-learn's digits with AdamW under `horovodrun`, dense and compressed."""

from __future__ import annotations

import argparse

from grace_dl.compat.params import read_params
from grace_dl.local_ranks import positive, require, under_horovodrun
from grace_dl.table import table

_METHODS = ["none", "topk:0.01,bits=2,every=1", "topk:0.03,bits=2,every=10", "powersgd:4", "topk:0.01", "fp16"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "methods",
        nargs="*",
        default=_METHODS,
        metavar="SPEC",
        help=f"the compression specs to train with (default: {' '.join(_METHODS)})",
    )
    parser.add_argument("--epochs", type=positive, default=15, help="epochs to train with each spec (default: 15)")


def run(args: argparse.Namespace) -> int:
    require("sklearn")
    for spec in args.methods:
        read_params(spec)
    print("Training with AdamW on two ranks. A method takes a few seconds to compile at its first use.", flush=True)
    rows = under_horovodrun(2, "grace_dl.demo.worker", {"methods": args.methods, "epochs": args.epochs})
    cells = [
        [
            "none (dense)" if row["method"] == "none" else row["method"],
            f"{row['accuracy']:.1%}",
            f"{row['sent_bytes']:,}",
            f"{row['dense_bytes'] / row['sent_bytes']:.1f}",
            f"{row['step_ms']:.1f}",
        ]
        for row in rows
    ]
    print("\n" + table(["method", "test accuracy", "bytes sent by a rank", "times less", "step, ms"], cells))
    print("\nA spec with `every` exchanges the optimizer's updates, and the others exchange gradients.")
    print("The ranks talk over loopback, where bytes cost little. Compression pays on slower links.")
    return 0

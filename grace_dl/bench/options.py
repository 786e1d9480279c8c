"""The options that most suites have."""

from __future__ import annotations

import argparse

from grace_dl.bench import outputs
from grace_dl.compat.params import read_params
from grace_dl.local_ranks import positive, require

#: A sparse method, a quantiser and a low-rank one.
LEADING_METHODS = ["topk:0.01", "efsignsgd", "powersgd:4"]


def add_methods(parser: argparse.ArgumentParser, default: list[str], words: str | None = None) -> None:
    words = words or " ".join(default)
    parser.add_argument(
        "methods",
        nargs="*",
        metavar="SPEC",
        default=default,
        help=f"the compression specs to measure (default: {words})",
    )


def add_steps(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--steps", type=positive, default=default, help=f"timed steps for each spec (default: {default})"
    )


def check(args: argparse.Namespace, needs: tuple[str, ...] = ("torch",)) -> None:
    """Whatever can be wrong is found before the measurement, not after it."""
    require(*needs)
    for spec in args.methods:
        read_params(spec)
    outputs.check(args)

"""Runs every suite that has a target, keeps the figures and plots in a folder, and says which targets are met."""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

from grace_dl.bench import fashion_mnist, links, options, outputs, rivals, run_suite
from grace_dl.bench.turns import progress
from grace_dl.errors import GraceError, SettingsError

#: What `--quick` passes to each suite.
_QUICK = {
    "speed": "--steps 3",
    "step": "--steps 3 --models mlp",
    "race": "--target 50 --steps 50 --test-images 500",
    "threads": "--steps 3",
    "growth": "--steps 3 --millions 1 --tensors 40",
    "start": "",
}
#: These train, so they draw plots, and they are all that the user's launcher can run.
_ON_LINKS = ("step", "race")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, [], "each suite's own")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("grace-dl-bench"),
        metavar="FOLDER",
        help="where the JSON files and plots go (default: %(default)s)",
    )
    parser.add_argument("--only", nargs="+", choices=list(_QUICK), help="run only these suites")
    parser.add_argument("--quick", action="store_true", help="few steps and small sizes: a trial, not a measurement")
    links.add_arguments(parser, None)
    rivals.add_arguments(parser)
    fashion_mnist.add_arguments(parser)


def _suites(only: list[str] | None) -> list[str]:
    possible = _ON_LINKS if links.launcher() else _QUICK
    for suite in set(only or ()) - set(possible):
        raise SettingsError(f"{suite} starts its own processes, so run it without a launcher.")
    return [suite for suite in possible if suite in (only or possible)]


def _link_words(asked: list[str] | None) -> list[str]:
    if asked or links.launcher():
        links.chosen(asked, [])
        return ["--links", *asked] if asked else []
    try:
        links.check_shaping()
    except GraceError as error:
        progress(f"Training runs on loopback only: {error}")
        return ["--links", links.LOOPBACK]
    return []


def run(args: argparse.Namespace) -> int:
    suites = _suites(args.only)
    options.check(args)
    outputs.make_folder(args.out)
    link_words = _link_words(args.links) if set(suites) & set(_ON_LINKS) else []
    link_words += [] if args.against is None else ["--against", *args.against]
    draws, leads = importlib.util.find_spec("matplotlib") is not None, links.own_rank() == 0
    if leads and not draws:
        progress("There will be no plots. For them, run `pip install matplotlib`.")
    written, failures = [], {}
    for number, suite in enumerate(suites, 1):
        figures = args.out / f"{suite}.json"
        words = [*args.methods, "--json", str(figures), *_QUICK[suite].split() * args.quick]
        if suite in _ON_LINKS:
            words += link_words + ["--plot", str(figures.with_suffix(".png"))] * draws
        if leads:
            progress(f"\nSuite {number} of {len(suites)}: {suite}")
        before = _changed_at(figures)
        try:
            run_suite(suite, words + ["--data", args.data] * (suite == "race"))
        except GraceError as error:
            failures[suite] = error
            progress(f"{suite} stopped: {error}")
        if leads and _changed_at(figures) != before:
            written.append(str(figures))
    if written:
        run_suite("targets", [*written, "--json", str(args.out / "targets.json")])
        print(f"\nThe figures are in {args.out}.")
    if failures:
        raise GraceError("\n".join(f"{suite} did not finish: {error}" for suite, error in failures.items()))
    return 0


def _changed_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None

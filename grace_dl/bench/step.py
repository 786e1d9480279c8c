"""A whole training step on each link, with the upstream's own hooks beside our methods."""

from __future__ import annotations

import argparse
from typing import Iterator

import numpy as np

from grace_dl.bench import links, options, outputs, plots, rivals, rounds, update_step
from grace_dl.bench.outputs import Row, Rows
from grace_dl.errors import GraceError, SettingsError
from grace_dl.local_ranks import positive
from grace_dl.table import table

_LINKS = [links.LOOPBACK, "10 Gb/s", "1 Gb/s", "100 Mb/s"]
_METHODS = ["none", "bf16", *options.LEADING_METHODS, "auto"]
_MODELS = ["mlp", "transformer"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, [], f"{' '.join(_METHODS)}, and on the MLP three specs with `every`")
    parser.add_argument(
        "--only",
        choices=["gradients", "updates"],
        help="measure only the specs without `every`, or those with it, whose default links are 100Mb/s and 20Mb/s",
    )
    rivals.add_arguments(parser)
    links.add_arguments(parser, _LINKS)
    parser.add_argument(
        "--models", nargs="+", choices=_MODELS, default=_MODELS, help="the models to time (default: both)"
    )
    options.add_steps(parser, 40)
    parser.add_argument(
        "--seconds",
        type=positive,
        default=6,
        help="seconds for each spec: a slow one takes fewer steps to fit them (default: 6)",
    )
    outputs.add_arguments(parser, "the step times")


def report(rows: dict[str, Row]) -> str:
    nothing = rows.get(rivals.NOTHING)
    dense = next((rows[name] for name in rivals.DENSE if name in rows), None)
    cells = [
        [
            outputs.label(row),
            f"{row['ms']:.1f}",
            "{:.0f} to {:.0f}".format(*np.percentile(row["times"], [25, 75])),
            str(len(row["times"])),
            f"{row['busy_ms']:.0f}",
            f"{row['ms'] / nothing['ms']:.2f}" if nothing else "",
            f"{dense['ms'] / row['ms']:.2f}" if dense else "",
            f"{row['sent_bytes'] / 1000:,.0f}" if row["sent_bytes"] else "",
        ]
        for row in rows.values()
    ]
    return table(["method", "ms", "quartiles", "steps", "CPU, ms", "times nothing sent", "speed-up", "kB sent"], cells)


def _of_gradients(args: argparse.Namespace, specs: list[str]) -> Iterator[Rows]:
    names = list(dict.fromkeys([*rivals.asked(args), *specs]))
    arguments = {"names": names, "models": args.models, "steps": args.steps, "seconds": args.seconds}
    for link, found in links.on_each(args.links, _LINKS, "grace_dl.bench.step_worker", arguments):
        for (model, ranks), of_model in outputs.grouped(found, "model", "ranks").items():
            print(f"\nA training step of the {model}: {ranks} ranks on {link}\n\n{report(of_model)}", flush=True)
            for row in of_model.values():
                if "choice" in row:
                    print(f"\n{row['method']}: {row['choice']['reason']}", flush=True)
        yield found


def _parts(args: argparse.Namespace) -> dict[str, Iterator[Rows]]:
    """The measurements that were asked for, not yet started, by their key in the JSON."""
    of_updates = [spec for spec in dict.fromkeys(args.methods) if rounds.sends_updates(spec)]
    of_gradients = [spec for spec in args.methods if spec not in of_updates] if args.methods else _METHODS
    models = args.models if args.methods else [model for model in args.models if model == "mlp"]
    parts = {}
    if of_gradients and args.only != "updates":
        parts["step"] = _of_gradients(args, of_gradients)
    if (of_updates or not args.methods) and models and args.only != "gradients":
        parts["updates"] = update_step.measure(args, update_step.plan(args, of_updates), models)
    if not parts:
        raise SettingsError(f"--only {args.only} leaves nothing to measure. Name a spec that exchanges {args.only}.")
    return parts


def run(args: argparse.Namespace) -> int:
    rivals.asked(args)
    options.check(args)
    figures: dict[str, Rows] = {}
    for key, part in _parts(args).items():
        for found in part:
            figures.setdefault(key, []).extend(found)
            outputs.save(args, figures)
    if args.plot:
        beside = args.plot.with_name(f"{args.plot.stem}-updates{args.plot.suffix}")
        for rows, path in zip(figures.values(), (args.plot, beside)):
            plots.steps(rows, path)
    drifted = {row["method"] for rows in figures.values() for row in rows if not row["same_weights"]}
    drifted -= set(rivals.SILENT)
    if drifted:
        raise GraceError(
            f"With {', '.join(sorted(drifted))} the weights ended unequal or not finite, so the timing is not valid. "
            "Try another spec."
        )
    return 0

"""The part of `grace-dl bench step` for specs that exchange updates: a step beside the plain model's."""

from __future__ import annotations

import argparse
from typing import Iterator

from grace_dl.bench import links, outputs, rivals, rounds
from grace_dl.bench.comparison import EVERY_STEP, EVERY_TENTH, OVERLAP
from grace_dl.bench.outputs import Row, Rows
from grace_dl.table import table

#: On each link, the specs and how many times the plain model's step the MLP's may take.
TARGETS = {"100 Mb/s": {EVERY_STEP + OVERLAP: 1.15, EVERY_STEP: 1.35}, "20 Mb/s": {EVERY_TENTH + OVERLAP: 1.08}}


def _rivals(args: argparse.Namespace) -> list[str]:
    """Dense takes many seconds a step on these links, so it is there only if asked for."""
    asked = rivals.asked(args)
    if args.against is None:
        asked = [name for name in asked if name == rivals.TORCH_POWERSGD]
    return [rivals.PLAIN_MODEL, *(name for name in asked if name != rivals.NOTHING)]


def plan(args: argparse.Namespace, specs: list[str]) -> dict[str, list[str]]:
    """The contenders on each link. With no specs given, they are those that have a target."""
    for spec in specs:
        rounds.steps_a_round(spec)
    usual = [spec for of_link in TARGETS.values() for spec in of_link]
    return {
        link: [*_rivals(args), *(specs or TARGETS.get(link, usual))] for link in links.chosen(args.links, list(TARGETS))
    }


def judged(rows: dict[str, Row]) -> Rows:
    for name, row in rows.items():
        row["times_plain"] = row["ms"] / rows[rivals.PLAIN_MODEL]["ms"]
        limit = TARGETS.get(row["link"], {}).get(name)
        if limit and row["model"] == "mlp":
            row.update(target=f"at most {limit:g}", met=row["times_plain"] <= limit)
    return list(rows.values())


def report(rows: Rows) -> str:
    cells = [
        [
            row["method"],
            f"{row['ms']:.1f}",
            f"{min(row['times']):.0f} to {max(row['times']):.0f}",
            str(row["steps"]),
            f"{row['busy_ms']:.0f}",
            f"{row['sent_bytes'] / 1000:,.1f}" if row["sent_bytes"] else "",
            f"{row['times_plain']:.2f}",
            *outputs.verdict(row),
        ]
        for row in rows
    ]
    header = ["method", "mean ms", "range of turns", "steps", "CPU, ms", "kB sent", "times the plain model"]
    return table([*header, "target", "verdict"], cells)


def measure(args: argparse.Namespace, contenders: dict[str, list[str]], models: list[str]) -> Iterator[Rows]:
    """Prints and yields each table's rows."""
    for link, names in contenders.items():
        arguments = {"link": link, "names": names, "models": models, "steps": args.steps, "seconds": args.seconds}
        found = links.on_link(link, "grace_dl.bench.update_step_worker", arguments) or []
        for (model, ranks), of_model in outputs.grouped(found, "model", "ranks").items():
            rows = judged(of_model)
            print(f"\nA step of the {model} with updates: {ranks} ranks on {link}\n\n{report(rows)}", flush=True)
            yield rows

"""What `will_it_pay` expects of a step on each link, against the steps of real runs there."""

from __future__ import annotations

import argparse

from grace_dl.bench import links, options, outputs
from grace_dl.table import table

_LINKS = ["1 Gb/s", "100 Mb/s", "20 Mb/s"]
_MODELS = ["mlp", "transformer"]
_TOLERANCE = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, [], "will_it_pay's own")
    links.add_arguments(parser, _LINKS)
    parser.add_argument(
        "--models", nargs="+", choices=_MODELS, default=_MODELS, help="the models to time (default: both)"
    )
    options.add_steps(parser, 20)
    outputs.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options.check(args)
    figures: outputs.Rows = []
    arguments = {"specs": args.methods or None, "models": args.models, "steps": args.steps}
    for link, found in links.on_each(args.links, _LINKS, "grace_dl.bench.forecast_worker", arguments):
        for (model, seconds), of_model in outputs.grouped(found, "model", "seconds_to_forecast").items():
            cells = []
            for name, row in of_model.items():
                miss = row["expected_ms"] / row["ms"] - 1
                row.update(target=f"within {_TOLERANCE:.0%}", met=abs(miss) <= _TOLERANCE)
                cells.append(
                    [name, f"{row['expected_ms']:,.0f}", f"{row['ms']:,.0f}", f"{miss:+.0%}", *outputs.verdict(row)]
                )
            print(f"\nA step of the {model} on {link}. The forecast took {seconds:.0f} s\n")
            print(table(["method", "expected ms", "real ms", "off by", "target", "verdict"], cells), flush=True)
        figures += found
        outputs.save(args, {"forecast": figures})
    return 0

"""A step of a transformer that is sharded within each of two hosts, and replicated across the link between them."""

from __future__ import annotations

import argparse

from grace_dl.bench import links, options, outputs
from grace_dl.bench.comparison import EVERY_STEP
from grace_dl.errors import GraceError, SettingsError
from grace_dl.table import table

DENSE = "torch's hybrid sharding"
_LINK, _SPEED_UP = "100 Mb/s", 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, ["topk:0.01", "powersgd:4", EVERY_STEP])
    links.add_arguments(parser, [_LINK])
    options.add_steps(parser, 15)
    outputs.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options.check(args)
    if links.launcher():
        raise SettingsError("sharded starts its own four ranks, so run it without a launcher.")
    figures: outputs.Rows = []
    for link in links.chosen(args.links, [_LINK]):
        arguments = {"link": link, "names": [DENSE, *args.methods], "steps": args.steps}
        rows = links.on_link(link, "grace_dl.bench.sharded_worker", arguments, ranks_a_host=2)
        for row in rows:
            row["speed_up"] = rows[0]["ms"] / row["ms"]
            if link == _LINK and row["method"] != DENSE:
                row.update(target=f"at least {_SPEED_UP}", met=row["speed_up"] >= _SPEED_UP)
        cells = [[row["method"], f"{row['ms']:.0f}", f"{row['speed_up']:.2f}", *outputs.verdict(row)] for row in rows]
        print(f"\nA step on 2 by 2 ranks, with {link} between the replicas\n")
        print(table(["method", "ms", "speed-up", "target", "verdict"], cells), flush=True)
        figures += rows
        outputs.save(args, {"sharded": figures})
    if not all(row["same_weights"] for row in figures):
        raise GraceError(
            "The replicas' weights ended unequal or not finite, so the timing is not valid. Try another spec."
        )
    return 0

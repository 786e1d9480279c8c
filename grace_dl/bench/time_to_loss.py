"""The time that the small transformer needs to come within 5% of dense's final loss, on slow links."""

from __future__ import annotations

import argparse
import math
from statistics import mean
from typing import List, Sequence

from grace_dl.bench import comparison, kept_runs, links, outputs, plots, rivals, rounds
from grace_dl.bench.comparison import EVERY_TENTH, OVERLAP
from grace_dl.bench.outputs import Row, Rows
from grace_dl.errors import GraceError, SettingsError
from grace_dl.local_ranks import positive
from grace_dl.table import table

#: Steps, seconds and validation loss.
Curve = List[Sequence[float]]
_OF_DENSE_LOSS = 1.05
#: The targets of our soonest spec: times dense on loopback, and on each link the lead over the best peer.
_OF_LOOPBACK = 1.4
_LEADS = {"20 Mb/s": 1, "2 Mb/s": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    comparison.add_arguments(parser)
    links.add_arguments(parser, list(_LEADS))
    parser.add_argument(
        "--run-out",
        nargs="+",
        default=[],
        metavar="CONTENDER",
        help=f"train these on each link, on the first seed, such as {EVERY_TENTH}{OVERLAP}; `loopback` stands for "
        "uncompressed training on loopback. The others' times are estimated as their steps in `grace-dl "
        "bench quality` times their measured step",
    )
    parser.add_argument(
        "--timed-steps", type=positive, default=150, metavar="N", help="timed steps for each contender (default: 150)"
    )
    outputs.add_arguments(parser, "loss against time")


def mean_curve(runs: Rows) -> list[tuple[int, float]]:
    return [(points[0][0], mean(loss for _, loss in points)) for points in zip(*(run["curve"] for run in runs))]


def crossing(curve: Curve, goal: float) -> tuple[float, float] | tuple[None, None]:
    """The steps and seconds at which the loss first is at the goal, on a straight line between two points."""
    for before, after in zip([curve[0], *curve], curve):
        if after[2] <= goal:
            left = (goal - after[2]) / (before[2] - after[2]) if before[2] > after[2] else 0
            return after[0] - left * (after[0] - before[0]), after[1] - left * (after[1] - before[1])
    return None, None


def arrival(timed: Row, link: str, runs: Rows, goals: dict[int, float]) -> Row:
    """`goals` has one for each seed, so that a contender is held to dense's loss on its own seeds."""
    estimated = "curve" not in timed
    curve = timed.get("curve") or [(step, step * timed["ms"] / 1000, loss) for step, loss in mean_curve(runs)]
    seeds = [run["seed"] for run in runs] if estimated else [0]
    goal = mean(goals[seed] for seed in seeds)
    steps, seconds = crossing(curve, goal)
    row = {"method": timed["method"], "link": link, "estimated": estimated, "seeds": len(seeds), "goal": goal}
    return {**row, "ms": timed["ms"], "times": timed["times"], "steps": steps, "seconds": seconds, "curve": curve}


def _seconds(row: Row) -> float:
    return math.inf if row["seconds"] is None else row["seconds"]


def verdicts(rows: Rows, on_loopback: Row) -> Rows:
    """For one link's rows. A peer that never arrives counts with the whole of its run, which understates the lead."""
    link, ours = rows[0]["link"], [row for row in rows if row["method"] not in rivals.ALL]
    peers = [row for row in rows if row["method"] in rivals.ALL and row["method"] != rivals.DDP]
    if link not in _LEADS or not ours:
        return []
    best = min(ours, key=_seconds)
    ratio = _seconds(best) / _seconds(on_loopback)
    found = [("times dense on loopback", ratio, f"at most {_OF_LOOPBACK:g}", ratio <= _OF_LOOPBACK)]
    if peers:
        soonest = min(peers, key=lambda row: row["seconds"] or row["curve"][-1][1])
        lead = (soonest["seconds"] or soonest["curve"][-1][1]) / _seconds(best)
        words = f"lead over {soonest['method']}{', which never arrives' * (soonest['seconds'] is None)}"
        found.append((words, lead, f"above {_LEADS[link]}", lead > _LEADS[link]))
    keys = ("measure", "value", "target", "met")
    return [{"link": link, "method": best["method"], **dict(zip(keys, each))} for each in found]


def report(rows: Rows, on_loopback: Row) -> str:
    cells = [
        [
            row["method"] + ", on loopback" * (row is on_loopback),
            f"{row['seconds']:,.1f}" if row["seconds"] else f"not in {row['curve'][-1][1]:,.1f}",
            f"{row['steps'] or row['curve'][-1][0]:,.0f}",
            f"{row['ms']:.1f}",
            f"{row['seconds'] / _seconds(on_loopback):.2f}" if row["seconds"] else "",
            str(row["seeds"]),
            "steps times measured step" if row["estimated"] else "run out",
        ]
        for row in (on_loopback, *(row for row in rows if row is not on_loopback))
    ]
    return table(["method", "seconds", "steps", "ms a step", "times dense on loopback", "seeds", "from"], cells)


def _report_verdicts(found: Rows) -> str:
    cells = [
        [row["link"], row["method"], row["measure"], f"{row['value']:.2f}", *outputs.verdict(row)] for row in found
    ]
    return table(["link", "our soonest", "measure", "measured", "target", "verdict"], cells)


def _check(args: argparse.Namespace) -> None:
    comparison.check(args)
    for name in comparison.contenders(args):
        rounds.steps_a_round(name)
    for name in set(comparison.names(args.run_out)) - {links.LOOPBACK, *comparison.contenders(args)}:
        raise SettingsError(f"--run-out names {name}, which is not among the contenders. Add it there.")
    outputs.default_to(args, args.out / "time-to-loss")


def _finished_runs(args: argparse.Namespace) -> dict[str, Rows]:
    setup = kept_runs.Setup("transformer", 2, comparison.steps(args), kept_runs.checksum("transformer", args.data))
    search = comparison.train(args, setup, args.data)
    seeds = {run["seed"] for run in search.at_best_rate(rivals.DDP)}
    runs = {
        name: [run for run in search.at_best_rate(name) if run["seed"] in seeds] for name in comparison.contenders(args)
    }
    for name in (name for name, own in runs.items() if not own):
        raise GraceError(
            f"{args.out} lacks the runs of {name}. Leave it out, or pass --resume in place of --no-training."
        )
    return runs


def run(args: argparse.Namespace) -> int:
    _check(args)
    chosen = links.chosen(args.links, list(_LEADS))
    runs = _finished_runs(args)
    goals = {run["seed"]: _OF_DENSE_LOSS * run["curve"][-1][1] for run in runs[rivals.DDP]}

    def on_link(link: str, names: list[str]) -> Rows:
        run_out = comparison.names(args.run_out) + [rivals.DDP] * (link == links.LOOPBACK and link in args.run_out)
        arguments = {"link": link, "data": args.data, "rates": {name: runs[name][0]["rate"] for name in names}}
        arguments.update(timed_steps=args.timed_steps, run_out=run_out, steps=comparison.steps(args), goal=goals[0])
        timed = links.on_link(link, "grace_dl.bench.time_to_loss_worker", arguments)
        return [arrival(row, link, runs[row["method"]], goals) for row in timed]

    rows = on_link(links.LOOPBACK, list(runs) if links.LOOPBACK in chosen else [rivals.DDP])
    on_loopback, found = rows[0], []
    for link in chosen:
        rows += [] if link == links.LOOPBACK else on_link(link, list(runs))
        of_link = [row for row in rows if row["link"] == link]
        print(
            f"\nTime to a loss of {on_loopback['goal']:.3f}, {_OF_DENSE_LOSS} times dense's last: 2 ranks on {link}\n"
        )
        print(report(of_link, on_loopback), flush=True)
        found += verdicts(of_link, on_loopback) if comparison.steps(args) == comparison.STEPS else []
        outputs.save(args, {"time_to_loss": rows, "verdicts": found})
    if found:
        print(f"\n{_report_verdicts(found)}")
    if args.plot:
        plots.loss_in_time([row for row in rows if row["link"] in chosen], on_loopback, args.plot)
    return 0

"""The project's speed targets, and whether the figures in the suites' JSON files meet them."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Callable, Dict, Iterable, NamedTuple

from grace_dl.auto.candidates import SAFE
from grace_dl.bench import outputs, plots, rivals, update_step
from grace_dl.bench.outputs import Row, Rows, grouped
from grace_dl.compat.params import AUTO
from grace_dl.errors import SettingsError
from grace_dl.table import table

Figures = Dict[str, Rows]
_LOCAL_LIMITS = {
    "efsignsgd": 1.2,
    "topk:0.01": 1.5,
    "topk:0.01,bits=2": 1.5,
    "powersgd:4": 1.5,
    "sketch:64": 3,
    "inceptionn": 3,
}
_OTHER_LOCAL_LIMIT = 2
_EXCHANGE_LIMITS = {"efsignsgd": 1.1, "topk:0.01": 1.15}
#: Two threads should gain this share of what the floor gains from them, which is the memory's limit.
_OF_THE_FLOORS_GAIN = 0.9


class Case(NamedTuple):
    name: str
    value: float
    met: bool


class Verdict(NamedTuple):
    measure: str
    target: str
    cases: list[Case]

    @property
    def met(self) -> bool | None:
        return all(case.met for case in self.cases) if self.cases else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="what the suites' --json wrote")
    outputs.add_arguments(parser, "the MLP's step times")


def _at_most(measure: str, limit: float, values: Iterable[tuple[str, float]], unit: str = "") -> Verdict:
    return Verdict(measure, f"at most {limit:g}{unit}", [Case(name, value, value <= limit) for name, value in values])


def _over_floor(rows: Rows, wanted: Callable[[str], bool]) -> list[tuple[str, float]]:
    return [(row["method"], row["ms"] / row["floor_ms"]) for row in rows if wanted(row["method"])]


def _of_speed(figures: Figures) -> Iterable[Verdict]:
    local, exchange = figures.get("local", []), figures.get("exchange", [])
    for limit in sorted(set(_LOCAL_LIMITS.values())):
        specs = [spec for spec, own in _LOCAL_LIMITS.items() if own == limit]
        yield _at_most("local work over the floor", limit, _over_floor(local, specs.__contains__))
    others = _over_floor(local, lambda spec: spec not in _LOCAL_LIMITS)
    yield _at_most("local work over the floor, other methods", _OTHER_LOCAL_LIMIT, others)
    for spec, limit in _EXCHANGE_LIMITS.items():
        yield _at_most("a Horovod exchange over the floor", limit, _over_floor(exchange, spec.__eq__))
    times = {row["method"]: row["ms"] for row in exchange}
    yield _at_most("`none` over stock Horovod", 1.05, _ratios({"exchange": times}, ["none"], [rivals.HOROVOD]))


def _ratios(by_link: dict[str, dict[str, float]], above: list[str], below: list[str]) -> list[tuple[str, float]]:
    """On each link that has both: the fastest of one list over the fastest of the other."""
    return [
        (
            link,
            min(times[name] for name in above if name in times) / min(times[name] for name in below if name in times),
        )
        for link, times in by_link.items()
        if times.keys() & above and times.keys() & below
    ]


def _of_steps(figures: Figures) -> Iterable[Verdict]:
    rows = _of_the_mlp(figures)
    by_link = {link: {name: row["ms"] for name, row in own.items()} for (link,), own in grouped(rows, "link").items()}
    fixed = [row["method"] for row in rows if row["method"] not in (*rivals.ALL, AUTO)]
    fast, slow = ({link: by_link.get(link, {})} for link in ("1 Gb/s", "100 Mb/s"))
    yield _at_most("our best step over nothing sent", 1.12, _ratios(fast, fixed, [rivals.NOTHING]))
    for link, words, met in ((fast, "at least 1.35", (1.35).__le__), (slow, "above 1", (1.0).__lt__)):
        cases = [Case(name, value, met(value)) for name, value in _ratios(link, list(rivals.TORCH_HOOKS), fixed)]
        yield Verdict("PyTorch's best hook over our best", words, cases)
    yield _at_most("`none` over the upstream's dense step", 1.05, _ratios(by_link, ["none"], list(rivals.DENSE)))
    yield _at_most("`auto` over `none`", 1.05, _ratios(by_link, [AUTO], ["none"]))
    yield _at_most("`auto` over the best safe choice", 1.15, _ratios(by_link, [AUTO], list(SAFE)))


def _of_updates(figures: Figures) -> Iterable[Verdict]:
    tables = grouped(figures.get("updates", []), "model", "link")
    for link, limits in update_step.TARGETS.items():
        times = {link: {name: row["ms"] for name, row in tables.get(("mlp", link), {}).items()}}
        for spec, limit in limits.items():
            yield _at_most(f"`{spec}` over the plain model", limit, _ratios(times, [spec], [rivals.PLAIN_MODEL]))


def _of_the_mlp(figures: Figures) -> Rows:
    return [row for row in figures.get("step", []) if row["model"] == "mlp"]


def _gains_enough(row: Row) -> bool:
    return row["gain"] >= _OF_THE_FLOORS_GAIN * row["floor_gain"]


def _of_scaling(figures: Figures) -> Iterable[Verdict]:
    gains = [Case(row["method"], row["gain"], _gains_enough(row)) for row in figures.get("threads", [])]
    yield Verdict("one thread over two", f"at least {_OF_THE_FLOORS_GAIN} of the floor's gain", gains)
    for what in ("parameters", "tensors"):
        for words, key in (("time", "ms"), ("memory", "peak_bytes")):
            growths = [(row["method"], row["growth"][key]) for row in figures.get("growth", []) if row["of"] == what]
            yield _at_most(f"{words} for ten times the {what}", 11, growths)
    starts = figures.get("start", [])
    yield _at_most("functions compiled at a second start", 0, [(row["method"], row["compiled"]) for row in starts])
    yield _at_most("to the first step", 2, [(row["method"], row["seconds"]) for row in starts], " s")
    ours = [(row["method"], row["seconds"] - row["torch_seconds"]) for row in starts]
    yield _at_most("the same, less PyTorch's own set-up", 2, ours, " s")


def judge(figures: Figures) -> list[Verdict]:
    return [*_of_speed(figures), *_of_steps(figures), *_of_updates(figures), *_of_scaling(figures)]


def _measured(cases: list[Case]) -> str:
    """Misses are marked where others of the row are not, and of many cases only they are listed."""
    missed, many = [case for case in cases if not case.met], len(cases) > 4
    words = [
        f"{case.name} {round(case.value, 2):g}{' (missed)' * (not case.met and len(missed) < len(cases))}"
        for case in (missed if many else cases)
    ]
    met = [case.value for case in cases if case.met]
    return ", ".join(words + ([f"{len(met)} from {min(met):.2f} to {max(met):.2f}"] if many and met else []))


def report(verdicts: list[Verdict]) -> str:
    words = {True: "met", False: "MISSED", None: "not measured"}
    cells = [[each.measure, each.target, words[each.met], _measured(each.cases)] for each in verdicts]
    return table(["measure", "target", "verdict", "measured"], cells)


def _read(path: Path) -> Figures:
    try:
        figures = json.loads(path.read_text())
        judge(figures)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Name the files that --json wrote.") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise SettingsError(f"{path} is not the --json of a suite with targets. Leave it out.") from None
    return figures


def run(args: argparse.Namespace) -> int:
    outputs.check(args)
    figures: Figures = {}
    for path in args.files:
        for key, rows in _read(path).items():
            figures.setdefault(key, []).extend(rows if isinstance(rows, list) else [])
    verdicts = judge(figures)
    print(f"\nThe targets. Those for a step are judged on the MLP\n\n{report(verdicts)}", flush=True)
    records = [
        {**each._asdict(), "cases": [case._asdict() for case in each.cases], "met": each.met} for each in verdicts
    ]
    outputs.save(args, {"targets": records})
    if args.plot:
        if not _of_the_mlp(figures):
            raise SettingsError("--plot draws the MLP's steps, and no file has any. Add that of `grace-dl bench step`.")
        plots.steps(_of_the_mlp(figures), args.plot)
    return 0

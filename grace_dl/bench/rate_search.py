"""Which runs a comparison needs. Dense and each peer get their best learning rate, and ours take dense's, untuned."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

from grace_dl.bench import rivals
from grace_dl.bench.outputs import Row, Rows

#: Where dense's search starts. A peer's starts at dense's best.
_FIRST_RATES = {"transformer": 0.008, "cnn": 0.1}
#: A contender that diverges at every rate, or learns nothing, would never end its search.
_MOST_RATES = 8


class Wanted(NamedTuple):
    method: str
    rate: float
    seed: int


def _badness(workload: str, run: Row) -> float:
    if not math.isfinite(run["loss"]):
        return math.inf
    return -run["accuracy"] if workload == "cnn" else run["loss"]


class Search:
    """On the first seed, it halves and doubles the rate until the best one has a worse one on each side.

    It reads `runs` anew at each question, so the caller adds each run that it finishes.
    """

    def __init__(self, workload: str, runs: Rows, seeds: int, fixed_rate: bool = False) -> None:
        self._workload, self._runs, self._seeds, self._most = workload, runs, seeds, 1 if fixed_rate else _MOST_RATES

    def _find(self, wanted: Wanted) -> Row | None:
        return next((run for run in self._runs if (run["method"], run["rate"], run["seed"]) == wanted), None)

    def _walk(self, method: str) -> tuple[float, Rows, bool]:
        """The best rate, the runs that show it, and True; or the rate to try next, those runs, and False."""
        rate = _FIRST_RATES[self._workload] if method == rivals.DDP else self._walk(rivals.DDP)[0]
        tried: dict[float, Row] = {}
        while True:
            run = self._find(Wanted(method, rate, 0))
            if run is None:
                return rate, list(tried.values()), False
            tried[rate] = run
            best = min(sorted(tried), key=lambda each: _badness(self._workload, tried[each]))
            untried = [each for each in (best / 2, best * 2) if each not in tried]
            if not untried or len(tried) == self._most or method not in rivals.ALL:
                return best, list(tried.values()), True
            rate = untried[0]

    def _missing(self, method: str) -> Iterator[Wanted]:
        rate, _, ended = self._walk(method)
        seeds = (Wanted(method, rate, seed) for seed in range(self._seeds if ended else 1))
        return (wanted for wanted in seeds if self._find(wanted) is None)

    def next_run(self, methods: list[str]) -> Wanted | None:
        return next((wanted for method in (rivals.DDP, *methods) for wanted in self._missing(method)), None)

    def tried(self, method: str) -> Rows:
        return sorted(self._walk(method)[1], key=lambda run: run["rate"])

    def at_best_rate(self, method: str) -> Rows:
        """The seeds that are finished, in order. There are none before the search has ended."""
        rate, _, ended = self._walk(method)
        runs = (self._find(Wanted(method, rate, seed)) for seed in range(self._seeds))
        return [run for run in runs if run] if ended and self._walk(rivals.DDP)[2] else []

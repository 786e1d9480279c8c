"""Which method the next step tries, and which wins. It sees only numbers that all ranks share."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

from grace_dl.auto.candidates import NONE, Candidate
from grace_dl.auto.link import Link
from grace_dl.engine.cost import Cost

#: A harsher method must beat a gentler one by this factor of a whole step.
_WORTH_IT = 1.05
#: Methods within this factor of the best step get a second turn. Others lose theirs early.
_CLOSE = 1.2
#: A method is not tried if its bytes alone take this many times the best exchange.
_HOPELESS = 1.5
_TIMED_STEPS = 3, 4


class Decision(NamedTuple):
    """What `auto` chose."""

    #: The spec string that would do the same.
    spec: str
    reason: str
    #: How many steps had been taken by then.
    steps: int


class Trials:
    """Methods take turns, those with the fewest bytes first.

    An exchange lasts from a step's first send to its result. So it holds the part of backward that the traffic hides
    behind, and whatever the transport's threads take from backward.
    """

    def __init__(self, costs: dict[Candidate, Cost], link: Link, running: Candidate) -> None:
        self._costs, self._link = costs, link
        self._waiting = sorted(costs, key=lambda candidate: costs[candidate].bytes)
        self._exchanges: dict[Candidate, list[float]] = {}
        self._rests: list[float] = []
        self._turn = 0
        self.method = running
        self.finished = len(costs) == 1
        self._start(self._waiting.pop(0))

    def _start(self, method: Candidate) -> None:
        # A method's first step compiles its kernels and faults its buffers in, so it does not count.
        self._timed = 0 if method == self.method else -1
        self.method = method

    def record(self, exchange: float, rest: float) -> None:
        """Takes the seconds of the step that `method` has just made: those of the exchange, and all others."""
        self._timed += 1
        if not self._timed:
            return
        self._exchanges.setdefault(self.method, []).append(exchange)
        self._rests.append(rest)
        quickest = min(map(median, self._exchanges.values()))
        hopeful = [each for each in self._waiting if each in self._exchanges or self._wire(each) < _HOPELESS * quickest]
        unrivalled = not hopeful and len(self._exchanges) == 1
        beaten = self._timed > 1 and min(self._exchanges[self.method]) + median(self._rests) > _CLOSE * self._best()
        if not (unrivalled or beaten or self._timed == _TIMED_STEPS[self._turn]):
            return
        if not hopeful and not self._turn:
            self._turn, close = 1, self._within(_CLOSE)
            hopeful = sorted(close, key=lambda each: each != self.method) if len(close) > 1 else []
        if hopeful:
            self._start(hopeful[0])
            self._waiting = hopeful[1:]
        else:
            self.method, self.finished = self._within(_WORTH_IT)[0], True

    def _wire(self, method: Candidate) -> float:
        return self._costs[method].bytes / self._link.rate

    def _step(self, method: Candidate) -> float:
        return median(self._exchanges[method]) + median(self._rests)

    def _best(self) -> float:
        return min(map(self._step, self._exchanges))

    def _within(self, factor: float) -> list[Candidate]:
        """Gentlest first."""
        return [each for each in self._costs if each in self._exchanges and self._step(each) <= factor * self._best()]

    def reason(self) -> str:
        if not self._exchanges:
            return "No method would move fewer bytes."
        if self._step(self.method) > self._best():
            verdict = f"No harsher method makes a step {_WORTH_IT - 1:.0%} faster"
        else:
            verdict = "Compression would lose" if self.method == NONE else "It makes the fastest step"
        timed = [f"{each.spec} {_ms(self._step(each))}" for each in self._costs if each in self._exchanges]
        untried = [f"{each.spec} {_ms(self._wire(each))}" for each in self._costs if each not in self._exchanges]
        return " ".join(
            [
                f"{verdict}: {', '.join(timed)}.",
                f"The link carries {8e-9 * self._link.rate:.3g} Gb/s, and a round takes {_ms(self._link.latency)}.",
                *([f"Not tried, as their bytes alone would take: {', '.join(untried)}."] if untried else []),
            ]
        )


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"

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
#: Dense gets a second turn unless it lost by this many times the whole range of the first turn's few timings.
_BEYOND_DOUBT = 2
_TIMED_STEPS = 3, 4


class Decision(NamedTuple):
    """What `auto` or `every=auto` chose.

    Attributes:
        spec: The choice as a spec, such as "powersgd:4" or "every=4".
        reason: Why it was chosen, with the measured times.
        steps: The number of steps that had been taken by then.
    """

    spec: str
    reason: str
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
        hopeful = [each for each in self._waiting if self._turn or self._wire(each) < _HOPELESS * quickest]
        unrivalled = not hopeful and len(self._exchanges) == 1
        beaten = self._timed > 1 and min(self._exchanges[self.method]) + median(self._rests) > _CLOSE * self._best()
        if not (unrivalled or beaten or self._timed == _TIMED_STEPS[self._turn]):
            return
        if not hopeful and not self._turn:
            self._turn, close = 1, self._within(_CLOSE)
            if NONE not in close and self._is_in_doubt(self._within(_WORTH_IT)[0]):
                close.append(NONE)
            hopeful = sorted(close, key=lambda each: each != self.method) if len(close) > 1 else []
        if hopeful:
            self._start(hopeful[0])
            self._waiting = hopeful[1:]
        else:
            clear = (each for each in self._within(_WORTH_IT) if each == NONE or self._gain(each) > self._spread(each))
            self.method, self.finished = next(clear, NONE), True

    def _wire(self, method: Candidate) -> float:
        return self._costs[method].bytes / self._link.rate

    def _step(self, method: Candidate) -> float:
        return median(self._exchanges[method]) + median(self._rests)

    def _best(self) -> float:
        return min(map(self._step, self._exchanges))

    def _within(self, factor: float) -> list[Candidate]:
        """Gentlest first."""
        return [each for each in self._costs if each in self._exchanges and self._step(each) <= factor * self._best()]

    def _gain(self, method: Candidate) -> float:
        """The seconds that it saves of a dense step. If none was timed, the least that it saves."""
        dense = median(self._exchanges[NONE]) if NONE in self._exchanges else self._wire(NONE)
        return dense - median(self._exchanges[method])

    def _timings(self, method: Candidate) -> list[list[float]]:
        """Those that its gain follows from, each method's in rising order."""
        return [sorted(self._exchanges[each]) for each in (method, NONE) if each in self._exchanges]

    def _spread(self, method: Candidate) -> float:
        """The wider range, of its timings or dense's. The slowest of three or more is left out as a stray delay."""
        return max(each[-2 if len(each) > 2 else -1] - each[0] for each in self._timings(method))

    def _is_in_doubt(self, method: Candidate) -> bool:
        if NONE not in self._exchanges:
            # A stray delay is no reason to put a dense step on a slow link.
            return self._gain(method) <= self._spread(method)
        return self._gain(method) <= _BEYOND_DOUBT * max(each[-1] - each[0] for each in self._timings(method))

    def _verdict(self) -> str:
        rival = self._within(_WORTH_IT)[0]
        if self.method == NONE != rival:
            gain, spread = _ms(self._gain(rival)), _ms(self._spread(rival))
            return f"The gain of {rival.spec}, {gain}, is within the timings' spread of {spread}"
        if self._step(self.method) > self._best():
            return f"No method that compresses more makes a step {_WORTH_IT - 1:.0%} faster"
        return "Compression would be slower" if self.method == NONE else "It makes the fastest step"

    def _margin(self) -> str:
        gain, spread = _ms(self._gain(self.method)), _ms(self._spread(self.method))
        return f"Its gain over dense, {gain}, exceeds the timings' spread of {spread}."

    def reason(self) -> str:
        if not self._exchanges:
            return "No method would move fewer bytes."
        timed = [f"{each.spec} {_ms(self._step(each))}" for each in self._costs if each in self._exchanges]
        untried = [f"{each.spec} {_ms(self._wire(each))}" for each in self._costs if each not in self._exchanges]
        return " ".join(
            [
                f"{self._verdict()}: {', '.join(timed)}.",
                *([self._margin()] if self.method != NONE and len(self._exchanges[self.method]) > 1 else []),
                f"The link carries {8e-9 * self._link.rate:.3g} Gb/s, with a latency of {_ms(self._link.latency)}.",
                *([f"Not tried, as their bytes alone would take: {', '.join(untried)}."] if untried else []),
            ]
        )


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"

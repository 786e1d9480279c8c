"""Times a contender's steps as a mean over whole rounds, with no pause in which a payload could travel for free."""

from __future__ import annotations

import math
import time
from statistics import mean
from typing import Callable, Mapping

from grace_dl.bench import rounds
from grace_dl.bench.outputs import Row
from grace_dl.bench.training import join, opening_steps
from grace_dl.bench.turns import milliseconds, take_turns

STEPS_A_TURN = 10
_LONGEST_TURN_MS = 2000


class RoundTimer:
    def __init__(self, name: str, step: Callable[[], object], timed_steps: int) -> None:
        self._name, self._step, self._round = name, step, rounds.steps_a_round(name)
        self._take_rounds(math.ceil(opening_steps(name) / self._round))
        affordable = int(_LONGEST_TURN_MS / join().slowest(lambda: self._take_rounds(1)))
        self._rounds = max(1, min(math.ceil(min(STEPS_A_TURN, timed_steps) / self._round), affordable))
        self._leads_in = affordable > 0 or rounds.sends_updates(name)
        self._times: list[float] = []
        self._busy: list[float] = []

    def _take_rounds(self, count: int) -> None:
        for _ in range(count * self._round):
            self._step()

    def __call__(self) -> float:
        """Takes a turn, and returns its ms."""
        join().gather(0)
        # As in steady training, the first timed round then has warm caches, and a payload that has only just left.
        if self._leads_in:
            self._take_rounds(1)
        steps, start = self._rounds * self._round, time.process_time()
        own = milliseconds(lambda: self._take_rounds(self._rounds))
        self._busy.append(1000 * (time.process_time() - start) / steps)
        elapsed = max(join().gather(own))
        self._times.append(elapsed / steps)
        return elapsed

    def figures(self) -> Row:
        """`times` has each turn's mean step."""
        steps = len(self._times) * self._rounds * self._round
        means = {"ms": mean(self._times), "busy_ms": mean(self._busy)}
        return {"method": self._name, **means, "steps": steps, "times": self._times}


def time_in_turns(timers: Mapping[str, RoundTimer], steps: int, seconds: float, label: str | None) -> list[Row]:
    take_turns(timers, math.ceil(steps / STEPS_A_TURN), seconds=seconds, label=label)
    return [timer.figures() for timer in timers.values()]

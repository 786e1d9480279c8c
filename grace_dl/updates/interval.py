"""`every=auto`: the smallest interval at which the ranks hardly wait for the link."""

from __future__ import annotations

import math
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import Callable, Iterator, Sequence

#: The share of the time that may go to waiting.
_MOST_WAITING = 0.05
#: The first rounds compile kernels and fault buffers in.
_UNTIMED_ROUNDS, _TIMED_ROUNDS = 2, 7
#: DiLoCo's own interval.
_LONGEST = 500


class Stopwatch:
    """Times rounds of one step each, in which the ranks wait for their payloads."""

    def __init__(self, wait_for_device: Callable[[], None]) -> None:
        self._laps: list[tuple[float, float]] = []
        self._wait_for_device, self._last_arrival = wait_for_device, perf_counter()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """From sending a round's payloads until all have arrived."""
        self._wait_for_device()
        sent_at = perf_counter()
        yield
        self._wait_for_device()
        now = perf_counter()
        self._laps.append((sent_at - self._last_arrival, now - sent_at))
        self._last_arrival = now

    @property
    def laps(self) -> list[tuple[float, float]]:
        """The seconds of each step and of each wait, once there are enough."""
        return self._laps[_UNTIMED_ROUNDS:] if len(self._laps) >= _UNTIMED_ROUNDS + _TIMED_ROUNDS else []


def choose_interval(laps_by_rank: Sequence[Sequence[Sequence[float]]], overlap: bool) -> tuple[int, str]:
    """Also gives the reason. In each round, the rank that came last waited for the link alone."""
    rounds = list(zip(*laps_by_rank))
    step = median(max(seconds for seconds, _ in laps) for laps in rounds)
    link = median(min(seconds for _, seconds in laps) for laps in rounds)
    # With overlap a round lasts as long as the link or the steps do, and without it as long as both.
    least_work = link * (1 - _MOST_WAITING) / (1 if overlap else _MOST_WAITING)
    every = math.floor(least_work / step) + 1
    facts = f"A step takes {1000 * step:.3g} ms, and a round's payloads take {1000 * link:.3g} ms."
    if every > _LONGEST:
        return _LONGEST, f"{facts} It would take every={every} to wait less than {_MOST_WAITING:.0%}: compress more."
    return every, f"{facts} That is the smallest interval at which waiting is under {_MOST_WAITING:.0%} of the time."

"""Decides whether backward pauses for the ranks' check."""

from __future__ import annotations

from time import monotonic
from typing import Callable

_LONGEST_SECONDS = 0.05
#: A link on which no check is answered this soon has a long round trip.
_NEAR_SECONDS = 0.01
_TRIALS = 5


class Pause:
    """After a short pause, the first bucket can travel beside the rest of backward.

    Where a round trip is long, the pause would add one to every step, so there the check travels beside backward
    instead. One slow answer does not show that, since the other rank may only be late.
    """

    def __init__(self) -> None:
        self._pauses, self._is_near = 0, False

    def __call__(self, passes_within: Callable[[float], bool]) -> bool:
        """Says whether the check has passed."""
        self._pauses += 1
        start = monotonic()
        has_passed = passes_within(_LONGEST_SECONDS if self._is_near or self._pauses <= _TRIALS else 0)
        self._is_near |= has_passed and monotonic() - start < _NEAR_SECONDS
        return has_passed

"""Finds a gradient that shares memory with another in flight, whose result would overwrite it."""

from __future__ import annotations

from bisect import bisect_right
from typing import Callable, Sequence


class Extents:
    """Where the gradients of the steps in flight lie."""

    def __init__(self) -> None:
        #: The starts and ends, in turns, of the ranges of addresses that are taken.
        self._bounds: list[int] = []
        self._starts: dict[str, int] = {}
        self._ends: dict[str, int] = {}

    def claim(self, name: str, start: int, end: int) -> Sequence[str]:
        """The other gradients that this one overlaps."""
        bounds, self._starts[name], self._ends[name] = self._bounds, start, end
        first = bisect_right(bounds, start)
        if first % 2 == 0 and (first == len(bounds) or end <= bounds[first]):
            bounds[first:first] = start, end
            return ()
        last = bisect_right(bounds, end - 1)
        bounds[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)
        return [other for other, at in self._starts.items() if other != name and at < end and start < self._ends[other]]

    def only(self, is_wanted: Callable[[str], bool]) -> Extents:
        kept = Extents()
        for name in filter(is_wanted, self._starts):
            kept.claim(name, self._starts[name], self._ends[name])
        return kept

"""Finds a gradient that shares memory with another in flight, whose result would overwrite it."""

from __future__ import annotations

from bisect import bisect_right
from typing import Any, Callable


class Extents:
    """Ranges of addresses that do not overlap, each with its owner."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._rows: list[tuple[int, list[Any]]] = []

    def claim(self, start: int, end: int, owner: Any) -> list[Any]:
        """The owners of the ranges that this one overlaps. Those then become one range."""
        starts, rows = self._starts, self._rows
        first = last = bisect_right(starts, start)
        if first and rows[first - 1][0] > start:
            first -= 1
        while last < len(starts) and starts[last] < end:
            last += 1
        if first == last:
            starts.insert(first, start)
            rows.insert(first, (end, [owner]))
            return []
        others = [other for _, owners in rows[first:last] for other in owners]
        starts[first:last] = [min(start, starts[first])]
        rows[first:last] = [(max(end, rows[last - 1][0]), [*others, owner])]
        return others

    def keep(self, is_wanted: Callable[[Any], Any]) -> None:
        """Drops the other owners, and the ranges that are left with none."""
        rows = [(start, end, list(filter(is_wanted, owners))) for start, (end, owners) in zip(self._starts, self._rows)]
        self._starts = [start for start, _, owners in rows if owners]
        self._rows = [(end, owners) for _, end, owners in rows if owners]

"""Working memory that each thread keeps, so that steady steps allocate none."""

from __future__ import annotations

import threading
from itertools import accumulate
from typing import Any, Sequence

import numpy as np

_buffers = threading.local()
#: Making a view takes as long as a kernel does on a small tensor, so those of so many calls are kept.
_MOST_LAYOUTS = 256


class Joiner:
    """Joins int32 arrays in a buffer that it keeps, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.int32)

    def join(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        """Valid until the next call."""
        length = sum(map(len, pieces))
        if not length <= len(self._buffer) <= 4 * length:
            self._buffer = np.empty(length + length // 8, np.int32)
        return np.concatenate(pieces, out=self._buffer[:length])


def scratch(purpose: str, lengths: Sequence[int], dtype: Any = np.float32) -> list[np.ndarray]:
    """Uninitialised arrays of a four-byte type, valid until this thread asks for the same purpose again."""
    views: dict[Any, list[np.ndarray]]
    buffer, views = getattr(_buffers, purpose, None) or (np.empty(0, np.int32), {})
    key = dtype, *lengths
    if key not in views:
        if len(buffer) < sum(lengths):
            buffer, views = np.empty(sum(lengths), np.int32), {}
        elif len(views) == _MOST_LAYOUTS:
            views.clear()
        typed = buffer.view(dtype)
        views[key] = [typed[end - length : end] for end, length in zip(accumulate(lengths), lengths)]
        setattr(_buffers, purpose, (buffer, views))
    return list(views[key])

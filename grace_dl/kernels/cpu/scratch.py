"""Working memory that each thread keeps, so that steady steps allocate none."""

from __future__ import annotations

import threading
from itertools import accumulate
from typing import Any, Callable, Sequence

import numpy as np

from grace_dl.kernels.arrays import size_of

_buffers = threading.local()
#: Making a view takes as long as a kernel does on a small tensor, so those of so many calls are kept.
_MOST_LAYOUTS = 256
_LINE, _SMALLEST_ALIGNED = 64, 1 << 12


def aligned(make: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty` or `np.zeros`. A large array starts at a cache line, so that no vector of it lies in two."""
    size = size_of(shape) * np.dtype(dtype).itemsize
    if size < _SMALLEST_ALIGNED:
        return make(shape, dtype)
    room = make(size + _LINE, np.uint8)
    return np.ndarray(shape, dtype, room.data, -room.ctypes.data % _LINE)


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
            buffer, views = aligned(np.empty, (sum(lengths),), np.int32), {}
        elif len(views) == _MOST_LAYOUTS:
            views.clear()
        typed = buffer.view(dtype)
        views[key] = [typed[end - length : end] for end, length in zip(accumulate(lengths), lengths)]
        setattr(_buffers, purpose, (buffer, views))
    return list(views[key])

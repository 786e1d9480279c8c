"""Memory for results. TensorFlow takes it over without a copy, and it comes back when the tensor is freed."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Tuple

import numpy as np

_ALIGNMENT = 64
#: Memory, and the first aligned address in it.
_Block = Tuple[np.ndarray, int]


class _Loan:
    """The base of every view of a lent block, so it lives exactly as long as the block is in use."""

    def __init__(self, block: _Block, size: int) -> None:
        self._memory, start = block
        self.__array_interface__ = {"version": 3, "data": (start, False), "typestr": "|u1", "shape": (size,)}


@functools.lru_cache(maxsize=256)
def _idle_blocks(size: int) -> list[_Block]:
    return []


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but it reuses pages: faulting in new ones costs more than most methods do."""
    size = functools.reduce(operator.mul, shape, dtype.itemsize)
    if size == 0:
        return np.empty(shape, dtype)
    idle = _idle_blocks(size)
    try:
        block = idle.pop()
    except IndexError:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        block = memory, memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT
    loan = _Loan(block, size)
    weakref.finalize(loan, idle.append, block)
    return np.asarray(loan).view(dtype).reshape(shape)


def is_lent(array: np.ndarray) -> bool:
    """Whether `array` came from `empty`, and lies as a TensorFlow tensor must."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base  # type: ignore[assignment]
    return isinstance(owner, _Loan) and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0

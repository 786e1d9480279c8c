"""The tables of integers in which a kernel finds its tensors, as the host holds them."""

from __future__ import annotations

from functools import lru_cache
from operator import attrgetter
from typing import Any, Hashable, Sequence, Tuple

import numpy as np

from grace_dl.errors import GraceError
from grace_dl.kernels.arrays import DeviceArray
from grace_dl.kernels.cuda.jit import BLOCK

_MOST_VALUES = 2**31 - 1
_size = attrgetter("size")


class Fixed:
    """A table that is known by its identity, which is quicker to look up than its values."""

    def __init__(self, values: Any) -> None:
        self.values = np.asarray(values, np.int64)


class Grid(Fixed):
    """One program for each block of each tensor."""

    def __init__(self, sizes: tuple[int, ...], block: int) -> None:
        if max(sizes, default=0) > _MOST_VALUES:
            raise GraceError(f"On a GPU a bucket takes {_MOST_VALUES} values at most. Lower bucket_mb.")
        blocks = np.array([max(-(-size // block), 1) for size in sizes], np.int64)
        self.tensors, self.programs = len(sizes), int(blocks.sum())
        tensors = np.repeat(np.arange(len(sizes)), blocks)
        starts = (np.arange(self.programs) - (np.cumsum(blocks) - blocks)[tensors]) * block
        super().__init__(np.stack([tensors, starts, np.array(sizes, np.int64)[tensors]], axis=1))


class Keys(Tuple[int, ...]):
    """Each tensor's key for the random generator: the only table that differs between two steady steps."""

    #: What to ask a later step for, to get the keys that take their place.
    request: Any


grid_of = lru_cache(maxsize=1024)(Grid)


def grid_over(arrays: Sequence[DeviceArray], block: int = BLOCK.value) -> Grid:
    return grid_of(tuple(map(_size, arrays)), block)


def float_bits(values: Any) -> Any:
    """Floats as the integers that a table can hold."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float32).view(np.int32).tolist()


def contents_of(tables: Sequence[Any]) -> dict[Hashable, np.ndarray]:
    return {each: (each.values if isinstance(each, Fixed) else np.array(each, np.int64)).ravel() for each in tables}

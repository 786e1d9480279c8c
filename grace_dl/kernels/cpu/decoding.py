"""Adds up the ranks' payloads a block at a time, so that the result is written once."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from grace_dl.kernels.cpu.floats import saturated, so_far
from grace_dl.kernels.cpu.jit import BLOCK, Array, inline
from grace_dl.kernels.cpu.lanes import LANES
from grace_dl.kernels.cpu.memory import can_stream, load, read, store, stream, whole, window

#: Half a unit in the last place of the largest float: adding less than this cannot overflow.
_HARMLESS = np.float32(2.0**103)


def adder(decode: Callable[[int, Any], Any]) -> Any:
    """From `decode(start, source)`, which gives the 32 values at `start` in a block, a helper that adds a rank's block.

    The sum runs in `totals`, and the last rank's turn writes it to `out`. No value is larger than `bound`.
    """
    values_at = inline(decode)

    def add_block(
        source: Any, bound: float, out: Array, first: int, totals: Array, rank: int, ranks: int, add: bool
    ) -> None:
        block, last = window(out, first, BLOCK), rank + 1 == ranks
        streaming, usual = can_stream(out) and not add, len(block) == BLOCK and bound < _HARMLESS
        # The usual cases get loops without a branch, which take half the instructions.
        if usual and rank == 0 and not last and not add:
            for start in range(0, BLOCK, LANES):
                store(whole(totals, start), 0, values_at(start, source))
        elif usual and rank and last and streaming:
            for start in range(0, BLOCK, LANES):
                stream(whole(block, start), 0, load(whole(totals, start), 0) + values_at(start, source), True)
        elif usual and rank == 0 and last and add:
            for start in range(0, BLOCK, LANES):
                store(whole(block, start), 0, saturated(read(whole(block, start), 0) + values_at(start, source)))
        else:
            for start in range(0, len(block), LANES):
                values = (load(totals, start) if rank else so_far(block, start, add)) + values_at(start, source)
                stream(block if last else totals, start, saturated(values), streaming and last)

    # Compiled functions are told apart by name.
    add_block.__qualname__ += decode.__name__
    return inline(add_block)

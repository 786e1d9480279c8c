"""Sums, maxima and scans over a tensor that several programs share, within the same launch.

Each program stores its part in its own slots and counts itself in. The last one to arrive combines the parts, in the
order of the blocks. So no floats are added atomically, and every run gives the same bits.
"""

import triton
import triton.language as tl

from grace_dl.kernels.cuda.jit import BLOCK, Doubles, Ints, magnitude_bits

#: Each program, or each tensor, has so many slots for its sums or counts.
SLOTS = tl.constexpr(4)
_AT_ONCE = tl.constexpr(512)


@triton.jit
def own_slots(slots: tl.tensor) -> tl.tensor:
    return slots + SLOTS * tl.program_id(0).to(tl.int64)


@triton.jit
def arrives_last(counters: Ints, tensor: tl.tensor, size: tl.tensor) -> tl.tensor:
    """True in one program of a tensor, which then sees all that the others have stored. Uses a tensor's first slot."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counters + SLOTS * tensor, 1, sem="acq_rel") == tl.maximum(size - 1, 0) // BLOCK
    tl.store(counters + SLOTS * tensor, 0, is_last)
    return is_last


@triton.jit
def store_peak(peak: Ints, values: tl.tensor, counters: Ints, tensor: tl.tensor, size: tl.tensor) -> None:
    """The largest magnitude of the whole tensor, or a NaN."""
    highest = counters + SLOTS * tensor + 1
    tl.atomic_max(highest, tl.max(magnitude_bits(values)), sem="relaxed")
    if arrives_last(counters, tensor, size):
        tl.store(peak, tl.atomic_xchg(highest, 0, sem="relaxed"))


@triton.jit
def _blocks_of_tensor(block: tl.tensor, start: tl.tensor, size: tl.tensor) -> tuple:
    first = block - start // BLOCK
    return first, first + tl.maximum(size - 1, 0) // BLOCK + 1


@triton.jit
def total_of(partials: Doubles, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Adds up one slot of all programs of this one's tensor."""
    first, end = _blocks_of_tensor(tl.program_id(0), start, size)
    totals = tl.zeros([_AT_ONCE], tl.float64)
    for run in range(first, end, _AT_ONCE):
        programs = run + tl.arange(0, _AT_ONCE)
        totals += tl.load(partials + SLOTS * programs, programs < end, 0.0)
    return tl.sum(totals)


@triton.jit
def scan(
    counts: Ints, before: Ints, totals: Ints, block: tl.tensor, tensor: tl.tensor, start: tl.tensor, size: tl.tensor
) -> None:
    """For each slot of this block's tensor: the counts of the blocks before each block, and of all."""
    first, end = _blocks_of_tensor(block, start, size)
    slots, carried = tl.arange(0, SLOTS), tl.zeros([SLOTS], tl.int32)
    for run in range(first, end, _AT_ONCE):
        programs = (run + tl.arange(0, _AT_ONCE))[:, None]
        at = SLOTS * programs + slots[None, :]
        own = tl.load(counts + at, programs < end, 0)
        tl.store(before + at, carried[None, :] + tl.cumsum(own, 0) - own, programs < end)
        carried += tl.sum(own, 0)
    tl.store(totals + SLOTS * tensor + slots, carried)

"""Choosing the positions of the largest keys, in rising order, by a radix select that stays on the device.

A key is a float's bits, flipped and masked so that they order magnitudes, or one side of zero. Each tensor's slots in
`cuts` hold a key and a count: all larger keys are chosen, and the first so many that equal it.
"""

from typing import List, NamedTuple, Optional

import numpy as np
import triton
import triton.language as tl

from grace_dl.kernels.arrays import ABSENT, DeviceArray
from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    MAGNITUDE_BITS,
    SIGN_BIT,
    Doubles,
    Ints,
    Table,
    block_at,
    block_of,
    float_of,
    floats,
    ints,
    kernel,
    length,
    load_block,
    saturate,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.reductions import SLOTS, arrives_last, own_slots, scan, total_of
from grace_dl.kernels.cuda.tables import float_bits, grid_over
from grace_dl.kernels.dtypes import INT32

#: Four passes learn eight of the cut's 31 bits each, and the last counts the chosen keys.
_DIGITS, _PASSES = tl.constexpr(256), tl.constexpr(5)
#: Up to so many candidates in a block are counted one by one.
_FEW = tl.constexpr(64)


class _Order(NamedTuple):
    flip: int
    keep: int
    #: Smaller keys are never chosen.
    least: int


class _Tally(NamedTuple):
    cuts: DeviceArray
    #: The counts of keys above the cut and of its equals: in each block, in the blocks before it, and in each tensor.
    marked: DeviceArray
    before: DeviceArray
    totals: DeviceArray


_MAGNITUDES = _Order(0, MAGNITUDE_BITS.value, 0)


@triton.jit
def _keys_of(bits: tl.tensor, room: tl.tensor, flip: tl.tensor, keep: tl.tensor, least: tl.tensor) -> tuple:
    keys = (bits ^ flip) & keep
    return keys, (tl.arange(0, BLOCK) < room) & (keys >= least)


@triton.jit
def _keys(source: Ints, start: tl.tensor, size: tl.tensor, flip: tl.tensor, keep: tl.tensor, least: tl.tensor) -> tuple:
    return _keys_of(load_block(source, start, size), size - start, flip, keep, least)


@triton.jit
def _count_digits(histogram: Ints, digits: tl.tensor, candidates: tl.tensor) -> None:
    if tl.sum(candidates.to(tl.int32)) > _FEW:
        counts = tl.histogram(digits, _DIGITS, candidates)
        tl.atomic_add(histogram + tl.arange(0, _DIGITS), counts, counts > 0, sem="relaxed")
    else:
        tl.atomic_add(histogram + digits, 1, candidates, sem="relaxed")


@triton.jit
def _marks(keys: tl.tensor, eligible: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """Keys above the cut count in the low 16 bits, and its equals in the high ones."""
    return tl.where(eligible & (keys >= cut), tl.where(keys > cut, 1, 1 << 16), 0)


@triton.jit
def _count_marks(slots: Ints, marks: tl.tensor) -> None:
    both = tl.sum(marks)
    tl.store(slots, both & 0xFFFF)
    tl.store(slots + 1, both >> 16)


@kernel
def _narrow_cuts(
    grid: Table,
    sources: Table,
    flip: tl.int32,
    keep: tl.int32,
    least: tl.int32,
    ratio: tl.float64,
    chosen: Table,
    histograms: Ints,
    counters: Ints,
    cuts: Ints,
    marked: Ints,
    before: Ints,
    totals: Ints,
) -> None:
    """A tensor gets `ratio` of its eligible keys, or if that is zero, as many as `chosen` holds.

    There is a program for each block and pass, which waits until its tensor's pass before has ended. Programs draw
    their work in order as they start, so those that one waits for are running already.
    """
    tickets, blocks = counters + 3, tl.num_programs(0) // _PASSES
    ticket = tl.atomic_add(tickets, 1, sem="relaxed")
    tl.store(tickets, 0, ticket == tl.num_programs(0) - 1)
    turn, block = ticket // blocks, ticket % blocks
    tensor, start, size = block_at(grid, block)
    keys, eligible = _keys(ints(sources, tensor), start, size, flip, keep, least)
    passes_done, own_cut = counters + SLOTS * tensor + 2, cuts + SLOTS * tensor
    cut, wanted = 0, 0
    if turn > 0:
        while tl.atomic_add(passes_done, 0, sem="acquire") < turn:
            pass
        cut, wanted = tl.load(own_cut), tl.load(own_cut + 1)
    if turn == _PASSES - 1:
        _count_marks(marked + SLOTS * block, _marks(keys, eligible, cut))
        if arrives_last(counters, tensor, size):
            scan(marked, before, totals, block, tensor, start, size)
            tl.store(passes_done, 0)
    else:
        known, differences, histogram = 31 - 8 * turn, keys ^ cut, histograms + _DIGITS * tensor
        shift = tl.maximum(known - 8, 0)
        _count_digits(histogram, (differences >> shift) & (_DIGITS - 1), eligible & ((differences >> known) == 0))
        if arrives_last(counters, tensor, size):
            digits = tl.arange(0, _DIGITS)
            counts = tl.load(histogram + digits)
            tl.debug_barrier()
            tl.store(histogram + digits, 0)
            members = tl.sum(counts)
            if turn == 0:
                share = tl.maximum((members.to(tl.float64) * ratio).to(tl.int32), 1)
                wanted = tl.minimum(tl.where(ratio > 0, share, length(chosen, tensor).to(tl.int32)), members)
            digit = tl.sum((members - tl.cumsum(counts, 0) + counts >= wanted).to(tl.int32)) - 1
            tl.store(own_cut, cut | (digit << shift))
            tl.store(own_cut + 1, wanted - tl.sum(tl.where(digits > digit, counts, 0)))
            tl.debug_barrier()
            tl.atomic_xchg(passes_done, turn + 1, sem="release")


@kernel
def _count_chosen(
    grid: Table,
    sources: Table,
    flip: tl.int32,
    keep: tl.int32,
    least: tl.int32,
    counters: Ints,
    cuts: Ints,
    marked: Ints,
    before: Ints,
    totals: Ints,
) -> None:
    """The last pass of `_narrow_cuts`, for cuts that are given."""
    tensor, start, size = block_of(grid)
    keys, eligible = _keys(ints(sources, tensor), start, size, flip, keep, least)
    _count_marks(own_slots(marked), _marks(keys, eligible, tl.load(cuts + SLOTS * tensor)))
    if arrives_last(counters, tensor, size):
        scan(marked, before, totals, tl.program_id(0), tensor, start, size)


@kernel
def _write_chosen(
    grid: Table,
    sources: Table,
    flip: tl.int32,
    keep: tl.int32,
    least: tl.int32,
    cuts: Ints,
    before: Ints,
    chosen: Table,
    outs: Table,
    partials: Doubles,
) -> None:
    """It also copies the chosen values, if there is room for them. For one side of zero, it adds them up."""
    tensor, start, size = block_of(grid)
    bits = load_block(ints(sources, tensor), start, size)
    keys, eligible = _keys_of(bits, size - start, flip, keep, least)
    marks, ties = _marks(keys, eligible, tl.load(cuts + SLOTS * tensor)), tl.load(cuts + SLOTS * tensor + 1)
    earlier = tl.cumsum(marks, 0) - marks
    equals = tl.load(own_slots(before) + 1) + (earlier >> 16)
    places = tl.load(own_slots(before)) + (earlier & 0xFFFF) + tl.minimum(equals, ties)
    taken = ((marks == 1) | ((marks > 1) & (equals < ties))) & (places < length(chosen, tensor))
    tl.store(ints(chosen, tensor) + places, start + tl.arange(0, BLOCK), taken)
    tl.store(ints(outs, tensor) + places, bits, taken & (places < length(outs, tensor)))
    if least != 0:
        tl.store(own_slots(partials), tl.sum(tl.where(taken, float_of(bits), 0.0).to(tl.float64)))


def _tally_for(gpu: Launcher, values: Arrays) -> _Tally:
    return _Tally(gpu.slots("cuts", len(values), INT32), *gpu.room_to_scan(grid_over(values)))


def _find_cuts(gpu: Launcher, values: Arrays, order: _Order, ratio: float, chosen: Arrays) -> _Tally:
    grid, tally = grid_over(values), _tally_for(gpu, values)
    counts = gpu.zeroed("histograms", _DIGITS.value * len(values), INT32), gpu.counters(len(values))
    gpu.run(_narrow_cuts, _PASSES.value * grid.programs, grid, values, *order, ratio, chosen, *counts, *tally)
    return tally


def _choose(
    gpu: Launcher, values: Arrays, order: _Order, tally: _Tally, chosen: Arrays, out: Optional[Arrays] = None
) -> DeviceArray:
    """Returns each block's sum."""
    grid, out = grid_over(values), out or [ABSENT] * len(values)
    partials, _ = gpu.partial_sums(grid)
    gpu.over(_write_chosen, grid, values, *order, tally.cuts, tally.before, chosen, out, partials)
    return partials


def select_largest(gpu: Launcher, values: Arrays, chosen: Arrays, out: Arrays) -> None:
    _choose(gpu, values, _MAGNITUDES, _find_cuts(gpu, values, _MAGNITUDES, 0.0, chosen), chosen, out)


@kernel
def _side_mean(grid: Table, partials: Doubles, totals: Ints, cuts: Ints, means: Table, found: Ints) -> None:
    tensor, start, size = block_of(grid)
    if start == 0:
        count = tl.load(totals + SLOTS * tensor) + tl.load(cuts + SLOTS * tensor + 1)
        tl.store(floats(means, tensor), saturate(total_of(partials, start, size) / tl.maximum(count, 1).to(tl.float64)))
        tl.store(found + tensor, count)


def select_side(gpu: Launcher, values: Arrays, negative: bool, ratio: float, chosen: Arrays, mean: Arrays) -> List[int]:
    """Waits for the device, to learn the counts."""
    order = _Order(SIGN_BIT.value if negative else 0, -1, 1)
    tally, (found,) = _find_cuts(gpu, values, order, ratio, chosen), gpu.scratch("found", [len(values)], INT32)
    partials = _choose(gpu, values, order, tally, chosen)
    gpu.over(_side_mean, values, partials, tally.totals, tally.cuts, mean, found)
    return found.to_host().tolist()


def select_at_least(gpu: Launcher, values: Arrays, threshold: float, chosen: Arrays, out: Arrays) -> List[int]:
    """Waits for the device, to learn the counts."""
    slots, tally = np.zeros((len(values), SLOTS.value), np.int32), _tally_for(gpu, values)
    slots[:, 0] = float_bits(threshold) - 1
    gpu.write(slots.ravel(), tally.cuts)
    gpu.over(_count_chosen, values, values, *_MAGNITUDES, gpu.counters(len(values)), *tally)
    _choose(gpu, values, _MAGNITUDES, tally, chosen, out)
    return tally.totals.to_host()[:: SLOTS.value].tolist()

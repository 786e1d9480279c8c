"""Choosing the positions of the largest keys, in rising order, by a radix select that stays on the device.

A key is a float's bits, flipped and masked so that they order magnitudes, or one side of zero. Each tensor's slots in
`cuts` hold a key and a count: all larger keys are chosen, and the first so many that equal it.
"""

from typing import List, NamedTuple

import numpy as np
import triton
import triton.language as tl

from grace_dl.kernels.arrays import DeviceArray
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

#: Each pass learns the next eight of the cut's 31 bits.
_DIGITS, _PASSES = tl.constexpr(256), tl.constexpr(4)
#: Up to so many candidates in a block are counted one by one.
_FEW = tl.constexpr(64)


class _Order(NamedTuple):
    flip: int
    keep: int
    #: Smaller keys are never chosen.
    least: int


_MAGNITUDES = _Order(0, MAGNITUDE_BITS.value, 0)


@triton.jit
def _keys(source: Ints, start: tl.tensor, size: tl.tensor, flip: tl.tensor, keep: tl.tensor, least: tl.tensor) -> tuple:
    keys = (load_block(source, start, size) ^ flip) & keep
    return keys, (tl.arange(0, BLOCK) < size - start) & (keys >= least)


@triton.jit
def _count_digits(histogram: Ints, digits: tl.tensor, candidates: tl.tensor) -> None:
    if tl.sum(candidates.to(tl.int32)) > _FEW:
        counts = tl.histogram(digits, _DIGITS, candidates)
        tl.atomic_add(histogram + tl.arange(0, _DIGITS), counts, counts > 0, sem="relaxed")
    else:
        tl.atomic_add(histogram + digits, 1, candidates, sem="relaxed")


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
) -> None:
    """A tensor gets `ratio` of its eligible keys, or if that is zero, as many as `chosen` holds.

    There is a program for each block and pass, which waits until its tensor's pass before has ended. Programs draw
    their work in order as they start, so those that one waits for are running already.
    """
    tickets, blocks = counters + 3, tl.num_programs(0) // _PASSES
    ticket = tl.atomic_add(tickets, 1, sem="relaxed")
    tl.store(tickets, 0, ticket == tl.num_programs(0) - 1)
    turn = ticket // blocks
    tensor, start, size = block_at(grid, ticket % blocks)
    keys, eligible = _keys(ints(sources, tensor), start, size, flip, keep, least)
    passes_done, own_cut = counters + SLOTS * tensor + 2, cuts + SLOTS * tensor
    cut, wanted = 0, 0
    if turn > 0:
        while tl.atomic_add(passes_done, 0, sem="acquire") < turn:
            pass
        cut, wanted = tl.load(own_cut), tl.load(own_cut + 1)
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
        tl.atomic_xchg(passes_done, (turn + 1) % _PASSES, sem="release")


def _find_cuts(gpu: Launcher, values: Arrays, order: _Order, ratio: float, chosen: Arrays) -> DeviceArray:
    grid, cuts = grid_over(values), gpu.slots("cuts", len(values), INT32)
    counts = gpu.zeroed("histograms", _DIGITS.value * len(values), INT32), gpu.counters(len(values))
    gpu.run(_narrow_cuts, _PASSES.value * grid.programs, grid, values, *order, ratio, chosen, *counts, cuts)
    return cuts


@triton.jit
def _marks(keys: tl.tensor, eligible: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """Keys above the cut count in the low 16 bits, and its equals in the high ones."""
    return tl.where(eligible & (keys >= cut), tl.where(keys > cut, 1, 1 << 16), 0)


@kernel
def _count_chosen(
    grid: Table,
    sources: Table,
    flip: tl.int32,
    keep: tl.int32,
    least: tl.int32,
    cuts: Ints,
    counters: Ints,
    counts: Ints,
    before: Ints,
    totals: Ints,
) -> None:
    tensor, start, size = block_of(grid)
    keys, eligible = _keys(ints(sources, tensor), start, size, flip, keep, least)
    both = tl.sum(_marks(keys, eligible, tl.load(cuts + SLOTS * tensor)))
    tl.store(own_slots(counts), both & 0xFFFF)
    tl.store(own_slots(counts) + 1, both >> 16)
    if arrives_last(counters, tensor, size):
        scan(counts, before, totals, tensor, start, size)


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
    partials: Doubles,
) -> None:
    """For one side of zero, it also adds up the chosen values."""
    tensor, start, size = block_of(grid)
    keys, eligible = _keys(ints(sources, tensor), start, size, flip, keep, least)
    marks, ties = _marks(keys, eligible, tl.load(cuts + SLOTS * tensor)), tl.load(cuts + SLOTS * tensor + 1)
    earlier = tl.cumsum(marks, 0) - marks
    equals = tl.load(own_slots(before) + 1) + (earlier >> 16)
    places = tl.load(own_slots(before)) + (earlier & 0xFFFF) + tl.minimum(equals, ties)
    taken = ((marks == 1) | ((marks > 1) & (equals < ties))) & (places < length(chosen, tensor))
    tl.store(ints(chosen, tensor) + places, start + tl.arange(0, BLOCK), taken)
    if least != 0:
        tl.store(own_slots(partials), tl.sum(tl.where(taken, float_of(keys ^ flip), 0.0).to(tl.float64)))


def _choose(gpu: Launcher, values: Arrays, order: _Order, cuts: DeviceArray, chosen: Arrays) -> tuple:
    """Returns each tensor's count of keys above its cut, and each block's sum."""
    grid = grid_over(values)
    (counts, before, totals), (partials, counters) = gpu.room_to_scan(grid), gpu.partial_sums(grid)
    gpu.over(_count_chosen, grid, values, *order, cuts, counters, counts, before, totals)
    gpu.over(_write_chosen, grid, values, *order, cuts, before, chosen, partials)
    return totals, partials


def select_largest(gpu: Launcher, values: Arrays, chosen: Arrays) -> None:
    _choose(gpu, values, _MAGNITUDES, _find_cuts(gpu, values, _MAGNITUDES, 0.0, chosen), chosen)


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
    cuts, (found,) = _find_cuts(gpu, values, order, ratio, chosen), gpu.scratch("found", [len(values)], INT32)
    totals, partials = _choose(gpu, values, order, cuts, chosen)
    gpu.over(_side_mean, values, partials, totals, cuts, mean, found)
    return found.to_host().tolist()


def select_at_least(gpu: Launcher, values: Arrays, threshold: float, chosen: Arrays) -> List[int]:
    """Waits for the device, to learn the counts."""
    slots, cuts = np.zeros((len(values), SLOTS.value), np.int32), gpu.slots("cuts", len(values), INT32)
    slots[:, 0] = float_bits(threshold) - 1
    gpu.write(slots.ravel(), cuts)
    totals, _ = _choose(gpu, values, _MAGNITUDES, cuts, chosen)
    return totals.to_host()[:: SLOTS.value].tolist()

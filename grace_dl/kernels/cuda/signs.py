"""One bit a value: set where the value is below zero."""

from typing import Any

import triton
import triton.language as tl

from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    Doubles,
    Floats,
    Ints,
    Table,
    address,
    block_of,
    floats,
    kernel,
    length,
    load_block,
    saturate,
    so_far,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.packing import ranks_at, store_codes
from grace_dl.kernels.cuda.reductions import arrives_last, own_slots, total_of
from grace_dl.kernels.cuda.tables import grid_over


@triton.jit
def _store_signs(sources: Table, words: Table, tensor: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    values = load_block(floats(sources, tensor), start, size)
    store_codes(words, tensor, tl.full([], 1, tl.int32), start, size, (values < 0).to(tl.int32))
    return values


@kernel
def _pack_signs(grid: Table, sources: Table, words: Table) -> None:
    tensor, start, size = block_of(grid)
    _store_signs(sources, words, tensor, start, size)


def pack_signs(gpu: Launcher, values: Arrays, words: Arrays) -> None:
    gpu.over(_pack_signs, values, values, words)


@kernel
def _side_means(grid: Table, sources: Table, words: Table, partials: Doubles, counters: Ints, means: Table) -> None:
    """A tensor with room for one mean gets that of its magnitudes."""
    tensor, start, size = block_of(grid)
    values, has_sides = _store_signs(sources, words, tensor, start, size), length(means, tensor) == 2
    slots = own_slots(partials)
    if has_sides:
        tl.store(slots, tl.sum(tl.where(values > 0, values, 0.0).to(tl.float64)))
        tl.store(slots + 1, tl.sum(tl.where(values < 0, values, 0.0).to(tl.float64)))
        tl.store(slots + 2, tl.sum((values < 0).to(tl.int32)).to(tl.float64))
    else:
        tl.store(slots, tl.sum(tl.abs(values).to(tl.float64)))
    if arrives_last(counters, tensor, size):
        count, out = size.to(tl.float64), floats(means, tensor)
        if has_sides:
            negatives = total_of(partials + 2, start, size)
            tl.store(out + 1, saturate(total_of(partials + 1, start, size) / tl.maximum(negatives, 1.0)))
            count -= negatives
        tl.store(out, saturate(total_of(partials, start, size) / tl.maximum(count, 1.0)))


def side_means(gpu: Launcher, values: Arrays, peak: Arrays, words: Arrays, means: Arrays) -> None:
    grid = grid_over(values)
    gpu.over(_side_means, grid, values, words, *gpu.partial_sums(grid), means)


@kernel
def _decode_signs(
    grid: Table,
    words: Table,
    means: Table,
    means_are_sent: tl.int32,
    outs: Table,
    weight: tl.float32,
    add: tl.int32,
    offsets: Table,
    ranks: tl.int32,
) -> None:
    tensor, start, size = block_of(grid)
    out, last, at = floats(outs, tensor), length(means, tensor) - 1, start + tl.arange(0, BLOCK)
    total = so_far(out, start, size, add)
    for rank in range(ranks):
        offset = tl.load(offsets + rank)
        sides = (address(means, tensor) + offset * means_are_sent).to(Floats)
        positive = saturate(tl.load(sides) * weight)
        negative = saturate(tl.load(sides + last) * weight) * tl.where(last == 0, -1.0, 1.0)
        bits = tl.load((address(words, tensor) + offset).to(Ints) + (at >> 5), at < size, 0) >> (at & 31)
        total = saturate(total + tl.where((bits & 1) != 0, negative, positive))
    store_block(out, start, size, total)


def decode_signs(
    gpu: Launcher, words: Arrays, means: Any, out: Arrays, weight: float, add: bool, offsets: Any = None
) -> None:
    sides = gpu.each(means, len(out))
    gpu.over(_decode_signs, out, words, sides, sides is means, out, weight, add, *ranks_at(offsets))


@kernel
def _majority(grid: Table, votes: Table, weight: tl.float32) -> None:
    tensor, start, size = block_of(grid)
    sums = floats(votes, tensor)
    store_block(sums, start, size, tl.where(load_block(sums, start, size) < 0, -weight, weight))


def majority(gpu: Launcher, votes: Arrays, weight: float) -> None:
    gpu.over(_majority, votes, votes, weight)

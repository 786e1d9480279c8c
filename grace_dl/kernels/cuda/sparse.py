"""Moving values to and from int32 positions, and drawing those at random."""

from typing import List, Sequence

import triton
import triton.language as tl

from grace_dl.errors import TransportError
from grace_dl.kernels.cuda.counter_random import below, one_of_each_stretch
from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    NAN_BITS,
    Ints,
    Table,
    block_of,
    floats,
    ints,
    kernel,
    length,
    saturate,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.tables import Keys, grid_over
from grace_dl.kernels.damage import UNEQUAL_FIELDS

#: A program's share of the entries. Each costs a trip to memory of its own, so a block would be too many.
RUN = tl.constexpr(512)
#: A program's share of a result to which all ranks add, and the lists that it searches at once.
STRETCH, LISTS = tl.constexpr(4 * BLOCK.value), tl.constexpr(32)


@kernel
def _random_positions(grid: Table, sizes: Table, keys: Table, chosen: Table) -> None:
    tensor, start, count = block_of(grid)
    size, key = tl.load(sizes + tensor), tl.load(keys + tensor)
    turn = below(key, tl.full([], -1, tl.int64), size)
    positions = turn + one_of_each_stretch(key, start + tl.arange(0, RUN), size, length(chosen, tensor))
    positions = tl.where(positions >= size, positions - size, positions)
    store_block(ints(chosen, tensor), start, count, positions.to(tl.int32))


def random_positions(gpu: Launcher, length: List[int], key: Keys, chosen: Arrays) -> None:
    gpu.over(_random_positions, grid_over(chosen, RUN.value), tuple(length), key, chosen)


@triton.jit
def _entries(grid: Table, positions: Table, dense: Table) -> tuple:
    """Also says which positions lie inside their tensor. No other is ever used."""
    tensor, start, count = block_of(grid)
    at = start + tl.arange(0, RUN)
    inside = at < count
    found = tl.load(ints(positions, tensor) + at, inside, 0)
    return tensor, at, inside, floats(dense, tensor) + found, inside & (found >= 0) & (found < length(dense, tensor))


@kernel
def _take(grid: Table, sources: Table, positions: Table, outs: Table) -> None:
    tensor, at, inside, entries, valid = _entries(grid, positions, sources)
    tl.store(floats(outs, tensor) + at, tl.load(entries, valid, 0.0), inside)


def take(gpu: Launcher, values: Arrays, positions: Arrays, out: Arrays) -> None:
    gpu.over(_take, grid_over(positions, RUN.value), values, positions, out)


@kernel
def _zero(grid: Table, outs: Table) -> None:
    tensor, start, size = block_of(grid)
    store_block(floats(outs, tensor), start, size, tl.zeros([BLOCK], tl.float32))


@kernel
def _scatter(grid: Table, sources: Table, positions: Table, outs: Table, weight: tl.float32) -> None:
    tensor, at, inside, entries, valid = _entries(grid, positions, outs)
    values = tl.load(floats(sources, tensor) + tl.where(length(sources, tensor) == 1, 0, at), inside, 0.0)
    tl.store(entries, saturate(tl.load(entries, valid, 0.0) + weight * values), valid)
    tl.store(ints(outs, tensor) + 0 * at, NAN_BITS, (inside ^ valid) & (length(outs, tensor) > 0))


def _require_a_value_for_each(values: Arrays, positions: Arrays) -> None:
    if any(some.size not in (1, places.size) for some, places in zip(values, positions)):
        raise TransportError(UNEQUAL_FIELDS)


def scatter(gpu: Launcher, values: Arrays, positions: Arrays, out: Arrays, weight: float, add: bool) -> None:
    """A position outside its tensor puts a NaN there, as an error would have to wait for the device."""
    _require_a_value_for_each(values, positions)
    if not add:
        gpu.over(_zero, out, out)
    gpu.over(_scatter, grid_over(positions, RUN.value), values, positions, out, weight)


@triton.jit
def _count_below(lists: tl.tensor, counts: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """Bisects several lists of rising positions at once."""
    found, step = tl.zeros(bounds.shape, tl.int32), 1
    longest = tl.max(counts)
    while step <= longest // 2:
        step *= 2
    while step > 0:
        fits = step <= counts - found
        found += tl.where(fits & (tl.load(lists + found + step - 1, fits, 0) < bounds), step, 0)
        step //= 2
    return found


@triton.jit
def search_lists(
    positions: Table,
    tensor: tl.tensor,
    lists: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    """Finds a stretch's entries in a tensor's lists from `first` on, in a circle. So many are `left` to search."""
    # Even lanes look for a list's first entry here, and odd ones for the end of those.
    lanes = tl.arange(0, 2 * LISTS)
    rows = positions + 2 * (tensor * lists + (first + lanes // 2) % lists)
    is_list, is_end = lanes // 2 < left, lanes % 2 == 1
    counts = tl.load(rows + 1, is_list, 0).to(tl.int32)
    found = _count_below(tl.load(rows, is_list, 0).to(Ints), counts, tl.where(is_end, end, start))
    # What lies outside the tensor falls to its first or last program.
    return tl.where(is_end, tl.where(end == size, counts, found), tl.where(start == 0, 0, found))


@triton.jit
def bounds_of(found: tl.tensor, index: tl.tensor) -> tuple:
    """Where the entries start and end in one of the lists that `search_lists` has searched."""
    lanes = tl.arange(0, 2 * LISTS)
    return tl.sum(tl.where(lanes == 2 * index, found, 0)), tl.sum(tl.where(lanes == 2 * index + 1, found, 0))


def by_tensor(by_rank: Sequence[Arrays]) -> Arrays:
    return [each for of_tensor in zip(*by_rank) for each in of_tensor]


@kernel
def _scatter_rising(
    grid: Table, sources: Table, positions: Table, lists: tl.int32, outs: Table, weight: tl.float32
) -> None:
    """Each program finds the entries that fall in its stretch of the result, and adds them list by list."""
    tensor, start, size = block_of(grid)
    out, end = floats(outs, tensor), start + tl.minimum(size - start, STRETCH)
    for offset in range(0, end - start, BLOCK):
        store_block(out, start + offset, end, tl.zeros([BLOCK], tl.float32))
    strays = tl.zeros([RUN], tl.int32)
    for first in range(0, lists, LISTS):
        found = search_lists(positions, tensor, lists, first, lists - first, start, end, size)
        for index in range(tl.minimum(lists - first, LISTS)):
            own = tensor * lists + first + index
            low, high = bounds_of(found, index)
            tl.debug_barrier()
            for run in range(low, high, RUN):
                at = run + tl.arange(0, RUN)
                places = tl.load(ints(positions, own) + at, at < high, 0)
                among_values = tl.where(length(sources, own) == 1, 0, at)
                values = tl.load(floats(sources, own) + among_values, at < high, 0.0)
                valid = (at < high) & (places >= start) & (places < end)
                tl.store(out + places, saturate(tl.load(out + places, valid, 0.0) + weight * values), valid)
                strays |= ((at < high) ^ valid).to(tl.int32)
    tl.debug_barrier()
    tl.store(ints(outs, tensor) + start, NAN_BITS, (tl.max(strays) != 0) & (size > 0))


def scatter_rising(
    gpu: Launcher, values: Sequence[Arrays], positions: Sequence[Arrays], out: Arrays, weight: float
) -> None:
    """A position that is outside its tensor, or far out of order, gives a NaN."""
    entries = by_tensor(values), by_tensor(positions)
    _require_a_value_for_each(*entries)
    gpu.over(_scatter_rising, grid_over(out, STRETCH.value), *entries, len(values), out, weight)


@kernel
def _clear_at(grid: Table, positions: Table, outs: Table) -> None:
    _tensor, _at, _inside, entries, valid = _entries(grid, positions, outs)
    tl.store(entries, 0.0, valid)


def clear_at(gpu: Launcher, positions: Arrays, out: Arrays) -> None:
    gpu.over(_clear_at, grid_over(positions, RUN.value), positions, out)

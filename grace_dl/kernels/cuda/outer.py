"""The passes of an exchange of updates, with the bits of `kernels.cpu.outer`."""

from typing import Sequence

import triton
import triton.language as tl

from grace_dl.errors import TransportError
from grace_dl.kernels.arrays import split
from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    INFINITY_BITS,
    Ints,
    Table,
    aligned,
    bits_of,
    block_of,
    clamp,
    floats,
    ints,
    is_whole,
    kernel,
    load_block,
    magnitude_bits,
    saturate,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.reductions import store_peak
from grace_dl.kernels.cuda.select import select_largest
from grace_dl.kernels.cuda.sparse import LISTS, RUN, STRETCH, bounds_of, by_tensor, search_lists
from grace_dl.kernels.cuda.tables import grid_over
from grace_dl.kernels.damage import UNEQUAL_FIELDS
from grace_dl.kernels.dtypes import FLOAT32

#: A vector's load or store has one mask for its four values.
_QUADS = tl.constexpr(BLOCK.value // 4)


@triton.jit
def _is_finite(values: tl.tensor) -> tl.tensor:
    return magnitude_bits(values) < INFINITY_BITS


@kernel
def _subtract(grid: Table, weights: Table, shared: Table, outs: Table, peaks: Table, counters: Ints) -> None:
    tensor, start, size = block_of(grid)
    drift = load_block(floats(weights, tensor), start, size) - load_block(floats(shared, tensor), start, size)
    drift = tl.where(_is_finite(drift), drift, 0.0)
    store_peak(ints(peaks, tensor), drift, counters, tensor, size)
    store_block(floats(outs, tensor), start, size, drift)


def subtract(gpu: Launcher, weights: Arrays, shared: Arrays, out: Arrays, peak: Arrays) -> None:
    """It returns no count of what is not finite, which would have to wait for the device."""
    gpu.over(_subtract, out, weights, shared, out, list(peak), gpu.counters(len(out)))


def select_largest_drift(
    gpu: Launcher, weights: Arrays, shared: Arrays, chosen: Arrays, out: Arrays, peaks: Arrays
) -> None:
    """The selection takes six passes, so it reads one array of drifts rather than two of weights."""
    drifts = gpu.scratch("drift", [each.size for each in weights])
    subtract(gpu, weights, shared, drifts, peaks)
    select_largest(gpu, drifts, chosen, out)


@kernel
def _add_momentum(grid: Table, means: Table, momenta: Table, factor: tl.float32) -> None:
    tensor, start, size = block_of(grid)
    mean = load_block(floats(means, tensor), start, size)
    kept = factor * load_block(floats(momenta, tensor), start, size) + mean
    store_block(floats(momenta, tensor), start, size, tl.where(_is_finite(kept), kept, 0.0))
    store_block(floats(means, tensor), start, size, mean + factor * kept)


def add_momentum(gpu: Launcher, mean: Arrays, momenta: Arrays, momentum: float) -> None:
    gpu.over(_add_momentum, mean, mean, momenta, float(momentum))


@triton.jit
def _stepped(weight: tl.tensor, shared: tl.tensor, step: tl.tensor, sent: tl.tensor) -> tuple:
    """The new weight and shared weight, and where they replace the old ones."""
    new_shared = shared + step
    moves = ((step != 0) | (sent != 0)) & _is_finite(new_shared) & _is_finite(sent)
    return new_shared + ((weight - shared) - sent), new_shared, moves


@triton.jit
def _quad_lanes() -> tl.tensor:
    return 4 * tl.arange(0, _QUADS)[:, None] + tl.arange(0, 4)[None, :]


@triton.jit
def _quads_with(marks: tl.tensor) -> tl.tensor:
    return (tl.max(marks.to(tl.int32), 1) != 0)[:, None]


@triton.jit
def _load_quads(array: tl.tensor, start: tl.tensor, size: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    first, lanes = array + start, _quad_lanes()
    if is_whole(first, size - start, BLOCK):
        values = tl.load(aligned(first) + lanes, wanted, 0.0)
    else:
        values = tl.load(first + lanes, wanted & (lanes < size - start), 0.0)
    return values


@triton.jit
def _store_quads(array: tl.tensor, start: tl.tensor, size: tl.tensor, wanted: tl.tensor, values: tl.tensor) -> None:
    first, lanes = array + start, _quad_lanes()
    if is_whole(first, size - start, BLOCK):
        tl.store(aligned(first) + lanes, values, wanted)
    else:
        tl.store(first + lanes, values, wanted & (lanes < size - start))


@kernel
def _outer_step(
    grid: Table, means: Table, sents: Table, weights: Table, shareds: Table, lr: tl.float32, keeps_sign: tl.int32
) -> None:
    tensor, start, size = block_of(grid)
    step = lr * tl.reshape(load_block(floats(means, tensor), start, size), [_QUADS, 4])
    sent = tl.reshape(load_block(floats(sents, tensor), start, size), [_QUADS, 4])
    wanted = _quads_with((step != 0) | (sent != 0))
    weight = _load_quads(floats(weights, tensor), start, size, wanted)
    shared = _load_quads(floats(shareds, tensor), start, size, wanted)
    new_weight, new_shared, moves = _stepped(weight, shared, step, sent)
    new_weight = tl.where((new_weight < 0) & (weight >= 0) & (keeps_sign != 0), new_shared, new_weight)
    wanted = _quads_with(moves)
    _store_quads(floats(weights, tensor), start, size, wanted, tl.where(moves, new_weight, weight))
    _store_quads(floats(shareds, tensor), start, size, wanted, tl.where(moves, new_shared, shared))


def outer_step(
    gpu: Launcher, mean: Arrays, sent: Arrays, weights: Arrays, shared: Arrays, lr: float, keeps_sign: bool
) -> None:
    gpu.over(_outer_step, weights, mean, sent, weights, shared, float(lr), keeps_sign)


@kernel
def _outer_step_at(
    grid: Table,
    sources: Table,
    positions: Table,
    lists: tl.int32,
    rank: tl.int32,
    share: tl.float32,
    means: Table,
    largests: Table,
    weights: Table,
    shareds: Table,
    lr: tl.float32,
    own: tl.float32,
    limit: tl.float32,
) -> None:
    """Each program goes twice through the entries in its stretch: to add up their mean, then to step and clear it.

    The second time it starts with this rank's, since a position is stepped only once, with what this rank sent there.
    """
    tensor, start, size = block_of(grid)
    end = start + tl.minimum(size - start, STRETCH)
    for turn in range(2):
        for first in range(0, lists, LISTS):
            leader = first + turn * rank
            found = search_lists(positions, tensor, lists, leader, lists - first, start, end, size)
            for index in range(tl.minimum(lists - first, LISTS)):
                entries = tensor * lists + (leader + index) % lists
                low, high = bounds_of(found, index)
                tl.debug_barrier()
                for run in range(low, high, RUN):
                    at = run + tl.arange(0, RUN)
                    places = tl.load(ints(positions, entries) + at, at < high, 0)
                    values = tl.load(floats(sources, entries) + at, at < high, 0.0)
                    valid, sums = (at < high) & (places >= start) & (places < end), floats(means, tensor) + places
                    peaks = floats(largests, tensor) + places
                    mean, largest = tl.load(sums, valid, 0.0), tl.load(peaks, valid, 0.0)
                    if turn == 0:
                        tl.store(sums, saturate(mean + share * values), valid)
                        tl.store(peaks, tl.abs(values), valid & (tl.abs(values) > largest))
                    else:
                        weight, shared = floats(weights, tensor) + places, floats(shareds, tensor) + places
                        sent = tl.where(first + index == 0, saturate(own * values), 0.0)
                        step = lr * tl.where(tl.abs(mean) > limit * largest, clamp(mean, limit * largest), mean)
                        new_weight, new_shared, moves = _stepped(
                            tl.load(weight, valid, 0.0), tl.load(shared, valid, 0.0), step, sent
                        )
                        tl.store(weight, new_weight, valid & moves)
                        tl.store(shared, new_shared, valid & moves)
                        tl.store(sums, 0.0, valid & (bits_of(mean) != 0))
                        tl.store(peaks, 0.0, valid & (largest != 0))


def outer_step_at(
    gpu: Launcher,
    values: Sequence[Arrays],
    positions: Sequence[Arrays],
    rank: int,
    weights: Arrays,
    shared: Arrays,
    lr: float,
    own: float,
    limit: float = 2.0,
) -> None:
    """An entry that is outside its tensor, or far out of order, is left out: an error would wait for the device."""
    entries, ranks, sizes = (by_tensor(values), by_tensor(positions)), len(values), [each.size for each in weights]
    if any(some.size != places.size for some, places in zip(*entries)):
        raise TransportError(UNEQUAL_FIELDS)
    rooms = [split(gpu.zeroed(f"{each} of entries", sum(sizes), FLOAT32), sizes) for each in ("means", "peaks")]
    grid = grid_over(weights, STRETCH.value)
    gpu.over(
        _outer_step_at, grid, *entries, ranks, rank, 1 / ranks, *rooms, weights, shared, *map(float, (lr, own, limit))
    )

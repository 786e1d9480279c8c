"""Kernels that touch every value and keep it: compensation, clipping and casts."""

from typing import Any, List

import numpy as np
import triton
import triton.language as tl

from grace_dl.kernels import dtypes
from grace_dl.kernels.arrays import Array, DeviceArray, split
from grace_dl.kernels.cuda.elements import KINDS, read_block, write_block
from grace_dl.kernels.cuda.jit import (
    Doubles,
    Ints,
    Table,
    address,
    block_of,
    clamp,
    divide,
    floats,
    ints,
    kernel,
    load_block,
    saturate,
    so_far,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.reductions import arrives_last, own_slots, store_peak, total_of
from grace_dl.kernels.cuda.tables import grid_over

Arrays = List[Array]


@triton.jit
def _saturate_if_finite(values: tl.tensor, sources: tl.tensor) -> tl.tensor:
    # sources - sources is zero, or NaN where a source is not finite.
    return saturate(values) - (sources - sources)


@kernel
def _find_peak(grid: Table, values: Table, peaks: Table, counters: Ints) -> None:
    tensor, start, size = block_of(grid)
    store_peak(ints(peaks, tensor), load_block(floats(values, tensor), start, size), counters, tensor, size)


def find_peak(gpu: Launcher, values: Arrays, peak: Arrays) -> None:
    gpu.over(_find_peak, values, values, list(peak), gpu.counters(len(values)))


@kernel
def _compensate(
    grid: Table, gradients: Table, states: Table, beta: tl.float32, gamma: tl.float32, peaks: Table, counters: Ints
) -> None:
    tensor, start, size = block_of(grid)
    gradient, state = load_block(floats(gradients, tensor), start, size), floats(states, tensor)
    values = _saturate_if_finite(beta * load_block(state, start, size) + gamma * gradient, gradient)
    store_peak(ints(peaks, tensor), values, counters, tensor, size)
    store_block(state, start, size, values)


def compensate(gpu: Launcher, gradient: Arrays, state: Arrays, beta: float, gamma: float, peak: Arrays) -> None:
    gpu.over(_compensate, state, gradient, state, beta, gamma, peak, gpu.counters(len(state)))


@kernel
def _add_scaled(grid: Table, sources: Table, kind: tl.int32, outs: Table, weight: tl.float32, add: tl.int32) -> None:
    tensor, start, size = block_of(grid)
    values, out = read_block(address(sources, tensor), kind, start, size), floats(outs, tensor)
    store_block(out, start, size, _saturate_if_finite(so_far(out, start, size, add) + weight * values, values))


def add_scaled(gpu: Launcher, values: Arrays, out: Arrays, weight: float, add: bool) -> None:
    gpu.over(_add_scaled, out, values, KINDS[dtypes.FLOAT32], out, weight, add)


def _half(is_bfloat16: bool) -> int:
    return KINDS[dtypes.BFLOAT16 if is_bfloat16 else dtypes.FLOAT16]


def widen(gpu: Launcher, halves: Arrays, is_bfloat16: bool, out: Arrays, weight: float, add: bool) -> None:
    gpu.over(_add_scaled, out, halves, _half(is_bfloat16), out, weight, add)


@kernel
def _share(
    grid: Table, sources: Table, outs: Table, kind: tl.int32, ranks: tl.float32, fits: tl.float32, limit: tl.float32
) -> None:
    tensor, start, size = block_of(grid)
    values = load_block(floats(sources, tensor), start, size)
    shares = divide(values, ranks)
    shares = tl.where(tl.abs(values) <= fits, clamp(shares, limit), shares)
    write_block(address(outs, tensor), kind, start, size, shares)


def share(gpu: Launcher, values: Arrays, out: Arrays, ranks: int, fits: float, limit: float) -> None:
    gpu.over(_share, out, values, out, KINDS[dtypes.FLOAT32], float(ranks), fits, limit)


def narrow(
    gpu: Launcher, values: Arrays, out: Arrays, is_bfloat16: bool, ranks: int, fits: float, limit: float
) -> None:
    gpu.over(_share, out, values, out, _half(is_bfloat16), float(ranks), fits, limit)


@kernel
def _square_norm(grid: Table, sources: Table, partials: Doubles, counters: Ints, outs: Table) -> None:
    tensor, start, size = block_of(grid)
    values = load_block(floats(sources, tensor), start, size).to(tl.float64)
    tl.store(own_slots(partials), tl.sum(values * values))
    if arrives_last(counters, tensor, size):
        tl.store(address(outs, tensor).to(Doubles), total_of(partials, start, size))


def square_norm(gpu: Launcher, values: Arrays, out: Arrays) -> None:
    grid = grid_over(values)
    gpu.over(_square_norm, grid, values, *gpu.partial_sums(grid), out)


@kernel
def _clip(grid: Table, sources: Table, limits: Table, outs: Table) -> None:
    tensor, start, size = block_of(grid)
    values, limit = load_block(floats(sources, tensor), start, size), tl.load(floats(limits, tensor))
    # A limit that is NaN clips nothing.
    store_block(floats(outs, tensor), start, size, tl.where(tl.abs(values) > limit, clamp(values, limit), values))


def clip(gpu: Launcher, values: Arrays, limit: List[Any], out: Arrays) -> None:
    """The limits are numbers, or arrays of one float."""
    if type(limit[0]) is not DeviceArray:
        (room,) = gpu.scratch("limits", [len(limit)])
        gpu.write(np.array(limit, np.float32), room)
        limit = split(room, [1] * len(limit))
    gpu.over(_clip, out, values, limit, out)

"""Unbiased random rounding: to evenly spaced levels, and to powers of two."""

from typing import Any

import triton
import triton.language as tl

from grace_dl.kernels.cuda.counter_random import uniform
from grace_dl.kernels.cuda.dense import Arrays
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    Doubles,
    Floats,
    Ints,
    Table,
    address,
    bits_of,
    block_of,
    divide,
    float_of,
    floats,
    ints,
    kernel,
    length,
    load_block,
    magnitude_bits,
    saturate,
    so_far,
    store_block,
)
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.packing import load_codes, ranks_at, store_codes
from grace_dl.kernels.cuda.reductions import arrives_last, own_slots, total_of
from grace_dl.kernels.cuda.tables import Keys, grid_over

_MANTISSA = tl.constexpr((1 << 23) - 1)
_LARGEST_EXPONENT = tl.constexpr(254)
_NORMS_AT_ONCE = tl.constexpr(32)
_LONGEST_SPAN = 2**31 - 1


@kernel
def _block_norms(grid: Table, sources: Table, span: tl.int64, norms: Table) -> None:
    tensor, first, count = block_of(grid)
    source, size = floats(sources, tensor), length(sources, tensor)
    blocks = first + tl.arange(0, _NORMS_AT_ONCE)
    squares = tl.zeros([_NORMS_AT_ONCE, BLOCK // _NORMS_AT_ONCE], tl.float64)
    if span == BLOCK // _NORMS_AT_ONCE:
        whole = tl.reshape(load_block(source, first * span, size), squares.shape).to(tl.float64)
        sums = tl.sum(whole * whole, 1)
    else:
        for start in range(0, tl.minimum(span, size), BLOCK // _NORMS_AT_ONCE):
            within = (start + tl.arange(0, BLOCK // _NORMS_AT_ONCE))[None, :]
            at = blocks[:, None] * span + within
            values = tl.load(source + at, (within < span) & (at < size), 0.0).to(tl.float64)
            squares += values * values
        sums = tl.sum(squares, 1)
    tl.store(floats(norms, tensor) + blocks, saturate(tl.sqrt(sums)), blocks < count)


def block_norms(gpu: Launcher, values: Arrays, span: int, norms: Arrays) -> None:
    gpu.over(_block_norms, grid_over(norms, _NORMS_AT_ONCE.value), values, min(span, _LONGEST_SPAN), norms)


@kernel
def _clipped_peak(
    grid: Table, sources: Table, partials: Doubles, counters: Ints, peaks: Table, deviations: tl.float64, outs: Table
) -> None:
    tensor, start, size = block_of(grid)
    source, inside = floats(sources, tensor), tl.arange(0, BLOCK) < size - start
    # Measured from one of the values, a constant tensor's deviation is exactly zero.
    origin = tl.load(source, size > 0, 0.0).to(tl.float64)
    distances = tl.where(inside, load_block(source, start, size).to(tl.float64) - origin, 0.0)
    tl.store(own_slots(partials), tl.sum(distances))
    tl.store(own_slots(partials) + 1, tl.sum(distances * distances))
    if arrives_last(counters, tensor, size):
        count, peak = tl.maximum(size, 1).to(tl.float64), tl.load(floats(peaks, tensor))
        mean = total_of(partials, start, size) / count
        variance = tl.maximum(total_of(partials + 1, start, size) / count - mean * mean, 0.0)
        limit = (deviations * tl.sqrt(variance)).to(tl.float32)
        tl.store(floats(outs, tensor), tl.where((limit > 0) & (limit < peak), limit, peak))


def clipped_peak(gpu: Launcher, values: Arrays, peak: Arrays, deviations: float, out: Arrays) -> None:
    grid = grid_over(values)
    gpu.over(_clipped_peak, grid, values, *gpu.partial_sums(grid), peak, deviations, out)


@kernel
def _round_to_levels(
    grid: Table,
    sources: Table,
    norms: Table,
    span: tl.int32,
    levels: tl.int32,
    keys: Table,
    width: tl.int32,
    words: Table,
) -> None:
    tensor, start, size = block_of(grid)
    at = start + tl.arange(0, BLOCK)
    values = load_block(floats(sources, tensor), start, size)
    norm = tl.load(floats(norms, tensor) + at // span, at < size, 0.0)
    fraction = divide(tl.abs(values), tl.where(norm > 0, norm, 1.0))
    exact = tl.where(fraction < 1, fraction, 1.0) * levels.to(tl.float32)
    floor = exact.to(tl.int32)
    level = floor + (uniform(tl.load(keys + tensor), at) < exact - floor.to(tl.float32)).to(tl.int32)
    store_codes(words, tensor, width, start, size, levels + tl.where(values < 0, -level, level))


def round_to_levels(
    gpu: Launcher, values: Arrays, norms: Arrays, span: int, levels: int, key: Keys, width: int, words: Arrays
) -> None:
    gpu.over(_round_to_levels, values, values, norms, min(span, _LONGEST_SPAN), levels, key, width, words)


@kernel
def _decode_levels(
    grid: Table,
    words: Table,
    width: tl.int32,
    norms: Table,
    span: tl.int32,
    levels: tl.int32,
    outs: Table,
    per_level: tl.float64,
    add: tl.int32,
    offsets: Table,
    ranks: tl.int32,
) -> None:
    tensor, start, size = block_of(grid)
    at = start + tl.arange(0, BLOCK)
    out, groups = floats(outs, tensor), at // span
    total = so_far(out, start, size, add)
    for rank in range(ranks):
        offset = tl.load(offsets + rank)
        norm = tl.load((address(norms, tensor) + offset).to(Floats) + groups, at < size, 0.0)
        unit = saturate(norm.to(tl.float64) * per_level)
        codes = load_codes(words, tensor, offset, width, start, size)
        total = saturate(total + (codes - levels).to(tl.float32) * unit)
    store_block(out, start, size, total)


def decode_levels(
    gpu: Launcher,
    words: Arrays,
    width: int,
    norms: Arrays,
    span: int,
    levels: int,
    out: Arrays,
    weight: float,
    add: bool,
    offsets: Any = None,
) -> None:
    span = min(span, _LONGEST_SPAN)
    gpu.over(_decode_levels, out, words, width, norms, span, levels, out, weight / levels, add, *ranks_at(offsets))


@triton.jit
def _exponents(peaks: Table, tensor: tl.tensor) -> tuple:
    """The exponent fields of the largest code, and of the one that stands for zero."""
    peak = magnitude_bits(tl.load(floats(peaks, tensor))).to(tl.int64)
    top = tl.minimum((peak + _MANTISSA) >> 23, _LARGEST_EXPONENT).to(tl.int32)
    return top, tl.maximum(top - 127, 0)


@kernel
def _round_to_powers(grid: Table, sources: Table, peaks: Table, keys: Table, words: Table, bases: Table) -> None:
    tensor, start, size = block_of(grid)
    at = start + tl.arange(0, BLOCK)
    values = load_block(floats(sources, tensor), start, size)
    top, bottom = _exponents(peaks, tensor)
    tl.store(ints(bases, tensor), bottom, start == 0)
    smallest, bits, chance = float_of((bottom + 1) << 23), magnitude_bits(values), uniform(tl.load(keys + tensor), at)
    up = (chance < float_of((bits & _MANTISSA) | 0x3F800000) - 1.0).to(tl.int32)
    lifted = (chance < divide(tl.abs(values), smallest)).to(tl.int32)
    codes = tl.where(tl.abs(values) < smallest, lifted, tl.minimum((bits >> 23) + up, top) - bottom)
    store_codes(words, tensor, tl.full([], 8, tl.int32), start, size, codes | ((bits_of(values) >> 24) & 0x80))


def round_to_powers(gpu: Launcher, values: Arrays, peak: Arrays, key: Keys, words: Arrays, base: Arrays) -> None:
    gpu.over(_round_to_powers, values, values, peak, key, words, base)


@kernel
def _decode_powers(
    grid: Table,
    words: Table,
    bases: Table,
    outs: Table,
    weight: tl.float32,
    add: tl.int32,
    offsets: Table,
    ranks: tl.int32,
) -> None:
    tensor, start, size = block_of(grid)
    out = floats(outs, tensor)
    total = so_far(out, start, size, add)
    for rank in range(ranks):
        offset = tl.load(offsets + rank)
        codes = load_block((address(words, tensor) + offset).to(tl.pointer_type(tl.uint8)), start, size).to(tl.int32)
        above = codes & 0x7F
        exponents = tl.where(above != 0, above + tl.load((address(bases, tensor) + offset).to(Ints)), 0)
        total = saturate(total + weight * float_of((exponents << 23) | ((codes & 0x80) << 24)))
    store_block(out, start, size, total)


def decode_powers(
    gpu: Launcher, words: Arrays, base: Arrays, out: Arrays, weight: float, add: bool, offsets: Any = None
) -> None:
    gpu.over(_decode_powers, out, words, base, out, weight, add, *ranks_at(offsets))

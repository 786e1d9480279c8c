"""Sorting values into bins, whose codes decode through a table."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from grace_dl.kernels.cuda.counter_random import one_of_each_stretch
from grace_dl.kernels.cuda.dense import Arrays, find_peak
from grace_dl.kernels.cuda.jit import (
    BLOCK,
    Floats,
    Table,
    address,
    bits_of,
    block_of,
    divide,
    floats,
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
from grace_dl.kernels.cuda.tables import grid_over
from grace_dl.kernels.dtypes import WIDEST_PAIRED

_SMALLEST_SAMPLE = 8192
_SAMPLES_A_BIN = 128
#: Atomic sums onto one address queue up. So a tensor has about so many tallies: its bins, in several copies.
_TALLIES = 4096
_BINS_AT_ONCE, _COPIES_AT_ONCE, _WORDS_AT_ONCE = tl.constexpr(64), tl.constexpr(32), tl.constexpr(512)
_WIDEST_PAIRED = tl.constexpr(WIDEST_PAIRED)


@triton.jit
def _edges_below(values: tl.tensor, edges: Floats, count: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Bisects `count` rising edges, which are fewer than 2 ** width."""
    codes = tl.zeros(values.shape, tl.int32)
    for step in range(width):
        probes = codes + (1 << (width - 1 - step))
        edge = tl.load(edges + probes - 1, probes <= count, 0.0)
        codes = tl.where((probes <= count) & (edge < values), probes, codes)
    return codes


@kernel
def _bin_by_table(grid: Table, sources: Table, peaks: Table, edges: Floats, words: Table) -> None:
    tensor, start, size = block_of(grid)
    values, peak = load_block(floats(sources, tensor), start, size), tl.load(floats(peaks, tensor))
    codes = _edges_below(divide(tl.abs(values), tl.where(peak > 0, peak, 1.0)), edges, 127, 7)
    store_codes(words, tensor, tl.full([], 8, tl.int32), start, size, codes | ((bits_of(values) >> 24) & 0x80))


def bin_by_table(gpu: Launcher, values: Arrays, peak: Arrays, table: np.ndarray, words: Arrays) -> None:
    gpu.over(_bin_by_table, values, values, peak, gpu.constant((table[:127] + table[1:128]) / 2), words)


@triton.jit
def _sort(sample: Floats, count: tl.tensor) -> None:
    """A bitonic network whose comparisons all point one way, so that any length can pass for a power of two."""
    half = 1
    while half < count:
        gap = half
        while gap > 0:
            partner = tl.where(gap == half, 2 * half - 1, gap)
            for first in range(0, (count + 2 * gap - 1) // (2 * gap) * gap, BLOCK):
                pairs = first + tl.arange(0, BLOCK)
                low = pairs + (pairs & -gap)
                high = low ^ partner
                left, right = tl.load(sample + low, high < count, 0.0), tl.load(sample + high, high < count, 0.0)
                tl.store(sample + low, right, left > right)
                tl.store(sample + high, left, left > right)
            tl.debug_barrier()
            gap //= 2
        half *= 2


@kernel
def _find_edges(sources: Table, samples: Table, bins: tl.int32, edges: Floats, tallies: Table, words: tl.int32) -> None:
    """One program a tensor. It also clears the tensor's tallies, which take so many words."""
    tensor, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    for first in range(0, words, _WORDS_AT_ONCE):
        word = first + tl.arange(0, _WORDS_AT_ONCE)
        tl.store(tallies + tensor * words + word, 0, word < words)
    sample, count = floats(samples, tensor), length(samples, tensor)
    for start in range(0, count, BLOCK):
        at = start + lanes
        positions = one_of_each_stretch(tl.zeros([], tl.int64), at, length(sources, tensor), count)
        tl.store(sample + at, tl.load(floats(sources, tensor) + positions, at < count, 0.0), at < count)
    tl.debug_barrier()
    _sort(sample, count.to(tl.int32))
    for start in range(0, bins - 1, BLOCK):
        edge = start + lanes
        found = tl.load(sample + ((edge + 1) * count - 1) // bins, (edge < bins - 1) & (count > 0), 0.0)
        tl.store(edges + tensor * bins + edge, found, edge < bins - 1)


@triton.jit
def _steps_per_unit(codes: tl.tensor, edges: Floats, bins: tl.tensor, peak: tl.tensor, digits: tl.tensor) -> tl.tensor:
    """A power of two that brings the values of each bin to within 2 ** digits."""
    lower = tl.load(edges + codes - 1, (codes > 0) & (codes < bins), peak)
    upper = tl.load(edges + codes, codes < bins - 1, peak)
    exponents = (tl.maximum(magnitude_bits(lower), magnitude_bits(upper)) >> 23) - 126
    return ((1023 + digits - exponents) << 52).to(tl.float64, bitcast=True)


@kernel
def _bin_by_edges(
    grid: Table,
    sources: Table,
    edges: Floats,
    bins: tl.int32,
    peaks: Table,
    digits: Table,
    width: tl.int32,
    words: Table,
    tallies: Table,
    copies: tl.int32,
) -> None:
    tensor, start, size = block_of(grid)
    at, own = start + tl.arange(0, BLOCK), edges + tensor * bins
    values = load_block(floats(sources, tensor), start, size)
    codes = tl.where(at < size, _edges_below(values, own, bins - 1, width), 0)
    # In fixed point, so that the order of the atomic sums does not matter.
    scale = _steps_per_unit(codes, own, bins, tl.load(floats(peaks, tensor)), tl.load(digits + tensor))
    tally = tallies + 2 * ((tensor * copies + tl.program_id(0) % copies) * bins + codes)
    tl.atomic_add(tally, (values.to(tl.float64) * scale).to(tl.int64), at < size, sem="relaxed")
    tl.atomic_add(tally + 1, 1, at < size, sem="relaxed")
    if width > _WIDEST_PAIRED:
        store_codes(words, tensor, width, start, size, codes)
    else:
        first, second = tl.split(tl.reshape(codes, [BLOCK // 2, 2]))
        store_codes(words, tensor, 2 * width, start // 2, size - size // 2, first | (second << width))


@kernel
def _bin_means(
    grid: Table, tallies: Table, copies: tl.int32, edges: Floats, peaks: Table, digits: Table, means: Table
) -> None:
    tensor, start, bins = block_of(grid)
    codes, peak = start + tl.arange(0, _BINS_AT_ONCE), tl.load(floats(peaks, tensor))
    total, members = tl.zeros([_BINS_AT_ONCE], tl.int64), tl.zeros([_BINS_AT_ONCE], tl.int64)
    for first in range(0, copies, _COPIES_AT_ONCE):
        copy = (first + tl.arange(0, _COPIES_AT_ONCE))[:, None]
        tally = tallies + 2 * ((tensor * copies + copy) * bins + codes[None, :])
        inside = (copy < copies) & (codes < bins)[None, :]
        total += tl.sum(tl.load(tally, inside, 0), 0)
        members += tl.sum(tl.load(tally + 1, inside, 0), 0)
    scale = _steps_per_unit(codes, edges + tensor * bins, bins, peak, tl.load(digits + tensor))
    found = total.to(tl.float64) / scale / tl.maximum(members, 1).to(tl.float64)
    tl.store(floats(means, tensor) + codes, saturate(found), codes < bins)


def bin_by_quantiles(gpu: Launcher, values: Arrays, width: int, words: Arrays, means: Arrays) -> None:
    bins, count = len(means[0]), len(values)
    samples = gpu.scratch("sample", [min(each.size, max(_SMALLEST_SAMPLE, _SAMPLES_A_BIN * bins)) for each in values])
    (edges,), peaks = gpu.scratch("edges", [count * bins]), gpu.scratch("bounds", [1] * count)
    copies = max(_TALLIES // bins, 1)
    (tallies,) = gpu.scratch("tallies", [2 * count * copies * bins], np.int64)
    digits = tuple(62 - each.size.bit_length() for each in values)
    find_peak(gpu, values, peaks)
    gpu.run(_find_edges, count, values, samples, bins, edges, tallies, 2 * copies * bins)
    gpu.over(_bin_by_edges, values, values, edges, bins, peaks, digits, width, words, tallies, copies)
    gpu.over(_bin_means, grid_over(means, _BINS_AT_ONCE.value), tallies, copies, edges, peaks, digits, means)


@kernel
def _decode_bins(
    grid: Table,
    words: Table,
    width: tl.int32,
    tables: Table,
    table_is_sent: tl.int32,
    scales: Table,
    scale_is_sent: tl.int32,
    outs: Table,
    weight: tl.float64,
    add: tl.int32,
    offsets: Table,
    ranks: tl.int32,
) -> None:
    tensor, start, size = block_of(grid)
    out = floats(outs, tensor)
    total = so_far(out, start, size, add)
    for rank in range(ranks):
        offset = tl.load(offsets + rank)
        if width > _WIDEST_PAIRED:
            codes = load_codes(words, tensor, offset, width, start, size)
        else:
            pairs = load_codes(words, tensor, offset, 2 * width, start // 2, size - size // 2, BLOCK // 2)
            codes = tl.interleave(pairs & ((1 << width) - 1), pairs >> width)
        table = (address(tables, tensor) + offset * table_is_sent).to(Floats)
        scale = tl.load((address(scales, tensor) + offset * scale_is_sent).to(Floats)).to(tl.float64)
        entries = tl.load(table + codes, codes < length(tables, tensor), 0.0)
        total = saturate(total + saturate(entries * saturate(weight * scale)))
    store_block(out, start, size, total)


def decode_bins(
    gpu: Launcher,
    words: Arrays,
    width: int,
    table: Any,
    scale: Any,
    out: Arrays,
    weight: float,
    add: bool,
    offsets: Any = None,
) -> None:
    tables, scales = gpu.each(table, len(out)), gpu.each(scale, len(out))
    lookup = tables, tables is table, scales, scales is scale
    gpu.over(_decode_bins, out, words, width, *lookup, out, weight, add, *ranks_at(offsets))

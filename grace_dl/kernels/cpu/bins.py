"""Sorting values into bins, whose codes decode through a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from grace_dl.kernels.cpu.bits import lowest_bit
from grace_dl.kernels.cpu.counter_random import one_of_each_stretch
from grace_dl.kernels.cpu.decoding import adder
from grace_dl.kernels.cpu.floats import absolute
from grace_dl.kernels.cpu.jit import (
    ALONE,
    BLOCK,
    MAGNITUDE_BITS,
    ONE,
    SIGN_BIT,
    ZERO,
    Array,
    Arrays,
    helper,
    inline,
    int64,
    kernel,
    offsets_of,
    saturate,
)
from grace_dl.kernels.cpu.lanes import LANES, as_bits, cast, word_of
from grace_dl.kernels.cpu.memory import (
    fence,
    load,
    look_up,
    prefetch,
    shifted,
    stack_block,
    store,
    tally,
    viewed,
    whole,
    window,
)
from grace_dl.kernels.cpu.packing import load_codes, store_codes
from grace_dl.kernels.cpu.permutes import PICKED, can_pick, pick
from grace_dl.kernels.cpu.scratch import scratch
from grace_dl.kernels.dtypes import WIDEST_PAIRED

_SMALLEST_SAMPLE = 8192
_SAMPLES_A_BIN = 128
_CELLS_A_BIN = 32
_MOST_CELLS = 1 << 16
_LAST = MAGNITUDE_BITS
#: A block's floats, keys, cells and codes fit the first-level cache beside the table of cells.
_PART = BLOCK // 4


@inline
def _ordinals(values: Any) -> Any:
    """int32s that order like the floats, with both zeros as one."""
    bits = as_bits(values + ZERO, np.int32)
    return bits ^ (bits >> 31 & MAGNITUDE_BITS)


@inline
def _spots(keys: Any, grid: Any) -> Any:
    """Never falls as the key rises. The many floats between the edges nearest zero all share one."""
    low, high, gap, first, _ = grid
    keys = min(max(keys, low), high)
    return keys - min(max(keys, -gap), gap) - first


@helper
def _index_edges(edges: Array, ordinals: Array, cells: Array) -> Any:
    """Lays a grid of cells over the edges.

    A cell with one edge at most holds a number that carries into the right bin when a spot within it is added.
    Any other holds its first bin and the sign bit.
    """
    for start in range(0, len(edges), LANES):
        store(ordinals, start, _ordinals(load(edges, start)))
    gap, previous = int64(_LAST - 1), int64(-_LAST + 1)
    for index in range(len(edges)):
        # Whatever a NaN did to the order, the search must stay within the edges.
        previous = ordinals[index] = max(min(ordinals[index], _LAST - 1), previous)
        gap = min(gap, abs(previous) - 1) if previous else gap
    ordinals[len(edges)] = _LAST
    low, high = ordinals[0] - 1, ordinals[len(edges) - 1] + 1
    first, last = low - min(max(low, -gap), gap), high - min(max(high, -gap), gap)
    shift = 0
    while (last - first) >> shift >= len(cells):
        shift += 1
    grid, within = (low, high, gap, first, shift), (1 << shift) - 1
    fits, filled = (len(edges) + 1) << shift <= _LAST, 0
    for code in range(len(edges) + 1):
        spot = _spots(int64(ordinals[code]), grid)
        cell = spot >> shift if code < len(edges) else ((last - first) >> shift) + 1
        for empty in range(filled, cell):
            cells[np.uint64(empty)] = code << shift if fits else code | SIGN_BIT
        if code < len(edges) and cell >= filled:
            alone = code + 1 == len(edges) or _spots(int64(ordinals[code + 1]), grid) >> shift > cell
            # The spot at zero stands for values on both sides of an edge there.
            simple = fits and alone and ordinals[code] != 0
            cells[cell] = (code << shift) + within - (spot & within) if simple else code | SIGN_BIT
        filled = cell + 1
    return grid


@inline
def _find_bins(keys: Array, ordinals: Array, cells: Array, grid: Any, codes: Array) -> None:
    """A key's bin is the number of edges below it. `keys` are whole vectors."""
    places, found, shift = stack_block(np.uint16), stack_block(np.int32), grid[4] & 31
    for start in range(0, len(keys), LANES):
        spots = _spots(load(whole(keys, start), 0), grid)
        store(whole(places, start), 0, cast(as_bits(spots, np.uint32) >> shift, np.uint16))
        store(whole(codes, start), 0, spots & (1 << shift) - 1)
    for start in range(0, len(keys), LANES):
        look_up(cells, places, found, start)
    for start in range(0, len(keys), LANES):
        entries = load(whole(found, start), 0)
        store(whole(codes, start), 0, entries + load(whole(codes, start), 0) >> shift)
        crowded = int64(word_of(entries < 0))
        while crowded:
            index = start + lowest_bit(crowded)
            crowded &= crowded - 1
            code = np.uint64(cells[places[index]] & MAGNITUDE_BITS)
            while keys[index] > ordinals[code]:
                code += np.uint64(1)
            codes[index] = code


@inline
def _padded(count: int) -> int:
    """A part's length in whole vectors, where so many values are left."""
    return min(-(-count // LANES) * LANES, _PART)


@inline
def _read_a_part_ahead(values: Array, start: int) -> Any:
    prefetch(values, start + _PART)
    prefetch(values, start + _PART + LANES // 2)
    return load(values, start)


def _tables(bins: int) -> Arrays:
    return scratch("bins", [bins, min(max(bins, 64) * _CELLS_A_BIN, _MOST_CELLS)], np.int32)


@kernel
def _bin_by_table(values: Array, peak: Array, edges: Array, words: Array, ordinals: Array, cells: Array) -> None:
    room, codes = stack_block(np.int32), stack_block(np.int32)
    grid, scale = _index_edges(edges, ordinals, cells), peak[0] if peak[0] > ZERO else ONE
    for part in range(0, len(values), _PART):
        keys = window(room, 0, _padded(len(values) - part))
        for start in range(0, len(keys), LANES):
            store(keys, start, as_bits(absolute(_read_a_part_ahead(values, part + start)) / scale, np.int32))
        _find_bins(keys, ordinals, cells, grid, codes)
        for start in range(0, len(keys), LANES):
            signs = as_bits(load(values, part + start), np.int32) >> 24 & 0x80
            store_codes(load(codes, start) | signs, 8, words, part + start, len(values))


def bin_by_table(values: Arrays, peak: Arrays, table: np.ndarray, words: Arrays) -> None:
    """A sign bit, and which of the table's first 128 entries, which rise, is nearest the magnitude over the peak."""
    edges = (table[:127] + table[1:128]) / 2
    _bin_by_table(values, peak, edges, words, *_tables(128))


@kernel
def _sample(values: Array, out: Array) -> None:
    positions = viewed(out, np.int32)
    for start in range(0, len(out), LANES):
        store(positions, start, one_of_each_stretch(0, start, len(values), len(out)))
    for index in range(len(out)):
        out[index] = values[np.uint32(positions[index])]


@inline
def _store_bins(codes: Array, part: int, count: int, width: int, words: Array) -> None:
    used = min(_PART, count - part)
    if width > WIDEST_PAIRED:
        for start in range(0, used, LANES):
            store_codes(load(codes, start), width, words, part + start, count)
        return
    if used % 2:
        codes[used] = 0
    for start in range(0, (used + 1) // 2, LANES):
        both = load(viewed(codes, np.uint64), start)
        store_codes(cast(both | both >> 32 - width, np.int32), 2 * width, words, part // 2 + start, (count + 1) // 2)


@kernel
def _bin_by_quantiles(
    values: Array, sample: Array, width: int, words: Array, means: Array, ordinals: Array, cells: Array, totals: Array
) -> None:
    bins = len(means)
    # The means' room holds the edges first.
    for edge in range(bins - 1):
        means[edge] = sample[((edge + 1) * len(sample) - 1) // bins] if len(sample) else ZERO
    grid = _index_edges(window(means, 0, bins - 1), ordinals, cells)
    room, codes = stack_block(np.int32), stack_block(np.int32)
    for index in range(len(totals)):
        totals[index] = 0
    for part in range(0, len(values), _PART):
        keys, block = window(room, 0, _padded(len(values) - part)), window(values, part, _PART)
        for start in range(0, len(keys), LANES):
            store(keys, start, _ordinals(_read_a_part_ahead(values, part + start)))
        _find_bins(keys, ordinals, cells, grid, codes)
        for index in range(len(block)):
            tally(totals, np.uint32(codes[index]), block[index])
        _store_bins(codes, part, len(values), width, words)
    for code in range(bins):
        means[code] = saturate(totals[2 * code] / max(totals[2 * code + 1], 1.0))


def bin_by_quantiles(values: Arrays, width: int, words: Arrays, means: Arrays) -> None:
    """Bins of equal population, as many as `means` has room for. A large tensor's edges come from a sample."""
    bins = len(means[0])
    samples = scratch("sample", [min(len(each), max(_SMALLEST_SAMPLE, _SAMPLES_A_BIN * bins)) for each in values])
    _sample(values, samples)
    for sample in samples:
        sample.sort()
    totals = scratch("float64", [4 * bins])[0].view(np.float64)
    _bin_by_quantiles(values, samples, width, words, means, *_tables(bins), totals)


@inline
def _load_block(words: Array, width: int, first: int, count: int, codes: Array) -> None:
    for start in range(0, count, LANES):
        store(whole(codes, start), 0, cast(load_codes(words, width, first + start), np.uint16))


@inline
def _picks(width: int) -> bool:
    return can_pick() and width <= 8


@inline
def _pick_block(words: Array, width: int, first: int, count: int, planes: Array, room: Array, found: Array) -> None:
    codes = viewed(room, np.uint8)
    if width == 8 and count == BLOCK:
        codes = window(viewed(words, np.uint8), first, BLOCK)
    elif width > WIDEST_PAIRED:
        for start in range(0, count, LANES):
            store(whole(codes, start), 0, cast(load_codes(words, width, first + start), np.uint8))
    else:
        for start in range(0, (count + 1) // 2, LANES):
            both = cast(load_codes(words, 2 * width, first // 2 + start), np.uint16)
            store(whole(room, start), 0, both & (1 << width) - 1 | both >> width << 8)
    for start in range(0, count, PICKED):
        pick(planes, codes, found, start)


@helper
def _fill_table(table: Array, width: int, factor: Any, entries: Array) -> Any:
    """Each code's value, after the same for pairs of codes or as planes of bytes. Returns the largest value.

    A code without an entry stands for zero.
    """
    count, largest = 1 << width, ZERO
    singles = window(entries, len(entries) - count, count)
    for code in range(count):
        singles[code] = saturate(table[code] * factor) if code < len(table) else ZERO
        largest = max(largest, abs(singles[code]))
    bits, pairs, planes = viewed(singles, np.uint32), viewed(entries, np.uint64), viewed(entries, np.uint8)
    if _picks(width):
        for plane in range(4):
            for code in range(count):
                planes[256 * plane + code] = bits[code] >> 8 * plane
        return largest
    for second in range(count if width <= WIDEST_PAIRED else 0):
        row, upper = window(pairs, second * count, count), np.uint64(bits[second]) << np.uint64(32)
        for code in range(len(row)):
            row[code] = upper | np.uint64(bits[code])
    return largest


@adder
def _add_found(start: int, found: Array) -> Any:
    return load(whole(found, start), 0)


@kernel
def _decode_bins(
    words: Array,
    width: int,
    table: Array,
    scale: Array,
    out: Array,
    weight: float,
    add: bool,
    offsets: Array,
    table_offsets: Array,
    scale_offsets: Array,
    tables: Array,
    bounds: Array,
) -> None:
    codes, found, totals = stack_block(np.uint16), stack_block(np.float32), stack_block(np.float32)
    ranks, length = len(offsets), len(tables) // len(offsets)
    for rank in range(ranks):
        own, factor = shifted(table, table_offsets[rank]), saturate(weight * shifted(scale, scale_offsets[rank])[0])
        bounds[rank] = _fill_table(own, width, factor, window(tables, rank * length, length))
    for first in range(0, len(out), BLOCK):
        count = min(BLOCK, len(out) - first)
        for rank in range(ranks):
            payload, entries = shifted(words, offsets[rank]), window(tables, rank * length, length)
            singles = window(entries, length - (1 << width), length)
            if _picks(width):
                _pick_block(payload, width, first, count, viewed(entries, np.uint8), codes, found)
            elif width <= WIDEST_PAIRED:
                _load_block(payload, 2 * width, first // 2, (count + 1) // 2, codes)
                for start in range(0, (count + 1) // 2, LANES):
                    look_up(viewed(entries, np.uint64), codes, viewed(found, np.uint64), start)
            elif width == 8 and count == BLOCK:
                for start in range(0, BLOCK, LANES):
                    look_up(singles, window(viewed(payload, np.uint8), first, BLOCK), found, start)
            else:
                _load_block(payload, width, first, count, codes)
                for start in range(0, count, LANES):
                    look_up(singles, codes, found, start)
            _add_found(found, bounds[rank], out, first, totals, rank, ranks, add)
    fence()


def decode_bins(
    words: Arrays, width: int, table: Any, scale: Any, out: Arrays, weight: float, add: bool, offsets: Array = ALONE
) -> None:
    """Each code's entry of the table, times the scale."""
    length = (1 << width) + max(2 << 2 * width if width <= WIDEST_PAIRED else 0, 256)
    shifts = offsets, offsets_of(table, offsets), offsets_of(scale, offsets)
    room = scratch("tables", [length * len(offsets), len(offsets)])
    _decode_bins(words, width, table, scale, out, weight, add, *shifts, *room)

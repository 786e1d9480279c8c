"""A sparse payload's entries in few bits each: narrow values, and rising positions in the Elias-Fano code.

The words start with a bitmap, in which entry i sets bit `i + (position >> low_bits)`. The entries follow from the next
word on, with no gaps: each is its position's `low_bits`, then its value's level, then its sign.

The floats are the lowest and the highest level. Level j of 0 to m lies `(j / m) ** 2` of the way between them, since
most of the largest magnitudes are near the smallest of those. At 32 bits the floats are the values themselves.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from grace_dl.errors import TransportError
from grace_dl.kernels.cpu.bits import PAGE, count_bits, list_members
from grace_dl.kernels.cpu.floats import sizes_of
from grace_dl.kernels.cpu.jit import (
    BLOCK,
    SIGN_BIT,
    ZERO,
    Array,
    float_of,
    helper,
    inline,
    int64,
    kernel,
    magnitude_bits,
)
from grace_dl.kernels.cpu.lanes import LANES, as_bits, cast, lane_numbers, splat, sum_of, where, word_of
from grace_dl.kernels.cpu.memory import load, load_eight, stack_block, store, viewed, window

_DAMAGED = "A payload's entries do not add up: it was damaged on the way. Check the network, and restart the job."
_LARGEST_POSITION = 2**31 - 1


@helper
def _find_extremes(values: Array, ends: Array) -> None:
    least, most = magnitude_bits(values[0]), magnitude_bits(values[0])
    for index in range(len(values)):
        bits = magnitude_bits(values[index])
        least, most = min(least, bits), max(most, bits)
    ends[0], ends[1] = float_of(least), float_of(most)


@helper
def _find_two_means(values: Array, ends: Array) -> None:
    """Of the magnitudes up to their mean, and of those above it. If any is zero, the lower is zero too."""
    totals = lower = upper = splat(0.0)
    nonzero = above = int64(0)
    for start in range(0, len(values), LANES):
        keys = sizes_of(load(values, start))
        totals += cast(as_bits(keys, np.float32), np.float64)
        nonzero += count_bits(word_of(keys > 0))
    mean = np.float32(sum_of(totals) / len(values))
    for start in range(0, len(values), LANES):
        sizes = as_bits(sizes_of(load(values, start)), np.float32)
        is_above = sizes > mean
        lower += cast(where(is_above, ZERO, sizes), np.float64)
        upper += cast(where(is_above, sizes, ZERO), np.float64)
        above += count_bits(word_of(is_above))
    ends[0] = 0 * sum_of(lower) if nonzero < len(values) else sum_of(lower) / (len(values) - above)
    ends[1] = sum_of(upper) / above if above else ends[0]


@inline
def _sections(words: Array, count: int, low_bits: int, bits: int) -> Any:
    """The bitmap, the entries, and the width of one."""
    width = low_bits + bits % 32
    border = len(words) - (count * width + 31) // 32
    unsigned = viewed(words, np.uint32)
    return window(unsigned, 0, border), window(unsigned, border, len(words)), width


@inline
def _code_of(value: Any, lowest: float, per_unit: float, top: int) -> Any:
    """The nearest level. Halfway from j * j units to the next lies (j + 0.5) ** 2 + 0.25."""
    units: Any = (np.float64(abs(value)) - lowest) * per_unit - 0.25
    units = units if units > 0 else 0.0
    units = units if units < top * top else np.float64(top * top)
    return np.int32(math.sqrt(units) + 0.5) | np.int32(top + 1 if value < 0 else 0)


@kernel
def pack_entries(values: Array, positions: Array, low_bits: int, bits: int, floats: Array, words: Array) -> None:
    """At 32 bits the values must lie in `floats` already."""
    if len(values) == 0:
        return
    bitmap, entries, width = _sections(words, len(values), low_bits, bits)
    top, lowest, per_unit = (1 << bits - 1) - 1, np.float64(0), 0.0
    if bits < 32:
        if bits == 2:
            _find_two_means(values, floats)
        else:
            _find_extremes(values, floats)
        lowest = np.float64(floats[0])
        per_unit = top * top / (floats[1] - lowest) if floats[1] > lowest else 0.0
    for word in range(len(bitmap)):
        bitmap[word] = 0
    pending, filled, written, codes = int64(0), int64(0), np.uint64(0), stack_block(np.int32)
    for first in range(0, len(values), BLOCK):
        some, places = window(values, first, BLOCK), window(positions, first, BLOCK)
        # A loop of its own, which vectorises.
        for index in range(len(some)):
            codes[index] = _code_of(some[index], lowest, per_unit, top) if bits < 32 else 0
        for index in range(len(some)):
            bit = first + index + (places[index] >> low_bits)
            bitmap[np.uint64(bit >> 5)] |= 1 << (bit & 31)
            if width:
                pending |= (places[index] & (1 << low_bits) - 1 | codes[index] << low_bits) << filled
                entries[written] = pending
                full = filled + width & 32
                pending, filled, written = pending >> full, filled + width & 31, written + np.uint64(full >> 5)
    if filled:
        entries[written] = pending


@inline
def _read_high_bits(bitmap: Array, low_bits: int, positions: Array) -> int:
    """Writes the positions without their low bits, as far as there is room. Returns how many bits are set."""
    places, count = stack_block(np.uint8), int64(0)
    for page in range(0, len(bitmap), PAGE // 32):
        found = list_members(viewed(window(bitmap, page, PAGE // 32), np.uint8), places)
        for done in range(0, found, LANES):
            high = cast(load(places, done), np.int32) + (32 * page - count - done) - lane_numbers()
            store(positions, count + done, min(high, _LARGEST_POSITION >> low_bits) << low_bits)
        count += found
    return count


@inline
def _read_codes(octets: Array, bit: int, width: int, codes: Array) -> None:
    """Each has bits of the next entries above its own."""
    for index in range(len(codes)):
        start = min(bit >> 3, len(octets) - 8)
        codes[index] = load_eight(octets, start) >> np.uint64(bit - 8 * start)
        bit += width


@kernel
def unpack_entries(floats: Array, words: Array, low_bits: int, bits: int, values: Array, positions: Array) -> None:
    """Leaves the values alone at 32 bits. Whoever uses the positions must check that they lie inside the tensor."""
    count = len(positions)
    if count == 0:
        return
    bitmap, _, width = _sections(words, count, low_bits, bits)
    top, lowest, unit = (1 << bits - 1) - 1, np.float64(0), 0.0
    if bits < 32:
        if floats[0] < 0 or floats[0] > floats[1]:
            raise TransportError(_DAMAGED)
        lowest = np.float64(floats[0])
        unit = (floats[1] - lowest) / (top * top)
    if _read_high_bits(bitmap, low_bits, positions) != count:
        raise TransportError(_DAMAGED)
    room = stack_block(np.int32)
    for first in range(0, count if width else 0, BLOCK):
        codes = window(room, 0, min(BLOCK, count - first))
        _read_codes(viewed(words, np.uint8), 32 * len(bitmap) + first * width, width, codes)
        for start in range(0, len(codes), LANES):
            some, at = load(codes, start), first + start
            store(positions, at, load(positions, at) | some & (1 << low_bits) - 1)
            if bits < 32:
                level = some >> low_bits & top
                sizes = cast(cast(level * level, np.float64) * unit + lowest, np.float32)
                store(values, at, as_bits(as_bits(sizes, np.int32) ^ some << 32 - width & SIGN_BIT, np.float32))
    falls = np.int32(0)
    for index in range(count - 1):
        falls |= np.int32(positions[index + 1] <= positions[index])
    if falls:
        raise TransportError(_DAMAGED)

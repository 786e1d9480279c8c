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
from grace_dl.kernels.cpu.bits import lowest_bit
from grace_dl.kernels.cpu.jit import Array, float_of, helper, inline, int64, kernel, magnitude_bits
from grace_dl.kernels.cpu.memory import viewed, window

_DAMAGED = "A payload's packed entries do not add up: it was damaged on the way."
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
    total, lower, upper, above = 0.0, 0.0, 0.0, int64(0)
    has_zeros = False
    for index in range(len(values)):
        total += abs(values[index])
        has_zeros |= values[index] == 0
    mean = np.float32(total / len(values))
    for index in range(len(values)):
        size = abs(values[index])
        # Products, since a branch would be guessed wrong for every other value.
        is_above = np.float32(size > mean)
        lower += size * (np.float32(1) - is_above)
        upper += size * is_above
        above += int64(size > mean)
    ends[0] = 0 * lower if has_zeros else lower / (len(values) - above)
    ends[1] = upper / above if above else ends[0]


@inline
def _sections(words: Array, count: int, low_bits: int, bits: int) -> Any:
    """The bitmap, the entries, and the width of one."""
    width = low_bits + bits % 32
    border = len(words) - (count * width + 31) // 32
    unsigned = viewed(words, np.uint32)
    return window(unsigned, 0, border), window(unsigned, border, len(words)), width


@inline
def _code_of(value: Any, lowest: float, per_unit: float, top: int) -> int:
    """The nearest level. Halfway from j * j units to the next lies (j + 0.5) ** 2 + 0.25."""
    units: Any = (np.float64(abs(value)) - lowest) * per_unit - 0.25
    units = units if units > 0 else 0.0
    units = units if units < top * top else np.float64(top * top)
    return int64(math.sqrt(units) + 0.5) | int64(value < 0) * (top + 1)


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
    pending, filled, written = int64(0), int64(0), np.uint64(0)
    for index in range(len(values)):
        bit = index + (positions[index] >> low_bits)
        bitmap[np.uint64(bit >> 5)] |= 1 << (bit & 31)
        code = _code_of(values[index], lowest, per_unit, top) if bits < 32 else 0
        if width:
            pending |= (positions[index] & (1 << low_bits) - 1 | code << low_bits) << filled
            entries[written] = pending
            full = filled + width & 32
            pending, filled, written = pending >> full, filled + width & 31, written + np.uint64(full >> 5)
    if filled:
        entries[written] = pending


@kernel
def unpack_entries(floats: Array, words: Array, low_bits: int, bits: int, values: Array, positions: Array) -> None:
    """Leaves the values alone at 32 bits. Whoever uses the positions must check that they lie inside the tensor."""
    count = len(positions)
    if count == 0:
        return
    bitmap, entries, width = _sections(words, count, low_bits, bits)
    top, lowest, unit = (1 << bits - 1) - 1, np.float64(0), 0.0
    if bits < 32:
        if floats[0] < 0 or floats[0] > floats[1]:
            raise TransportError(_DAMAGED)
        lowest = np.float64(floats[0])
        unit = (floats[1] - lowest) / (top * top)
    found = int64(0)
    for word in range(len(bitmap)):
        marks = int64(bitmap[word])
        while marks:
            if found == count:
                raise TransportError(_DAMAGED)
            positions[np.uint64(found)] = min((32 * word + lowest_bit(marks) - found) << low_bits, _LARGEST_POSITION)
            marks &= marks - 1
            found += 1
    is_sound, previous, last = found == count, int64(-1), len(entries) - 1
    for index in range(found):
        entry = int64(0)
        if width:
            word, shift = index * width >> 5, index * width & 31
            entry = (int64(entries[np.uint64(word)]) | int64(entries[np.uint64(min(word + 1, last))]) << 32) >> shift
        position = positions[index] | entry & (1 << low_bits) - 1
        is_sound &= position > previous
        positions[index] = previous = position
        if bits < 32:
            level, sign = entry >> low_bits & top, entry >> width - 1 & 1
            values[index] = (lowest + unit * (level * level)) * (1 - 2 * sign)
    if not is_sound:
        raise TransportError(_DAMAGED)

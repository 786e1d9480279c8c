"""Four classes of value: dropped, one byte of fixed point, two bytes of it, or a whole float.

The classes are two-bit codes. Each of the other three has a stream of its own, in the order of the values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from grace_dl.errors import TransportError
from grace_dl.kernels.cpu.bits import MEMBER_LANES, MEMBER_PLACES, count_bits, lowest_bit, pick_bytes
from grace_dl.kernels.cpu.floats import fed, note_peak, saturated, sizes_of, so_far
from grace_dl.kernels.cpu.jit import BLOCK, NOTHING, Array, bits_of, helper, inline, kernel
from grace_dl.kernels.cpu.lanes import LANES, as_bits, cast, splat, word_of
from grace_dl.kernels.cpu.memory import (
    load,
    load_eight,
    prefetch,
    stack_block,
    store,
    store_eight,
    viewed,
    window,
)
from grace_dl.kernels.damage import MISSING_CLASSES

_BYTE, _SHORT, _FLOAT = 1, 2, 3
#: Adding this leaves a small value, rounded to the nearest whole number, in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**23)


@helper
def _members(planes: Array, group: int, kind: int) -> Any:
    """Which of 32 values are of a class."""
    low, high = planes[np.uint64(2 * group)], planes[np.uint64(2 * group + 1)]
    return np.int64((low if kind & 1 else ~low) & (high if kind & 2 else ~high) & 0xFFFFFFFF)


@helper
def _compact(source: Array, planes: Array, kind: int, stream: Array, count: int) -> int:
    for group in range(len(planes) // 2):
        mask, start = _members(planes, group, kind), group * LANES
        if mask and kind == _BYTE and count + LANES <= len(stream):
            for lane in range(0, LANES, 8):
                eight = np.uint8(mask >> lane)
                store_eight(stream, count, pick_bytes(load_eight(source, start + lane), MEMBER_LANES[eight]))
                count += count_bits(eight)
            continue
        while mask:
            stream[np.uint64(count)] = source[np.uint64(start + lowest_bit(mask))]
            mask &= mask - 1
            count += 1
    return count


@helper
def _clear(block: Array) -> None:
    for index in range(len(block)):
        block[index] = 0


@helper
def _spread(stream: Array, count: int, planes: Array, kind: int, target: Array) -> int:
    """Leaves the target alone, and so stale, if no value is of the class."""
    cleared = False
    for group in range(len(planes) // 2):
        mask, start = _members(planes, group, kind), group * LANES
        if mask and not cleared:
            _clear(target)
            cleared = True
        if mask and kind == _BYTE and count + LANES <= len(stream):
            for lane in range(0, LANES, 8):
                eight = np.uint8(mask >> lane)
                store_eight(target, start + lane, pick_bytes(load_eight(stream, count), MEMBER_PLACES[eight]))
                count += count_bits(eight)
            continue
        while mask:
            if count == len(stream):
                raise TransportError(
                    "A payload is shorter than its classes say: it was damaged on the way. "
                    "Check the network, and restart the job."
                )
            target[np.uint64(start + lowest_bit(mask))] = stream[np.uint64(count)]
            mask &= mask - 1
            count += 1
    return count


@inline
def _at_least(values: Any, size: float) -> Any:
    return word_of(sizes_of(values) > bits_of(size) - 1)


@inline
def _steps_of(values: Any, step: float, reach: float) -> Any:
    """In the lowest 16 bits."""
    return as_bits(max(min(values * (1 / step), reach), -reach) + _ROUNDER, np.int32)


@kernel
def encode_fixed_point(
    values: Array,
    bound: float,
    coarse: float,
    fine: float,
    classes: Array,
    ones: Array,
    twos: Array,
    floats: Array,
    peak: Array = NOTHING,
    gradient: Array = NOTHING,
    beta: float = 1.0,
    gamma: float = 1.0,
) -> tuple[Any, ...]:
    """Bytes count steps of `coarse` and shorts steps of `fine`, both powers of two. Returns the fields' lengths."""
    small, medium = stack_block(np.int8), stack_block(np.int16)
    byte_stream, short_stream = viewed(ones, np.int8), viewed(twos, np.int16)
    byte_reach = min(127.5 * coarse, 1.0)
    short_reach = max(32767.5 * fine, byte_reach)
    byte_count, short_count, float_count = np.int64(0), np.int64(0), np.int64(0)
    largest = splat(np.int32(0))
    for start in range(0, len(values), BLOCK):
        block = window(values, start, BLOCK)
        planes, wide = window(classes, start // LANES * 2, BLOCK // LANES * 2), np.int64(0)
        for group in range(len(planes) // 2):
            some = fed(values, start + group * LANES, (gradient, beta, gamma))
            beyond_byte, largest = _at_least(some, byte_reach), max(largest, sizes_of(some))
            planes[2 * group] = _at_least(some, bound) ^ beyond_byte ^ _at_least(some, short_reach)
            planes[2 * group + 1] = beyond_byte
            wide |= np.int64(beyond_byte)
            store(small, group * LANES, cast(_steps_of(some, coarse, 127.0), np.int8))
        byte_count = _compact(small, planes, _BYTE, byte_stream, byte_count)
        if wide:
            for index in range(0, len(block), LANES):
                store(medium, index, cast(_steps_of(load(block, index), fine, 32767.0), np.int16))
            short_count = _compact(medium, planes, _SHORT, short_stream, short_count)
            float_count = _compact(block, planes, _FLOAT, floats, float_count)
    note_peak(peak, largest)
    for index in range(byte_count, -(-byte_count // 4) * 4):
        byte_stream[index] = 0
    if short_count % 2:
        short_stream[short_count] = 0
    return len(classes), -(-byte_count // 4), -(-short_count // 2), float_count


@kernel
def decode_fixed_point(
    classes: Array,
    ones: Array,
    twos: Array,
    floats: Array,
    coarse: float,
    fine: float,
    out: Array,
    weight: float,
    add: bool,
) -> None:
    if len(classes) != -(-len(out) // LANES) * 2:
        raise TransportError(MISSING_CLASSES)
    small, medium = stack_block(np.int8), stack_block(np.int16)
    large = stack_block(np.float32)
    byte_stream, short_stream = viewed(ones, np.int8), viewed(twos, np.int16)
    bytes_read, shorts_read, floats_read = np.int64(0), np.int64(0), np.int64(0)
    for start in range(0, len(out), BLOCK):
        block = window(out, start, BLOCK)
        planes, before = window(classes, start // LANES * 2, BLOCK // LANES * 2), (bytes_read, shorts_read, floats_read)
        bytes_read = _spread(byte_stream, bytes_read, planes, _BYTE, small)
        shorts_read = _spread(short_stream, shorts_read, planes, _SHORT, medium)
        floats_read = _spread(floats, floats_read, planes, _FLOAT, large)
        if bytes_read == before[0]:
            _clear(small)
        for index in range(0, len(block), LANES):
            values = cast(load(small, index), np.float32) * (coarse * weight)
            if shorts_read > before[1]:
                values += cast(load(medium, index), np.float32) * (fine * weight)
            if floats_read > before[2]:
                values += load(large, index) * weight
            prefetch(out, start + BLOCK + index)
            prefetch(out, start + BLOCK + index + LANES // 2)
            store(block, index, saturated(so_far(block, index, add) + values))

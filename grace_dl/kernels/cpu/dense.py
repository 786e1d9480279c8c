"""Kernels that touch every value and keep it: compensation, clipping and casts."""

from __future__ import annotations

from typing import Any

import numpy as np

from grace_dl.kernels.cpu.floats import absolute, fed, note_peak, saturated_if_finite, sizes_of, so_far
from grace_dl.kernels.cpu.jit import NOTHING, Array, Arrays, clamp, inline, kernel
from grace_dl.kernels.cpu.lanes import LANES, as_bits, cast, multiply_add, splat, sum_of, where
from grace_dl.kernels.cpu.memory import can_stream, fence, load, read, stream

_INFINITY_BITS = 0x7F800000
_EXPONENT_GAP = (127 - 15) << 23
_SMALLEST_NORMAL_HALF = 113 << 23


@kernel
def _feed(values: Array, peak: Array, gradient: Array = NOTHING, beta: float = 1.0, gamma: float = 1.0) -> None:
    largest = splat(np.int32(0))
    for start in range(0, len(values), LANES):
        largest = max(largest, sizes_of(fed(values, start, (gradient, beta, gamma))))
    note_peak(peak, largest)


def find_peak(values: Arrays, peak: Arrays) -> None:
    _feed(values, peak)


def compensate(gradient: Arrays, state: Arrays, beta: float, gamma: float, peak: Arrays) -> None:
    """state = beta * state + gamma * gradient."""
    _feed(state, peak, gradient, beta, gamma)


@kernel
def add_scaled(values: Array, out: Array, weight: float, add: bool) -> None:
    streaming = can_stream(out) and not add
    for start in range(0, len(out), LANES):
        new = read(values, start)
        stream(out, start, saturated_if_finite(so_far(out, start, add) + new * weight, new), streaming)
    fence()


@kernel
def square_norm(values: Array, out: Array) -> None:
    """`out` is one float64."""
    totals = splat(0.0)
    for start in range(0, len(values), LANES):
        some = cast(read(values, start), np.float64)
        totals = multiply_add(some, some, totals)
    out[0] = sum_of(totals)


@kernel
def clip(values: Array, limit: float, out: Array) -> None:
    bound = np.float32(limit)
    for index in range(len(out)):
        out[index] = clamp(values[index], bound)


@inline
def _shares_of(values: Any, ranks: int, fits: float, limit: float) -> Any:
    shares = values / ranks
    return where(absolute(values) <= fits, max(min(shares, limit), -limit), shares)


@kernel
def share(values: Array, out: Array, ranks: int, fits: float, limit: float) -> None:
    """values / ranks, held within `limit` wherever the value itself is within `fits`."""
    streaming = can_stream(out) and out.ctypes.data != values.ctypes.data
    for start in range(0, len(out), LANES):
        stream(out, start, _shares_of(read(values, start), ranks, fits, limit), streaming)
    fence()


@inline
def _to_float16(values: Any) -> Any:
    sizes = sizes_of(values)
    normal = min(sizes - _EXPONENT_GAP + 0xFFF + (sizes >> 13 & 1) >> 13, 0x7C00)
    # Adding a half leaves the value, rounded to a multiple of 2^-24, in the lowest bits.
    subnormal = as_bits(absolute(values) + 0.5, np.int32) - 0x3F000000
    bits = where(sizes > _INFINITY_BITS, 0x7E00, where(sizes < _SMALLEST_NORMAL_HALF, subnormal, normal))
    return bits | as_bits(values, np.int32) >> 16 & 0x8000


@inline
def _from_float16(halves: Any) -> Any:
    sizes = halves & 0x7FFF
    bits = (sizes << 13) + _EXPONENT_GAP
    bits = where(sizes >= 0x7C00, bits | _INFINITY_BITS, bits)
    bits = where(sizes < 0x400, as_bits(cast(sizes, np.float32) * 2.0**-24, np.int32), bits)
    return bits | (halves & 0x8000) << 16


@inline
def _to_bfloat16(values: Any) -> Any:
    bits = as_bits(values, np.int32)
    return where(sizes_of(values) > _INFINITY_BITS, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


@kernel
def narrow(values: Array, out: Array, is_bfloat16: bool, ranks: int, fits: float, limit: float) -> None:
    """As `share`, into the uint16 bits of bfloat16 if `is_bfloat16`, else of float16."""
    streaming = can_stream(out)
    for start in range(0, len(out), LANES):
        shares = _shares_of(read(values, start), ranks, fits, limit)
        stream(out, start, cast(_to_bfloat16(shares) if is_bfloat16 else _to_float16(shares), np.uint16), streaming)
    fence()


@kernel
def widen(halves: Array, is_bfloat16: bool, out: Array, weight: float, add: bool) -> None:
    streaming = can_stream(out) and not add
    for start in range(0, len(out), LANES):
        bits = cast(load(halves, start), np.int32)
        new = as_bits(bits << 16 if is_bfloat16 else _from_float16(bits), np.float32)
        stream(out, start, saturated_if_finite(so_far(out, start, add) + new * weight, new), streaming)
    fence()

"""One bit a value: set where the value is below zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from grace_dl.kernels.cpu.bits import count_bits
from grace_dl.kernels.cpu.decoding import adder
from grace_dl.kernels.cpu.floats import absolute, compensated, fed, note_peak, sizes_of
from grace_dl.kernels.cpu.jit import (
    ALONE,
    BLOCK,
    NOTHING,
    ZERO,
    Array,
    Arrays,
    helper,
    inline,
    kernel,
    offsets_of,
    saturate,
)
from grace_dl.kernels.cpu.lanes import LANES, lane_numbers, splat, sum_of, where, word_of
from grace_dl.kernels.cpu.memory import fence, load, read, shifted, stack_block, store, window


@kernel
def pack_signs(
    values: Array, words: Array, peak: Array = NOTHING, gradient: Array = NOTHING, beta: float = 1.0, gamma: float = 1.0
) -> None:
    largest = splat(np.int32(0))
    for group in range(len(words)):
        some = fed(values, group * LANES, (gradient, beta, gamma))
        words[group], largest = word_of(some < ZERO), max(largest, sizes_of(some))
    note_peak(peak, largest)


@helper
def _exact_sums(block: Array, sides: int) -> tuple[float, float]:
    below, above = 0.0, 0.0
    for value in block:
        if value < ZERO and sides == 2:
            below += value
        else:
            above += abs(value)
    return below, above


@inline
def _sides(means: Array, weight: float) -> tuple[Any, Any]:
    """What a clear bit and a set bit stand for."""
    positive = saturate(means[0] * np.float32(weight))
    return positive, -positive if len(means) == 1 else saturate(means[1] * np.float32(weight))


@inline
def _less_sent(values: Any, sides: Any) -> Any:
    """It cannot overflow, since a mean has its values' sign."""
    return values - where(values < ZERO, sides[1], sides[0])


@kernel
def subtract_signs(values: Array, means: Array) -> None:
    """Leaves of the values what their signs and means do not tell."""
    sides = _sides(means, 1.0)
    for start in range(0, len(values), LANES):
        store(values, start, _less_sent(read(values, start), sides))


@kernel
def _side_means(
    values: Array,
    words: Array,
    means: Array,
    peak: Array = NOTHING,
    gradient: Array = NOTHING,
    beta: float = 1.0,
    gamma: float = 1.0,
    is_deferred: bool = False,
) -> None:
    below, above, negatives, largest = 0.0, 0.0, 0, splat(np.int32(0))
    sides = _sides(means, 1.0) if is_deferred else (ZERO, ZERO)
    for first in range(0, len(values), BLOCK):
        block, signs = window(values, first, BLOCK), window(words, first // LANES, BLOCK // LANES)
        lower, upper = splat(ZERO), splat(ZERO)
        for start in range(0, len(block), LANES):
            some = read(block, start)
            if len(gradient):
                some = compensated(_less_sent(some, sides), read(gradient, first + start), beta, gamma)
                if start + LANES > len(block):
                    some = where(lane_numbers() < len(block) - start, some, ZERO)
                store(block, start, some)
            signs[np.uint64(start) >> np.uint64(5)], largest = word_of(some < ZERO), max(largest, sizes_of(some))
            upper += absolute(some)
        if len(means) == 2:
            upper = splat(ZERO)
            for start in range(0, len(block), LANES):
                negatives += count_bits(np.uint32(signs[np.uint64(start) >> np.uint64(5)]))
                lower += min(load(block, start), ZERO)
                upper += max(load(block, start), ZERO)
        sums = np.float64(sum_of(lower)), np.float64(sum_of(upper))
        if not sums[1] - sums[0] < np.inf:
            sums = _exact_sums(block, len(means))
        below += sums[0]
        above += sums[1]
    note_peak(peak, largest)
    means[0] = saturate(above / max(len(values) - negatives, 1))
    if len(means) == 2:
        means[1] = saturate(below / max(negatives, 1))


def side_means(values: Arrays, peak: Arrays, words: Arrays, means: Arrays, *feed: Any) -> None:
    """Packs the signs. One mean is that of the magnitudes; two are those of the values from zero up, and below.

    A flag after the feed says that `subtract_signs` was put off for the means that are there, and to be done first.
    """
    _side_means(values, words, means, *feed)


@adder
def _add_signs(start: int, source: Any) -> Any:
    words, positive, negative = source
    word = words[np.uint64(start) >> np.uint64(5)]
    return where(splat(word) << LANES - 1 - lane_numbers() < 0, negative, positive)


@kernel
def _decode_signs(
    words: Array, means: Array, out: Array, weight: float, add: bool, offsets: Array, mean_offsets: Array
) -> None:
    totals = stack_block(np.float32)
    for first in range(0, len(out), BLOCK):
        for rank in range(len(offsets)):
            positive, negative = _sides(shifted(means, mean_offsets[rank]), weight)
            source = window(shifted(words, offsets[rank]), first // LANES, BLOCK), positive, negative
            _add_signs(source, max(abs(positive), abs(negative)), out, first, totals, rank, len(offsets), add)
    fence()


def decode_signs(words: Arrays, means: Any, out: Arrays, weight: float, add: bool, offsets: Array = ALONE) -> None:
    _decode_signs(words, means, out, weight, add, offsets, offsets_of(means, offsets))


@kernel
def majority(votes: Array, weight: float) -> None:
    """Turns sums of votes into their signs, +1 on a tie."""
    size = np.float32(weight)
    for start in range(0, len(votes), LANES):
        store(votes, start, where(read(votes, start) < ZERO, -size, size))

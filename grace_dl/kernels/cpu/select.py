"""Choosing the positions of the largest values. Positions are int32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from grace_dl.kernels.cpu.bits import count_bits, lowest_bit
from grace_dl.kernels.cpu.counter_random import below
from grace_dl.kernels.cpu.floats import fed, note_peak, sizes_of
from grace_dl.kernels.cpu.jit import (
    LARGEST,
    MAGNITUDE_BITS,
    NOTHING,
    SIGN_BIT,
    ZERO,
    Array,
    Arrays,
    bits_of,
    helper,
    inline,
    int64,
    kernel,
    saturate,
)
from grace_dl.kernels.cpu.lanes import LANES, as_bits, cast, lane_numbers, largest_of, splat, sum_of, where, word_of
from grace_dl.kernels.cpu.memory import (
    load,
    prefetch,
    read,
    store,
    viewed,
    window,
)
from grace_dl.kernels.cpu.outer import subtract
from grace_dl.kernels.cpu.permutes import append
from grace_dl.kernels.cpu.scratch import scratch
from grace_dl.kernels.cpu.sparse import AHEAD, gather, look_ahead

_LARGEST_SAMPLE = 8192
#: A sample is made of runs, which cost one cache line each.
_RUN = 4


@inline
def _keys_of(values: Any, side: int) -> Any:
    """Integers that order floats by magnitude if `side` is 0, and else by how far they lie to that side of zero."""
    return (as_bits(values, np.int32) ^ side & SIGN_BIT) & (-1 if side else MAGNITUDE_BITS)


@inline
def _above(keys: Any, cut: int, left: int) -> int:
    """Bit i says whether key i is above the cut, for the first `left` of them."""
    mask = int64(word_of(keys > cut))
    return mask if left >= LANES else mask & ((1 << left) - 1)


@inline
def _into_keys(values: Array, side: int, out: Array) -> int:
    """Writes the floats' keys, or 0 for those on the other side. Returns how many are above 0."""
    members = 0
    for start in range(0, len(values), LANES):
        keys = max(_keys_of(load(values, start), side), 0)
        store(out, start, keys)
        members += count_bits(word_of(keys > 0))
    return members


@helper
def _cut_for(keys: Array, low: int, fewest: int, most: int) -> tuple[int, int]:
    """A cut that from `fewest` to `most` keys exceed, or else the key whose equals are in the way; and how many do.

    No key is negative, and all are above `low`.
    """
    largest = splat(np.int32(0))
    for start in range(0, len(keys), LANES):
        largest = max(largest, load(keys, start))
    high, above_high = int64(largest_of(largest)), int64(0)
    while high - low > 1:
        middle, counts = (low + high) >> 1, splat(np.int32(0))
        for start in range(0, len(keys), LANES):
            counts += cast(load(keys, start) > middle, np.int32)
        count = int64(sum_of(counts))
        if count > most:
            low = middle
        else:
            high, above_high = middle, count
            if count >= fewest:
                break
    return high, above_high


@helper
def _estimate_cut(values: Array, feed: Any, side: int, ratio: float, starts: Array, keys: Array) -> int:
    """A key that a little more than `ratio` of the values on a side are very likely to exceed, once they are fed."""
    runs = min(len(values) // 64, _LARGEST_SAMPLE) // _RUN
    if runs < 2:
        return -1
    stride, sample = len(values) // runs, window(viewed(keys, np.float32), 0, runs * _RUN)
    gradient, beta, gamma = feed[0], np.float32(feed[1]), np.float32(feed[2])
    for run in range(0, runs, LANES):
        store(starts, run, (lane_numbers() + run) * stride + below(0, run, splat(np.int32(stride - _RUN))))
    for run in range(runs):
        ahead = starts[min(run + AHEAD, runs - 1)]
        prefetch(values, ahead)
        if len(gradient):
            prefetch(gradient, ahead)
        for lane in range(_RUN):
            index = np.uint64(starts[run] + lane)
            value = values[index] * beta + gradient[index] * gamma if len(gradient) else values[index]
            sample[np.uint64(run * _RUN + lane)] = value
    members = _into_keys(sample, side, viewed(sample, np.int32))
    expected = ratio * (members if side else len(sample))
    place = int(expected + 3 * math.sqrt(expected)) + 2
    if place >= len(sample):
        return -1
    return _cut_for(viewed(sample, np.int32), int64(-1), place, place + place // 16)[0]


@inline
def _append_entries(positions: Array, values: Array, count: int, start: int, some: Any, mask: int) -> int:
    append(positions, count, lane_numbers() + start, mask)
    append(values, count, some, mask)
    return count + count_bits(mask)


@helper
def _collect(
    values: Array, peak: Array, feed: Any, side: int, cut: int, positions: Array, found: Array, minus: Array
) -> tuple[int, int]:
    """The entries whose key is above the cut, in order. Returns how many, and how many values are on the side.

    Unless `minus` is empty, it looks at `values - minus`, and writes neither.
    """
    count, members, largest = int64(0), int64(0), splat(np.int32(0))
    for start in range(0, len(values), LANES):
        some = read(values, start) - read(minus, start) if len(minus) else fed(values, start, feed)
        keys = sizes_of(some)
        largest = max(largest, keys)
        if side:
            keys = _keys_of(some, side)
            members += count_bits(word_of(keys > 0))
        count = _append_entries(positions, found, count, start, some, _above(keys, cut, len(values) - start))
    note_peak(peak, largest)
    return count, members


@helper
def _find_ties(values: Array, side: int, cut: int, ties: Array) -> int:
    """The first positions whose key is the cut, as far as there is room. Returns how many."""
    count = int64(0)
    for start in range(0, len(values), LANES):
        keys, left = _keys_of(read(values, start), side), len(values) - start
        mask = _above(keys, cut - 1, left) ^ _above(keys, cut, left)
        while mask:
            ties[count] = start + lowest_bit(mask)
            mask &= mask - 1
            count += 1
            if count == len(ties):
                return count
    return count


@inline
def _merge(positions: Array, count: int, others: Array) -> None:
    """Both rise, and so does the result. `positions` has room for it."""
    for left in range(len(others), 0, -1):
        while count and positions[count - 1] > others[left - 1]:
            count -= 1
            positions[count + left] = positions[count]
        positions[count + left - 1] = others[left - 1]


@helper
def _keep_largest(
    positions: Array, found: Array, side: int, cut: int, k: int, chosen: Array, out: Array, room: Array
) -> None:
    """Of candidates whose keys reach the cut, the k largest; of equals, the first. With `out`, their values too."""
    keys = window(room, 0, len(found))
    _into_keys(found, side, keys)
    least, above = _cut_for(keys, max(cut - 1, -1), k, k)
    taken, ties = int64(0), k - above
    for start in range(0, len(keys), LANES):
        some, left = load(keys, start), len(keys) - start
        mask = _above(some, least, left)
        tied = _above(some, least - 1, left) ^ mask
        while tied and ties:
            mask |= tied & -tied
            tied &= tied - 1
            ties -= 1
        append(chosen, taken, load(positions, start), mask)
        if len(out):
            append(out, taken, load(found, start), mask)
        taken += count_bits(mask)


@kernel
def _select(
    values: Array,
    side: int,
    ratio: float,
    chosen: Array,
    out: Array,
    room: Array,
    peak: Array = NOTHING,
    gradient: Array = NOTHING,
    beta: float = 1.0,
    gamma: float = 1.0,
    clears: bool = False,
) -> int:
    """Chooses the largest keys; of equals, the lowest positions. Without a side, as many as `chosen` has room for."""
    feed, empty, (positions, found, keys) = (gradient, beta, gamma), window(peak, 0, 0), _thirds(room)
    cut = _estimate_cut(values, feed, side, ratio if side else len(chosen) / len(values), positions, keys)
    count, members = _collect(values, peak, feed, side, cut, positions, found, empty)
    k = max(min(members, 1), int(members * ratio)) if side else len(chosen)
    if count < k:
        tied = _find_ties(values, side, cut, window(keys, 0, k - count))
        _merge(positions, count, window(keys, 0, tied))
        count += tied
        gather(values, window(positions, 0, count), found)
    if count < k:
        cut = -1
        count = _collect(values, empty, (window(gradient, 0, 0), beta, gamma), side, cut, positions, found, empty)[0]
    _keep_largest(positions, window(found, 0, count), side, cut, k, chosen, out, keys)
    for index in range(k if clears else 0):
        look_ahead(values, window(chosen, 0, k), index)
        viewed(values, np.float32)[np.uint32(chosen[index])] = 0  # Read-only gradients take this kernel too.
    return k


@kernel
def _select_drift(weights: Array, shared: Array, chosen: Array, out: Array, peak: Array, room: Array) -> bool:
    """False if it found too few candidates, or a difference that is not finite."""
    k, feed, (positions, drifts, keys) = len(chosen), (shared, 1.0, -1.0), _thirds(room)
    cut = _estimate_cut(weights, feed, int64(0), k / len(weights), positions, keys)
    count = _collect(weights, peak, feed, int64(0), cut, positions, drifts, shared)[0]
    if count < k or not peak[0] <= LARGEST:
        return False
    _keep_largest(positions, window(drifts, 0, count), int64(0), cut, k, chosen, out, keys)
    return True


@inline
def _thirds(room: Array) -> tuple[Array, Array, Array]:
    """For the candidates' positions, values and keys."""
    third = len(room) // 3
    return window(room, 0, third), viewed(window(room, third, third), np.float32), window(room, 2 * third, third)


def _workspace(values: Arrays) -> Array:
    # Only as much of it is ever touched as there are candidates.
    return scratch("candidates", [3 * max(map(len, values))], np.int32)[0]


def select_largest(values: Arrays, chosen: Arrays, out: Arrays, *feed: Any) -> None:
    """The rising positions of the largest magnitudes, and their values; of equals, the lowest positions.

    A flag after the feed has it set those values to zero.
    """
    _select(values, 0, 0.0, chosen, out, _workspace(values), *feed)


def select_largest_drift(weights: Arrays, shared: Arrays, chosen: Arrays, out: Arrays, peaks: Arrays) -> None:
    """`subtract` and `select_largest` in one pass that only reads. A peak is NaN if `subtract` found faults."""
    for index, is_done in enumerate(_select_drift(weights, shared, chosen, out, peaks, _workspace(weights))):
        if not is_done:
            one, drift = slice(index, index + 1), scratch("drift", [len(weights[index])])
            if subtract(weights[one], shared[one], drift, peaks[one])[0]:
                peaks[index][0] = math.nan
            select_largest(drift, chosen[one], out[one])


@kernel
def _mean_at(values: Array, positions: Array, count: int, mean: Array) -> None:
    total = 0.0
    for index in range(count):
        total += values[np.uint32(positions[index])]
    mean[0] = saturate(total / max(count, 1))


def select_side(values: Arrays, negative: bool, ratio: float, chosen: Arrays, mean: Arrays, *feed: Any) -> list[int]:
    """Chooses the outermost `ratio` of the values on one side of zero, and finds their mean. Returns how many."""
    counts = _select(values, -1 if negative else 1, ratio, chosen, NOTHING, _workspace(values), *feed)
    _mean_at(values, chosen, counts, mean)
    return counts


@kernel
def select_at_least(
    values: Array,
    threshold: float,
    chosen: Array,
    out: Array,
    peak: Array = NOTHING,
    gradient: Array = NOTHING,
    beta: float = 1.0,
    gamma: float = 1.0,
    clears: bool = False,
) -> int:
    """As `select_largest`, for the magnitudes from the threshold up. Returns how many."""
    cut, count, largest = bits_of(threshold) - 1, int64(0), splat(np.int32(0))
    for start in range(0, len(values), LANES):
        some = fed(values, start, (gradient, beta, gamma))
        largest = max(largest, sizes_of(some))
        mask = _above(sizes_of(some), cut, len(values) - start)
        count = _append_entries(chosen, out, count, start, some, mask)
        if clears:
            store(values, start, where(sizes_of(some) > cut, ZERO, some))
    note_peak(peak, largest)
    return count

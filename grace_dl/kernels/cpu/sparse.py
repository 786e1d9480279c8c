"""Choosing positions, and moving values to and from them. Positions are int32."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from grace_dl.errors import TransportError
from grace_dl.kernels.cpu.bits import PAGE, count_bits, list_members, lowest_bit
from grace_dl.kernels.cpu.counter_random import below, one_of_each_stretch
from grace_dl.kernels.cpu.floats import fed, note_peak, sizes_of
from grace_dl.kernels.cpu.jit import (
    BLOCK,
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
    magnitude_bits,
    saturate,
)
from grace_dl.kernels.cpu.lanes import LANES, as_bits, cast, lane_numbers, largest_of, splat, sum_of, where, word_of
from grace_dl.kernels.cpu.memory import (
    can_stream,
    fence,
    load,
    prefetch,
    read,
    stack_block,
    store,
    stream,
    viewed,
    whole,
    window,
)
from grace_dl.kernels.cpu.outer import subtract
from grace_dl.kernels.cpu.scratch import scratch

_LARGEST_SAMPLE = 16384
#: A sample is made of runs, which cost one cache line each.
_RUN = 4
#: How many positions ahead their values are asked for.
_AHEAD = 24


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
def _into_keys(values: Array, side: int) -> int:
    """Replaces floats by their keys, or 0 for those on the other side. Returns how many are above 0."""
    members = 0
    for start in range(0, len(values), LANES):
        keys = max(_keys_of(load(values, start), side), 0)
        store(values, start, as_bits(keys, np.float32))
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
    runs = min(len(values) // 32, _LARGEST_SAMPLE) // _RUN
    if runs < 2:
        return -1
    stride, sample = len(values) // runs, window(viewed(keys, np.float32), 0, runs * _RUN)
    gradient, beta, gamma = feed[0], np.float32(feed[1]), np.float32(feed[2])
    for run in range(0, runs, LANES):
        store(starts, run, (lane_numbers() + run) * stride + below(0, run, splat(np.int32(stride - _RUN))))
    for run in range(runs):
        ahead = starts[min(run + _AHEAD, runs - 1)]
        prefetch(values, ahead)
        if len(gradient):
            prefetch(gradient, ahead)
        for lane in range(_RUN):
            index = np.uint64(starts[run] + lane)
            value = values[index] * beta + gradient[index] * gamma if len(gradient) else values[index]
            sample[np.uint64(run * _RUN + lane)] = value
    members = _into_keys(sample, side)
    expected = ratio * (members if side else len(sample))
    place = int(expected + 3 * math.sqrt(expected)) + 2
    if place >= len(sample):
        return -1
    return _cut_for(viewed(sample, np.int32), int64(-1), place, place + place // 16)[0]


@helper
def _collect(
    values: Array, peak: Array, feed: Any, side: int, cut: int, positions: Array, minus: Array
) -> tuple[int, int]:
    """The positions whose key is above the cut, in order. Returns how many, and how many values are on the side.

    Unless `minus` is empty, it looks at `values - minus`, and writes neither.
    """
    places, masks = stack_block(np.uint8), stack_block(np.uint32)
    count, members, largest = int64(0), int64(0), splat(np.int32(0))
    for page in range(0, len(values), PAGE):
        end = min(page + PAGE, len(values))
        for start in range(page, end, LANES):
            some = read(values, start) - read(minus, start) if len(minus) else fed(values, start, feed)
            keys = sizes_of(some)
            largest = max(largest, keys)
            if side:
                keys = _keys_of(some, side)
                members += count_bits(word_of(keys > 0))
            masks[np.uint64(start - page) >> np.uint64(5)] = _above(keys, cut, end - start)
        found = list_members(window(viewed(masks, np.uint8), 0, (end - page + 7) >> 3), places)
        for done in range(0, max(found, 1), LANES):
            store(positions, count + done, cast(load(places, done), np.int32) + page)
        count += found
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


@inline
def _look_ahead(values: Array, positions: Array, index: int) -> None:
    prefetch(values, positions[np.uint64(min(index + _AHEAD, len(positions) - 1))])


@helper
def _take(values: Array, positions: Array, out: Array) -> None:
    for index in range(len(positions)):
        _look_ahead(values, positions, index)
        out[index] = values[np.uint32(positions[index])]


@inline
def _keep_largest(keys: Array, cut: int, k: int, positions: Array, chosen: Array, values: Array, out: Array) -> None:
    """Of candidates whose keys reach the cut, the k largest; of equals, the first. With `out`, their values too."""
    least, above = _cut_for(keys, max(cut - 1, -1), k, k)
    taken, ties = np.uint64(0), k - above
    for index in range(len(keys)):
        if taken == k:
            break
        chosen[taken] = positions[index]
        if len(out):
            out[taken] = values[index]
        taken += np.uint64(keys[index] > least)
        if keys[index] == least and ties:
            ties -= 1
            taken += np.uint64(1)


@kernel
def _select(
    values: Array,
    side: int,
    ratio: float,
    chosen: Array,
    positions: Array,
    keys: Array,
    peak: Array = NOTHING,
    gradient: Array = NOTHING,
    beta: float = 1.0,
    gamma: float = 1.0,
) -> int:
    """Chooses the largest keys; of equals, the lowest positions. Without a side, as many as `chosen` has room for."""
    feed = gradient, beta, gamma
    cut = _estimate_cut(values, feed, side, ratio if side else len(chosen) / len(values), positions, keys)
    empty = window(peak, 0, 0)
    count, members = _collect(values, peak, feed, side, cut, positions, empty)
    k = max(min(members, 1), int(members * ratio)) if side else len(chosen)
    if count < k:
        tied = _find_ties(values, side, cut, window(keys, 0, k - count))
        _merge(positions, count, window(keys, 0, tied))
        count += tied
    if count < k:
        cut = -1
        count = _collect(values, empty, (window(gradient, 0, 0), beta, gamma), side, cut, positions, empty)[0]
    candidates = window(viewed(keys, np.float32), 0, count)
    _take(values, window(positions, 0, count), candidates)
    _into_keys(candidates, side)
    _keep_largest(window(keys, 0, count), cut, k, positions, chosen, empty, empty)
    return k


@kernel
def _select_drift(
    weights: Array, shared: Array, chosen: Array, out: Array, peak: Array, positions: Array, keys: Array, drifts: Array
) -> bool:
    """False if it found too few candidates, or a difference that is not finite."""
    k, feed = len(chosen), (shared, 1.0, -1.0)
    cut = _estimate_cut(weights, feed, int64(0), k / len(weights), positions, keys)
    count = _collect(weights, peak, feed, int64(0), cut, positions, shared)[0]
    if count < k or not peak[0] <= LARGEST:
        return False
    found = window(positions, 0, count)
    for index in range(count):
        _look_ahead(weights, found, index)
        _look_ahead(shared, found, index)
        drifts[index] = weights[np.uint32(found[index])] - shared[np.uint32(found[index])]
        keys[index] = magnitude_bits(drifts[index])
    _keep_largest(window(keys, 0, count), cut, k, found, chosen, drifts, out)
    return True


def _workspace(values: Arrays) -> Arrays:
    # Only as much of it is ever touched as there are candidates.
    longest = max(map(len, values))
    return scratch("candidates", [longest, longest], np.int32)


def select_largest(values: Arrays, chosen: Arrays, *feed: Any) -> None:
    """Fills `chosen` with the rising positions of the largest magnitudes; of equals, the lowest positions."""
    _select(values, 0, 0.0, chosen, *_workspace(values), *feed)


def select_largest_drift(weights: Arrays, shared: Arrays, chosen: Arrays, out: Arrays, peaks: Arrays) -> None:
    """`subtract`, `select_largest` and `take` in one pass that only reads. A peak is NaN if `subtract` found faults."""
    (drifts,) = scratch("drift", [max(map(len, weights))])
    for index, is_done in enumerate(_select_drift(weights, shared, chosen, out, peaks, *_workspace(weights), drifts)):
        if not is_done:
            one, drift = slice(index, index + 1), [drifts[: len(weights[index])]]
            if subtract(weights[one], shared[one], drift, peaks[one])[0]:
                peaks[index][0] = math.nan
            select_largest(drift, chosen[one])
            take(drift, chosen[one], out[one])


@kernel
def _mean_at(values: Array, positions: Array, count: int, mean: Array) -> None:
    total = 0.0
    for index in range(count):
        total += values[np.uint32(positions[index])]
    mean[0] = saturate(total / max(count, 1))


def select_side(values: Arrays, negative: bool, ratio: float, chosen: Arrays, mean: Arrays, *feed: Any) -> list[int]:
    """Chooses the outermost `ratio` of the values on one side of zero, and finds their mean. Returns how many."""
    counts = _select(values, -1 if negative else 1, ratio, chosen, *_workspace(values), *feed)
    _mean_at(values, chosen, counts, mean)
    return counts


@kernel
def select_at_least(
    values: Array,
    threshold: float,
    chosen: Array,
    peak: Array = NOTHING,
    gradient: Array = NOTHING,
    beta: float = 1.0,
    gamma: float = 1.0,
) -> int:
    """Chooses the magnitudes from the threshold up. Returns how many."""
    feed, cut = (gradient, beta, gamma), bits_of(threshold) - 1
    return _collect(values, peak, feed, int64(0), cut, chosen, window(peak, 0, 0))[0]


@kernel
def random_positions(length: int, key: int, chosen: Array) -> None:
    """One position from each of as many equal stretches, all turned by one offset: distinct, and equally likely."""
    if len(chosen) == 0:
        return
    turn = sum_of(where(lane_numbers() == 0, below(key, -1, splat(np.int32(length))), 0))
    for start in range(0, len(chosen), LANES):
        beyond = one_of_each_stretch(key, start, length, len(chosen)) + (turn - length)
        store(chosen, start, where(beyond < 0, beyond + length, beyond))


@kernel
def take(values: Array, positions: Array, out: Array) -> None:
    _take(values, positions, out)


@inline
def _checked(position: int, out: Array) -> Any:
    if np.uint32(position) >= len(out):
        raise TransportError("A payload names a position outside its tensor: it was damaged on the way.")
    return np.uint32(position)


@helper
def _write_rising(values: Array, stride: int, positions: Array, out: Array, factor: Any) -> int:
    """Writes all of `out`: zeros, and the first entries as far as their positions rise. Returns how many those are."""
    room, index, streaming = stack_block(np.float32), 0, can_stream(out)
    for start in range(0, BLOCK, LANES):
        store(room, start, splat(ZERO))
    for first in range(0, len(out), BLOCK):
        block, before = window(out, first, BLOCK), index
        while index < len(positions) and np.uint64(positions[np.uint64(index)] - first) < np.uint64(len(block)):
            place = np.uint64(positions[np.uint64(index)] - first)
            room[place] = saturate(room[place] + factor * values[np.uint64(index * stride)])
            index += 1
        for start in range(0, len(block), LANES):
            stream(block, start, load(whole(room, start), 0), streaming)
        for written in range(before, index):
            room[np.uint64(positions[np.uint64(written)] - first)] = ZERO
    fence()
    return index


@kernel
def scatter(values: Array, positions: Array, out: Array, weight: float, add: bool) -> None:
    """Decodes one value for each position, or one value for them all."""
    if len(values) != 1 and len(values) != len(positions):
        raise TransportError("A payload holds more or fewer values than positions: it was damaged on the way.")
    factor, stride = np.float32(weight), int64(len(values) != 1)
    for index in range(0 if add else _write_rising(values, stride, positions, out, factor), len(positions)):
        _look_ahead(out, positions, index)
        position = _checked(positions[np.uint64(index)], out)
        out[position] = saturate(out[position] + factor * values[np.uint64(index * stride)])


def scatter_rising(values: Sequence[Arrays], positions: Sequence[Arrays], out: Arrays, weight: float) -> None:
    """Writes the sum of several payloads, in each of which a tensor's positions rise."""
    for index, entries in enumerate(zip(values, positions)):
        scatter(*entries, out, weight, index > 0)


@kernel
def clear_at(positions: Array, out: Array) -> None:
    for index in range(len(positions)):
        _look_ahead(out, positions, index)
        out[_checked(positions[index], out)] = 0

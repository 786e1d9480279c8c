"""Moving values to and from positions. Positions are int32."""

from __future__ import annotations

from itertools import chain
from typing import Any, Sequence

import numpy as np

from grace_dl.errors import TransportError
from grace_dl.kernels.cpu.counter_random import below, one_of_each_stretch
from grace_dl.kernels.cpu.jit import BLOCK, ZERO, Array, Arrays, helper, inline, int64, kernel, saturate
from grace_dl.kernels.cpu.lanes import LANES, lane_numbers, splat, sum_of, where
from grace_dl.kernels.cpu.memory import (
    at_address,
    can_stream,
    fence,
    load,
    prefetch,
    stack_block,
    store,
    stream,
    whole,
    window,
)
from grace_dl.kernels.damage import UNEQUAL_FIELDS

#: How many positions ahead their values are asked for.
AHEAD = 24
#: A cursor holds the address and stride of a payload's values, the address and number of its positions, and how many
#: of them are done.
_VALUES, _STRIDE, _POSITIONS, _COUNT, _DONE = range(5)


@inline
def look_ahead(values: Array, positions: Array, index: int) -> None:
    prefetch(values, positions[np.uint64(min(index + AHEAD, len(positions) - 1))])


@helper
def gather(values: Array, positions: Array, out: Array) -> None:
    for index in range(len(positions)):
        look_ahead(values, positions, index)
        out[index] = values[np.uint32(positions[index])]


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
    gather(values, positions, out)


@inline
def _checked(position: int, out: Array) -> Any:
    if np.uint32(position) >= len(out):
        raise TransportError(
            "A payload names a position outside its tensor: it was damaged on the way. "
            "Check the network, and restart the job."
        )
    return np.uint32(position)


@inline
def _stride_of(values: Array, positions: Array) -> int:
    """A payload has one value for each position, or one value for them all."""
    if len(values) != 1 and len(values) != len(positions):
        raise TransportError(UNEQUAL_FIELDS)
    return int64(len(values) != 1)


@helper
def _add_at(values: Array, stride: int, positions: Array, out: Array, factor: Any) -> None:
    for index in range(len(positions)):
        look_ahead(out, positions, index)
        position = _checked(positions[np.uint64(index)], out)
        out[position] = saturate(out[position] + factor * values[np.uint64(index * stride)])


@kernel
def _add_entries(values: Array, positions: Array, out: Array, weight: float) -> None:
    _add_at(values, _stride_of(values, positions), positions, out, np.float32(weight))


@kernel
def _describe(values: Array, positions: Array, cursors: Array, index: int) -> None:
    """Lets one kernel call see any number of payloads."""
    cursor = cursors[index]
    cursor[_VALUES], cursor[_STRIDE] = values.ctypes.data, _stride_of(values, positions)
    cursor[_POSITIONS], cursor[_COUNT], cursor[_DONE] = positions.ctypes.data, len(positions), 0


@inline
def _left_at(cursor: Array) -> tuple[Array, int, Array]:
    """The values, their stride and the positions that are not done yet."""
    done, stride, left = cursor[_DONE], cursor[_STRIDE], cursor[_COUNT] - cursor[_DONE]
    values = at_address(cursor[_VALUES] + 4 * done * stride, left, np.float32)
    return values, stride, at_address(cursor[_POSITIONS] + 4 * done, left, np.int32)


@kernel
def _write_sum(cursors: Array, first_cursor: int, payloads: int, out: Array, weight: float) -> None:
    """Adds the payloads up a block at a time, as far as their positions rise, so that `out` is written once."""
    room, factor, streaming = stack_block(np.float32), np.float32(weight), can_stream(out)
    for start in range(0, min(BLOCK, len(out)), LANES):
        store(room, start, splat(ZERO))
    for first in range(0, len(out), BLOCK):
        block = window(out, first, BLOCK)
        for payload in range(first_cursor, first_cursor + payloads):
            (values, stride, positions), index = _left_at(cursors[payload]), 0
            while index < len(positions) and np.uint64(positions[np.uint64(index)] - first) < np.uint64(len(block)):
                place = np.uint64(positions[np.uint64(index)] - first)
                room[place] = saturate(room[place] + factor * values[np.uint64(index * stride)])
                index += 1
            cursors[payload, _DONE] += index
        for start in range(0, len(block), LANES):
            stream(block, start, load(whole(room, start), 0), streaming)
            store(whole(room, start), 0, splat(ZERO))
    fence()
    for payload in range(first_cursor, first_cursor + payloads):
        values, stride, positions = _left_at(cursors[payload])
        _add_at(values, stride, positions, out, factor)


def scatter_rising(values: Sequence[Arrays], positions: Sequence[Arrays], out: Arrays, weight: float) -> None:
    """Writes the sum of several payloads, in each of which a tensor's positions rise."""
    payloads, count = len(values), len(values) * len(out)
    cursors = np.empty((count, _DONE + 1), np.int64)
    _describe([*chain(*zip(*values))], [*chain(*zip(*positions))], cursors, [*range(count)])
    _write_sum(cursors, [*range(0, count, payloads)], payloads, out, weight)


def scatter(values: Arrays, positions: Arrays, out: Arrays, weight: float, add: bool) -> None:
    """Decodes one payload, whose positions may come in any order."""
    if add:
        _add_entries(values, positions, out, weight)
    else:
        scatter_rising([values], [positions], out, weight)


@kernel
def clear_at(positions: Array, out: Array) -> None:
    for index in range(len(positions)):
        look_ahead(out, positions, index)
        out[_checked(positions[index], out)] = 0

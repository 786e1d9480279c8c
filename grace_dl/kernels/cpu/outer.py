"""The passes of an exchange of updates: each rank's drift from the shared weights, and the outer step.

The dense loops also serve float64 weights. Both forms of the outer step give the same bits.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, Sequence

import numpy as np

from grace_dl.errors import TransportError
from grace_dl.kernels.cpu.jit import (
    BLOCK,
    LARGEST,
    ZERO,
    Array,
    Arrays,
    clamp,
    float_of,
    inline,
    kernel,
    magnitude_bits,
    saturate,
)
from grace_dl.kernels.cpu.lanes import LANES, splat
from grace_dl.kernels.cpu.memory import prefetch, stack_block, store
from grace_dl.kernels.cpu.scratch import scratch
from grace_dl.kernels.damage import UNEQUAL_FIELDS

#: How many entries ahead their weights are asked for.
_AHEAD = 32


@kernel
def subtract(weights: Array, shared: Array, out: Array, peak: Array) -> int:
    """out = weights - shared, or zero where that is not finite. Returns how often it is not."""
    largest, faults = np.int32(0), np.int32(0)
    for index in range(len(out)):
        drift = np.float32(weights[index] - shared[index])
        is_finite = abs(drift) <= LARGEST
        drift = drift if is_finite else ZERO
        out[index] = drift
        largest, faults = max(largest, magnitude_bits(drift)), np.int32(faults + np.int32(not is_finite))
    peak[0] = float_of(largest)
    return int(faults)


@inline
def _stepped(weight: Any, shared: Any, step: Any, sent: Any, keeps_sign: bool) -> tuple[Any, Any]:
    """What was not sent is added last, so ranks that have sent everything end with the same bits."""
    new_shared = shared + step
    new_weight = new_shared + ((weight - shared) - sent)
    new_weight = new_shared if keeps_sign & (new_weight < 0) & (weight >= 0) else new_weight
    moves = ((step != 0) | (sent != 0)) & (abs(new_shared) < math.inf) & (abs(sent) <= LARGEST)
    return (new_weight if moves else weight), (new_shared if moves else shared)


@kernel
def add_momentum(mean: Array, momenta: Array, momentum: float) -> None:
    """Turns the mean into Nesterov's direction."""
    factor = np.float32(momentum)
    for index in range(len(mean)):
        kept = factor * momenta[index] + mean[index]
        momenta[index] = kept if abs(kept) <= LARGEST else ZERO
        mean[index] += factor * kept


@kernel
def outer_step(mean: Array, sent: Array, weights: Array, shared: Array, lr: float, keeps_sign: bool) -> None:
    """With `keeps_sign`, a weight that would turn negative, as a variance must not, takes the shared value."""
    rate = np.float32(lr)
    for index in range(len(weights)):
        stepped = _stepped(weights[index], shared[index], rate * mean[index], sent[index], keeps_sign)
        weights[index], shared[index] = stepped


@kernel
def _outer_step_at(
    values: Array,
    positions: Array,
    ends: Array,
    rank: int,
    weights: Array,
    shared: Array,
    lr: float,
    own: float,
    limit: float,
) -> None:
    """Takes all ranks' entries as one list. `ends` says where each rank's end, and has room for two more such rows."""
    ranks, mean, largest = len(ends) // 3, stack_block(np.float32), stack_block(np.float32)
    # Those rows hold where each rank's entries in the current block start and stop.
    share, rate, last = np.float32(1 / ranks), np.float32(lr), len(positions) - 1
    for start in range(0, BLOCK, LANES):
        store(mean, start, splat(ZERO))
        store(largest, start, splat(ZERO))
    for each in range(ranks):
        ends[2 * ranks + each] = ends[each - 1] if each else 0
    for first in range(0, len(weights), BLOCK):
        size = np.uint64(min(BLOCK, len(weights) - first))
        for each in range(ranks):
            index = ends[ranks + each] = ends[2 * ranks + each]
            while index < ends[each] and np.uint64(positions[np.uint64(index)] - first) < size:
                ahead = positions[np.uint64(min(index + _AHEAD, last))]
                prefetch(weights, ahead)
                prefetch(shared, ahead)
                place = np.uint64(positions[np.uint64(index)] - first)
                mean[place] = saturate(mean[place] + share * values[np.uint64(index)])
                largest[place] = max(largest[place], abs(values[np.uint64(index)]))
                index += 1
            ends[2 * ranks + each] = index
        # This rank's go first, since a position is stepped only once, with what this rank sent there.
        for turn in range(ranks):
            each = (rank + turn) % ranks
            for index in range(ends[ranks + each], ends[2 * ranks + each]):
                at = np.uint64(positions[np.uint64(index)])
                place, sent = (
                    at - np.uint64(first),
                    ZERO if turn else saturate(np.float32(own) * values[np.uint64(index)]),
                )
                step = rate * clamp(mean[place], np.float32(limit) * largest[place])
                weights[at], shared[at] = _stepped(weights[at], shared[at], step, sent, False)
                mean[place] = largest[place] = ZERO
    for each in range(ranks):
        if ends[2 * ranks + each] != ends[each]:
            raise TransportError(
                "A payload's positions do not rise within their tensor: it was damaged on the way. "
                "Check the network, and restart the job."
            )


def outer_step_at(
    values: Sequence[Arrays],
    positions: Sequence[Arrays],
    rank: int,
    weights: Arrays,
    shared: Arrays,
    lr: float,
    own: float,
    limit: float = 2.0,
) -> None:
    """`outer_step` at the sent positions alone. Takes each rank's rising entries, and sent `own` times its own.

    A position's mean is held within `limit` times the largest magnitude that a rank sent there.
    """
    for index, (own_values, own_positions) in enumerate(zip(zip(*values), zip(*positions))):
        lengths = list(map(len, own_positions))
        if list(map(len, own_values)) != lengths:
            raise TransportError(UNEQUAL_FIELDS)
        ends = np.array(list(accumulate(lengths)) * 3, np.int64)
        joined = scratch("joined entries", [sum(lengths)] * 2)
        entries = np.concatenate(own_values, out=joined[0]), np.concatenate(own_positions, out=joined[1].view(np.int32))
        _outer_step_at(*entries, ends, rank, [weights[index]], shared[index], lr, own, limit)

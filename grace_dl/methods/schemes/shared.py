"""Lets the schemes of several methods share their collectives."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any, Generator, Sequence

import numpy as np

from grace_dl.errors import TransportError
from grace_dl.kernels.arrays import Array, place_of, split
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import INT32, name_of
from grace_dl.kernels.host import HOST
from grace_dl.methods.rounds import Gather, GatherVarying, Round, Rounds, Sum, Trade

#: Sums go first, since a method that needs one before it encodes would otherwise miss the others' gather.
_ORDER = (Sum, Trade, Gather, GatherVarying)


def _kind_of(request: Round) -> tuple[int, str]:
    return _ORDER.index(type(request)), name_of(request.buffer.dtype) if isinstance(request, Sum) else ""


class SharedRounds:
    """Runs schemes side by side, and joins the rounds of one kind that they are waiting for into one."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._joiners: dict[int, Any] = defaultdict(device.joiner)

    def run(self, schemes: Sequence[Rounds]) -> Rounds:
        waiting: dict[Rounds, Any] = dict.fromkeys(schemes)
        turn, outcomes = list(schemes), [None] * len(schemes)
        for number in itertools.count():
            for scheme, outcome in zip(turn, outcomes):
                try:
                    waiting[scheme] = scheme.send(outcome)
                except StopIteration:
                    del waiting[scheme]
            if not waiting:
                return
            kind = min(map(_kind_of, waiting.values()))
            turn = [scheme for scheme, request in waiting.items() if _kind_of(request) == kind]
            requests = [waiting[scheme] for scheme in turn]
            outcomes = [(yield requests[0])] if len(turn) == 1 else (yield from self._as_one(number, requests))

    def _join(self, number: int, pieces: Sequence[Array]) -> Array:
        if place_of(pieces[0]) != self._device.place or any(piece.nbytes % 4 for piece in pieces):
            return np.concatenate(pieces)  # The payloads of users' compressors, which lie on the host.
        return self._joiners[number].join([piece.view(INT32) for piece in pieces]).view(pieces[0].dtype)

    def _as_one(self, number: int, requests: list[Any]) -> Generator[Round, Any, list[Any]]:
        """Each request's outcome."""
        kind, parts = type(requests[0]), [request[0] for request in requests]
        if kind is Sum:
            return split((yield Sum(self._join(number, parts))), map(len, parts))
        if kind is Gather:
            by_rank = [split(words, map(len, parts)) for words in (yield Gather(self._join(number, parts)))]
        elif kind is Trade:
            widths = [rows.shape[1] for rows in parts]
            joined = self._join(number, [row for rows in zip(*parts) for row in rows])
            by_rank = [split(row, widths) for row in (yield Trade(joined.reshape((len(parts[0]), sum(widths)))))]
        else:
            lengths = np.array([sum(map(len, pieces)) for pieces in parts], np.int32)
            by_rank = self._cut((yield GatherVarying([*itertools.chain(*parts), lengths])), len(parts))
        return list(map(list, zip(*by_rank)))

    def _cut(self, messages: Sequence[Array], count: int) -> list[list[Array]]:
        """Each message ends with the lengths of its parts."""
        if all(len(words) >= count for words in messages):
            device = HOST if place_of(messages[0]) is None else self._device
            lengths = device.download_joined([words[-count:] for words in messages]).reshape(-1, count).tolist()
            if all(min(own) >= 0 and sum(own) + count == len(words) for words, own in zip(messages, lengths)):
                return list(map(split, messages, lengths))
        raise TransportError(
            "The lengths of a message's parts do not add up: it was damaged on the way. Check the network, and "
            "restart the job."
        )

"""Measures the link with a few sums, which grow only until one takes a noticeable time."""

from __future__ import annotations

from time import perf_counter
from typing import Any, NamedTuple, Sequence

import numpy as np

from grace_dl.engine.cost import Cost, Fabric, summing
from grace_dl.engine.session import Session
from grace_dl.framework import Tensor
from grace_dl.kernels.arrays import place_of
from grace_dl.methods.rounds import Gather, Round, Sum

_FEWEST_VALUES, _MOST_VALUES = 1 << 14, 1 << 22
_LONG_ENOUGH_SECONDS = 0.01
_REPEATS = 3


class Link(NamedTuple):
    #: The seconds that a collective of next to no bytes takes.
    latency: float
    #: Bytes a second, in each direction.
    rate: float

    def seconds(self, cost: Cost) -> float:
        return cost.rounds * self.latency + cost.bytes / self.rate


class Meter:
    """Collectives for measuring. All ranks get the same answers, and so reach the same decisions."""

    def __init__(self, session: Session, gradient: Tensor) -> None:
        self._session, self._framework, self._gradient = session, session.framework, gradient

    def _carry(self, request: Round) -> Any:
        session, channel = self._session, self._session.channel
        steps = channel.carry(f"{session.prefix()}.auto", request, "allreduce")
        return channel.start("auto's measurements", steps).complete(session.timeout)

    def share(self, numbers: Sequence[float]) -> list[list[float]]:
        """Each rank's numbers."""
        gathered = self._carry(Gather(np.array(numbers, np.float32).view(np.int32)))
        return [words.view(np.float32).tolist() for words in gathered]

    def _time_sum(self, values: int) -> float:
        # The least time is that without page faults and late ranks. It errs towards a fast link, and so rules out less.
        place = place_of(self._framework.locate(self._gradient))
        buffer, times = self._session.devices[place].zeros((values,), np.float32), []
        for _ in range(_REPEATS):
            start = perf_counter()
            self._carry(Sum(buffer))
            self._framework.wait(self._gradient)
            times.append(perf_counter() - start)
        return min(self.share([min(times)]))[0]

    def measure_link(self, gradient_values: int, long_enough: float = _LONG_ENOUGH_SECONDS) -> Link:
        latency, values = self._time_sum(2), _FEWEST_VALUES
        seconds = self._time_sum(values)
        while values < min(gradient_values, _MOST_VALUES) and seconds < long_enough + 2 * latency:
            values *= 4
            seconds = self._time_sum(values)
        moved = summing(Fabric.of(self._session.channel.transport), values).sent
        return Link(latency, moved / max(seconds - latency, seconds / 4))

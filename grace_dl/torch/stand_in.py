"""A transport that answers at once as if every rank had sent the same, and counts what a real one would have moved."""

from __future__ import annotations

from typing import Any

import numpy as np

from grace_dl.engine.cost import Fabric, gathering, summing
from grace_dl.kernels.arrays import Array, place_of
from grace_dl.kernels.torch_arrays import device_array, tensor_of
from grace_dl.transports.base import Done, Pending, Transport


class StandIn(Transport):
    name = "a stand-in"

    def __init__(self, real: Transport) -> None:
        self._real, self._fabric, self.scope = real, Fabric.of(real), object()
        self.ragged, self.summable, self.has_alltoall = real.ragged, real.summable, real.has_alltoall
        #: For each collective, the bytes in the busier direction of a rank's link.
        self.moved: list[float] = []

    @property
    def rank(self) -> int:
        return self._real.rank

    @property
    def size(self) -> int:
        return self._real.size

    def reaches(self, place: Any) -> bool:
        return self._real.reaches(place)

    def sum(self, name: str, buffer: Array) -> Pending:
        self.moved.append(max(summing(self._fabric, len(buffer), buffer.dtype)))
        return Done(buffer)

    def gather(self, name: str, words: Array) -> Pending:
        self.moved.append(max(gathering(self._fabric, words.nbytes)))
        return self._repeated(words)

    def alltoall(self, name: str, words: Array) -> Pending:
        own = words.reshape((self.size, len(words) // self.size))[self.rank]
        self.moved.append(words.nbytes - own.nbytes)
        return self._repeated(own)

    def _repeated(self, words: Array) -> Pending:
        place = place_of(words)
        if place is None:
            return Done(np.tile(words, self.size))
        return Done(device_array(tensor_of(words).repeat(self.size), place))

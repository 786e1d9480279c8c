"""What a step costs one rank, by method, communicator and number of ranks. It counts, and knows no speeds."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from grace_dl.engine.channel import MOST_RANKS_TO_GATHER_HALVES
from grace_dl.kernels.arrays import size_of
from grace_dl.kernels.dtypes import FLOAT32, name_of
from grace_dl.methods.base import Codec
from grace_dl.methods.casts import Dense
from grace_dl.methods.job import Spec
from grace_dl.transports.base import Transport

_WORD = 4
_CHECK_BYTES = 16


class Fabric(NamedTuple):
    """How a transport moves bytes."""

    ranks: int
    summable: frozenset[str] = Transport.summable
    #: Each rank talks to servers, as on BytePS, and not to the other ranks.
    servers: bool = False

    @classmethod
    def of(cls, transport: Transport) -> Fabric:
        return cls(transport.size, transport.summable, transport.name == "byteps")


class Traffic(NamedTuple):
    """Bytes on one rank's link, without the transport's own headers."""

    sent: float
    received: float


class Cost(NamedTuple):
    sent: float
    received: float
    #: The collectives that must follow one another, the check included. Buckets go through theirs side by side.
    rounds: int
    #: How many times a rank encodes, and decodes, a whole gradient. A memory adds one decoding for each encoding.
    encoded: float
    decoded: int

    @property
    def bytes(self) -> float:
        """In the busier direction of the link."""
        return max(self.sent, self.received)


def summing(fabric: Fabric, values: int, dtype: np.dtype = FLOAT32) -> Traffic:
    size, ranks = values * dtype.itemsize, fabric.ranks
    if name_of(dtype) not in fabric.summable:
        return gathering(fabric, size) if ranks <= MOST_RANKS_TO_GATHER_HALVES else summing(fabric, values)
    each_way = size if fabric.servers else 2 * size * (ranks - 1) / ranks
    return Traffic(each_way, each_way)


def gathering(fabric: Fabric, size: int) -> Traffic:
    others = size * (fabric.ranks - 1)
    return Traffic(size if fabric.servers else others, others)


def _message_bytes(codec: Codec, shapes: Sequence[tuple[int, ...]]) -> int:
    return _WORD * sum(1 + sum(codec.lengths(shape, size_of(shape))) for shape in shapes)


def cost(codec: Codec, route: str, specs: Sequence[Spec], fabric: Fabric, skipped: Sequence[Spec] = ()) -> Cost:
    """For a method whose payloads have a fixed size, on its default communicator or on `alltoall`."""
    ranks = fabric.ranks
    compressed = [spec for spec in specs if spec.size and type(codec) is not Dense and codec.compresses(spec)]
    names = {spec.name for spec in compressed}
    dense = [*skipped, *(spec for spec in specs if spec.name not in names)]
    parts = [gathering(fabric, _CHECK_BYTES), *(summing(fabric, spec.size, spec.dtype) for spec in dense)]
    if not compressed:
        rounds, encoded, decoded = 1, 0.0, 0
    elif codec.summable:
        fields = list(zip(zip(*(codec.lengths(spec.shape, spec.size) for spec in compressed)), codec.field_types))
        parts += [summing(fabric, sum(lengths), dtype) for lengths, dtype in fields]
        rounds, encoded, decoded = len(fields), 1.0, 1
    elif route == "alltoall":
        # A slice goes to each other rank, and its reduced slice comes back.
        parts += [gathering(fabric, _message_bytes(codec, [(-(-spec.size // ranks),) for spec in compressed]))] * 2
        rounds, encoded, decoded = 2, 1 + 1 / ranks, 2
    else:
        parts.append(gathering(fabric, _message_bytes(codec, [spec.shape for spec in compressed])))
        rounds, encoded, decoded = 1, 1.0, ranks
    sent, received = map(sum, zip(*parts))
    return Cost(sent, received, 1 + rounds, encoded, decoded)

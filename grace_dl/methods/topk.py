"""The largest magnitudes of each tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from grace_dl.kernels.dtypes import FLOAT32, INT32
from grace_dl.methods.base import Batch, Fields, SparseCodec, share_of
from grace_dl.methods.settings import without_effect


@dataclass(frozen=True)
class Entries(SparseCodec):
    """A payload of values and their positions."""

    size = "64 bits an entry"
    takes_feed = True
    field_types = (FLOAT32, INT32)

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        out.kernels.scatter(*fields, out.values, weight, add)

    def decode_sum(self, payloads: Sequence[Fields], out: Batch, weight: float) -> None:
        out.kernels.scatter_rising(*zip(*payloads), out.values, weight)

    def positions(self, fields: Fields, batch: Batch) -> Fields:
        return fields[1:]


@dataclass(frozen=True)
class Largest(Entries):
    compress_ratio: float

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (share_of(size, self.compress_ratio),) * 2

    def encode(self, batch: Batch, fields: Fields) -> None:
        values, positions = fields
        batch.kernels.select_largest(batch.values, positions, *batch.feed)
        batch.kernels.take(batch.values, positions, values)


@dataclass(frozen=True)
class TopK(Largest):
    name = "topk"
    class_name = "TopKCompressor"
    paper = "Aji and Heafield 2017; Stich et al. 2018"
    sends = "the `max(1, floor(n * ratio))` largest magnitudes; of equals, the first"
    example = "topk:0.01"

    kernel: str = without_effect("torch")

"""Adaptive quantisation: the outermost values of each sign, as one mean a side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from grace_dl.kernels.dtypes import FLOAT32, INT32
from grace_dl.methods.base import Batch, Fields, SparseCodec, share_of


@dataclass(frozen=True)
class Adaq(SparseCodec):
    name = "adaq"
    class_name = "AdaqCompressor"
    paper = "Dryden et al. 2016"
    sends = "the positions of the top `ratio` of the positives and of the negatives, and one mean for each side"
    size = "32 bits an entry"
    example = "adaq:0.01"
    varying = True
    takes_feed = True
    field_types = (FLOAT32, INT32, FLOAT32, INT32)

    compress_ratio: float

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (1, share_of(size, self.compress_ratio)) * 2

    def encode(self, batch: Batch, fields: Fields) -> list[tuple[int, ...]]:
        above = batch.kernels.select_side(batch.values, False, self.compress_ratio, fields[1], fields[0], *batch.feed)
        below = batch.kernels.select_side(batch.values, True, self.compress_ratio, fields[3], fields[2])
        return [(1, positives, 1, negatives) for positives, negatives in zip(above, below)]

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        out.kernels.scatter(*fields[:2], out.values, weight, add)
        out.kernels.scatter(*fields[2:], out.values, weight, True)

    def decode_sum(self, payloads: Sequence[Fields], out: Batch, weight: float) -> None:
        fields = [field for payload in payloads for field in payload]
        out.kernels.scatter_rising(fields[::2], fields[1::2], out.values, weight)

    def positions(self, fields: Fields, batch: Batch) -> Fields:
        return fields[1::2]

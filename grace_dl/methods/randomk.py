"""Random positions that every rank can work out for itself, so that only values are sent.

It takes one position from each of `k` equal stretches of the tensor, at a random offset, so that every position is
equally likely.
"""

from __future__ import annotations

from dataclasses import dataclass

from grace_dl.kernels.dtypes import FLOAT32, INT32, LARGEST
from grace_dl.methods.base import Batch, Fields, SparseCodec, share_of
from grace_dl.methods.casts import largest_share


@dataclass(frozen=True)
class RandomK(SparseCodec):
    name = "randomk"
    class_name = "RandomKCompressor"
    paper = "Stich et al. 2018"
    sends = "the values at `n * ratio` distinct positions, the same on every rank and new each step"
    size = "32 bits an entry"
    example = "randomk:0.1"
    summable = True
    field_types = (FLOAT32,)

    compress_ratio: float

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (share_of(size, self.compress_ratio),)

    def positions(self, fields: Fields, batch: Batch) -> Fields:
        positions = batch.kernels.scratch("positions", [len(field) for field in fields[0]], INT32)
        batch.kernels.random_positions([len(each) for each in batch.values], batch.keys(shared=True), positions)
        return [positions]

    def encode(self, batch: Batch, fields: Fields) -> None:
        kernels, ranks, taken = batch.kernels, batch.job.world, batch.job.scratch("taken", fields[0])
        kernels.take(batch.values, *self.positions(fields, batch), taken)
        kernels.share(taken, fields[0], ranks, LARGEST[FLOAT32], largest_share(FLOAT32, ranks))
        # Adds zero, or NaN if a value that was not chosen is not finite.
        kernels.add_scaled(batch.peaks, [field[:1] for field in fields[0]], 0.0, True)

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        out.kernels.scatter(fields[0], *self.positions(fields, out), out.values, weight, add)

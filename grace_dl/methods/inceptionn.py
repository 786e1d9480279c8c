"""Each value in as few bytes as keep it within an error bound.

The paper leaves the fixed-point steps open. Here they are scaled to the bound.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from grace_dl.kernels.dtypes import FLOAT32, INT32
from grace_dl.methods.base import Batch, Codec, Fields, packed_words


@dataclass(frozen=True)
class Inceptionn(Codec):
    name = "inceptionn"
    class_name = "INCEPTIONNCompressor"
    paper = "Li et al. 2018"
    sends = "a class, then nothing under `error_bound`, 8 or 16 bits of fixed point below 1, else the float"
    size = "2 to 34 bits a value"
    varying = True
    takes_feed = True
    field_types = (INT32, INT32, INT32, FLOAT32)

    error_bound: float

    @property
    def steps(self) -> tuple[float, float]:
        """Of 8-bit and of 16-bit fixed point. Rounding to the nearest errs by half a step at most."""
        coarse = 2.0 ** math.frexp(self.error_bound)[1]
        return coarse, min(coarse, 2.0**-15)

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return packed_words(size, 2), -(-size // 4), -(-size // 2), size

    def encode(self, batch: Batch, fields: Fields) -> list[tuple[int, ...]]:
        return batch.kernels.encode_fixed_point(batch.values, self.error_bound, *self.steps, *fields, *batch.feed)

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        out.kernels.decode_fixed_point(*fields, *self.steps, out.values, weight, add)

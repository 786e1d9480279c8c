"""Quantile bins, as in SketchML.

For a tensor of more than 8,192 values, the edges of the bins come from a sample.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from grace_dl.kernels.dtypes import FLOAT32, INT32, WIDEST_PAIRED
from grace_dl.methods.base import Batch, Codec, Fields, packed_words

_UNSCALED = np.ones(1, np.float32)


@dataclass(frozen=True)
class Sketch(Codec):
    name = "sketch"
    class_name = "SketchCompressor"
    paper = "Jiang et al. 2018"
    sends = "each value's bin among `quantiles` of equal population, and the bins' means"
    size = "`ceil(log2(quantiles))` bits a value, and the means"
    example = "sketch:64"
    default_memory = "residual"
    decodes_together = True
    field_types = (INT32, FLOAT32)

    quantiles: int

    @property
    def width(self) -> int:
        return (self.quantiles - 1).bit_length()

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        together = 2 if self.width <= WIDEST_PAIRED else 1
        return packed_words(-(-size // together), together * self.width), self.quantiles

    def encode(self, batch: Batch, fields: Fields) -> None:
        batch.kernels.bin_by_quantiles(batch.values, self.width, *fields)

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        words, means = fields
        out.kernels.decode_bins(words, self.width, means, _UNSCALED, out.values, weight, add, out.offsets)

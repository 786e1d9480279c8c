"""Every entry whose magnitude reaches a fixed threshold."""

from __future__ import annotations

from dataclasses import dataclass

from grace_dl.methods.base import Batch, Fields
from grace_dl.methods.topk import Entries


@dataclass(frozen=True)
class Threshold(Entries):
    name = "threshold"
    class_name = "ThresholdCompressor"
    paper = "Dutta et al. 2020"
    sends = "the entries whose magnitude is at least the threshold, possibly none"
    example = "threshold:0.01"
    varying = True

    threshold: float

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return size, size

    def encode(self, batch: Batch, fields: Fields) -> list[tuple[int, int]]:
        values, positions = fields
        counts = batch.kernels.select_at_least(batch.values, self.threshold, positions, values, *batch.feed)
        return [(count, count) for count in counts]

"""Signs, and the mean of each side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from grace_dl.kernels import cpu
from grace_dl.kernels.dtypes import FLOAT32, INT32
from grace_dl.methods.base import Batch, Codec, Fields, Scheme, packed_words
from grace_dl.methods.job import Job, Spec
from grace_dl.methods.memories import Feedback
from grace_dl.methods.rounds import Rounds
from grace_dl.methods.schemes.gathered import Gathered
from grace_dl.methods.table import Deferral


@dataclass(frozen=True)
class OneBit(Codec):
    name = "onebit"
    class_name = "OneBitCompressor"
    paper = "Seide et al. 2014"
    sends = "signs, and the mean of each side"
    size = "1 bit a value"
    default_memory = "residual"
    takes_feed = True
    decodes_together = True
    field_types = (INT32, FLOAT32)

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return packed_words(size, 1), 2

    def scheme(self, memory: Feedback, specs: Sequence[Spec]) -> Scheme | None:
        return _SubtractingLater(self, memory, specs) if memory.is_fused_on(specs[0].device) else None

    def encode(self, batch: Batch, fields: Fields) -> None:
        batch.kernels.side_means(batch.values, batch.peaks, *fields, *batch.feed)

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        out.kernels.decode_signs(*fields, out.values, weight, add, out.offsets)


class _SubtractingLater(Gathered):
    takes_one_pass = True

    def __init__(self, codec: Codec, memory: Feedback, specs: Sequence[Spec]) -> None:
        super().__init__(codec, memory, specs)
        _, means = self._draft.fields(slice(0, len(specs)))
        self._deferral = Deferral(specs, lambda residual, index: cpu.subtract_signs([residual], [means[index]]))

    def exchange(self, job: Job) -> Rounds:
        self._deferral.follow(job.state["residuals"])
        return super().exchange(job)

    def _encode(self, job: Job, span: slice) -> None:
        gradients, deferred = job.read(span), self._deferral.take(span)
        batch = self._memory.feed(Batch(job, span, gradients, self._draft.peaks[span]))
        self._draft.encode(batch._replace(feed=(*batch.feed, deferred)))
        self._deferral.defer(span)

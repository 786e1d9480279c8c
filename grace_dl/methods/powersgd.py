"""One step of power iteration towards a low-rank approximation of the ranks' mean.

A tensor is viewed as a matrix whose rows are its first dimension.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from grace_dl.kernels import cpu
from grace_dl.kernels.arrays import Array
from grace_dl.kernels.cpu.jit import NOTHING
from grace_dl.kernels.dtypes import FLOAT32
from grace_dl.methods.base import Batch, Codec, Fields, Scheme
from grace_dl.methods.job import Arrays, Job, Spec, split
from grace_dl.methods.memories import Feedback
from grace_dl.methods.rounds import Rounds, Sum
from grace_dl.methods.settings import without_effect
from grace_dl.methods.table import Deferral


def _headroom(p: Arrays, rank: int) -> list[float]:
    """Q can reach sqrt(rows) times the matrix's peak, so it travels divided by a power of two above that."""
    return [2.0 ** math.ceil(math.log2(len(each) // rank) / 2 + 1) for each in p]


@dataclass(frozen=True)
class PowerSGD(Codec):
    """As a codec, which is how a user's parts meet it, it iterates on one rank's matrix alone."""

    name = "powersgd"
    class_name = "PowerSGDCompressor"
    paper = "Vogels et al. 2019"
    sends = "`P = M Q`, then `Q = M' P`, each averaged; vectors, and matrices that would not shrink, go dense"
    size = "`rank * (rows + columns)` floats"
    example = "powersgd:4"
    default_memory = "powersgd"
    summable = True
    keeps = ("q_memory",)
    field_types = (FLOAT32, FLOAT32)

    rank: int = 1
    #: Whether Q is kept as the next step's warm start. Any memory switches it on.
    use_memory: bool = False
    world_size: int = without_effect(1)

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return self.rank * shape[0], self.rank * (size // shape[0])

    def compresses(self, spec: Spec) -> bool:
        return len(spec.shape) > 1 and spec.size > 0 and sum(self.lengths(spec.shape, spec.size)) < spec.size

    def scheme(self, memory: Feedback, specs: Sequence[Spec]) -> Scheme:
        return (_SubtractingLater if memory.is_fused_on(specs[0].device) else TwoSums)(self, memory, specs)

    def _kept_q(self, job: Job, span: slice) -> Arrays:
        return job.kept("q_memory", span, [(self.rank, spec.size // spec.shape[0]) for spec in job.specs[span]])

    def find_p(self, batch: Batch, p: Arrays) -> None:
        q = self._kept_q(batch.job, batch.span)
        batch.kernels.normalise(q, self.rank, batch.keys(shared=True))
        batch.kernels.project_rows(batch.values, q, self.rank, p, 1 / batch.job.world, *batch.feed)

    def find_q(self, batch: Batch, p: Arrays, q: Arrays) -> None:
        batch.kernels.orthogonalise(p, self.rank)
        weights = [1 / (batch.job.world * room) for room in _headroom(p, self.rank)]
        batch.kernels.project_columns(batch.values, p, self.rank, q, weights)

    def keep(self, job: Job, span: slice, q: Arrays, peaks: Arrays) -> None:
        """Sets a peak that is finite if all of Q is. A Q that is kept as zeros is drawn anew."""
        job.kernels.compensate(q, self._kept_q(job, span), 0.0, float(self.use_memory), peaks)

    def expand(self, fields: Fields, out: Batch, weight: float, residuals: Arrays | np.ndarray = NOTHING) -> None:
        room = _headroom(fields[0], self.rank)
        weights = [weight * each for each in room]
        out.kernels.expand(*fields, self.rank, out.values, weights, residuals, [-each for each in room])

    def encode(self, batch: Batch, fields: Fields) -> None:
        self.find_p(batch, fields[0])
        self.find_q(batch, *fields)
        self.keep(batch.job, batch.span, fields[1], batch.kernels.scratch("peaks of q", [1] * len(batch.values)))

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        product = out.job.scratch("product", out.values)
        self.expand(fields, out._replace(values=product), 1.0)
        out.kernels.add_scaled(product, out.values, weight, add)


class TwoSums(Scheme):
    is_steady = True

    def __init__(self, codec: PowerSGD, memory: Feedback, specs: Sequence[Spec]) -> None:
        self._codec, self._memory = codec, memory
        self._p_lengths, self._q_lengths = zip(*(codec.lengths(spec.shape, spec.size) for spec in specs))
        device = specs[0].device
        self._p, self._q = (device.empty((sum(each),), np.float32) for each in (self._p_lengths, self._q_lengths))
        self._own_p, self._own_q = split(self._p, self._p_lengths), split(self._q, self._q_lengths)
        self._all_peaks = device.zeros((len(specs),), np.float32)
        self._peaks = split(self._all_peaks, [1] * len(specs))

    def sent_bytes(self) -> list[int]:
        return [4 * (p + q) for p, q in zip(self._p_lengths, self._q_lengths)]

    def exchange(self, job: Job) -> Rounds:
        codec = self._codec

        def decode(span: slice, outputs: Arrays) -> None:
            if job.gauge:
                codec.measure([p[span], q[span]], self._matrices(job, span))
            self._expand([p[span], q[span]], Batch(job, span, outputs))
            # A non-finite value on any rank has reached Q by now.
            codec.keep(job, span, q[span], self._peaks[span])

        job.each_span(lambda span: codec.find_p(self._compensated(job, span), self._own_p[span]))
        p = self._open((yield Sum(self._p)), self._p, self._own_p)
        job.each_span(lambda span: codec.find_q(self._matrices(job, span), p[span], self._own_q[span]))
        q = self._open((yield Sum(self._q)), self._q, self._own_q)
        job.write(decode)
        job.mark_non_finite(self._all_peaks)

    def _open(self, total: Array, sent: Array, parts: Arrays) -> Arrays:
        """Each tensor's part of a sum."""
        return split(total, map(len, parts))

    def _compensated(self, job: Job, span: slice) -> Batch:
        return Batch(job, span, self._memory.compensate(Batch(job, span, job.read(span), self._peaks[span])))

    def _matrices(self, job: Job, span: slice) -> Batch:
        return Batch(job, span, job.kept("residuals", span)) if self._memory.keeps else self._compensated(job, span)

    def _expand(self, fields: Fields, out: Batch) -> None:
        residuals = out.job.kept("residuals", out.span) if self._memory.keeps else NOTHING
        self._codec.expand(fields, out, out.job.scale, residuals)


class _SubtractingLater(TwoSums):
    """One pass subtracts the last step's product from the residual, adds the gradient and finds P."""

    takes_one_pass = True

    def __init__(self, codec: PowerSGD, memory: Feedback, specs: Sequence[Spec]) -> None:
        super().__init__(codec, memory, specs)
        p, q, weights = self._own_p, self._own_q, [-room for room in _headroom(self._own_p, codec.rank)]

        def subtract(residual: Array, index: int) -> None:
            cpu.expand([p[index]], [q[index]], codec.rank, NOTHING, 0.0, [residual], weights[index])

        self._weights, self._deferral = weights, Deferral(specs, subtract)

    def exchange(self, job: Job) -> Rounds:
        self._deferral.follow(job.state["residuals"])
        return super().exchange(job)

    def _open(self, total: Array, sent: Array, parts: Arrays) -> Arrays:
        """A transport's own buffer would not last until the next step."""
        np.copyto(sent, total)
        return parts

    def _compensated(self, job: Job, span: slice) -> Batch:
        gradients, deferred = job.read(span), self._deferral.take(span)
        batch = self._memory.feed(Batch(job, span, gradients, self._peaks[span]))
        last_q = [q if is_deferred else NOTHING for q, is_deferred in zip(self._own_q[span], deferred)]
        return batch._replace(feed=(*batch.feed, last_q, self._weights[span]))

    def _expand(self, fields: Fields, out: Batch) -> None:
        self._codec.expand(fields, out, out.job.scale)
        self._deferral.defer(out.span)

"""Payloads that can be added as they are: each rank sends its share of the mean, in one buffer."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from grace_dl.kernels.arrays import Array, address_of
from grace_dl.methods.base import Batch, Codec, Scheme, SparseCodec
from grace_dl.methods.job import Arrays, Job, Spec, split
from grace_dl.methods.memories import Feedback
from grace_dl.methods.rounds import Rounds, Sum
from grace_dl.methods.schemes.gathered import compensated


class Summed(Scheme):
    """For a codec with one field, which divides by the number of ranks and lets non-finite values through."""

    is_steady = True

    def __init__(self, codec: Codec, memory: Feedback, specs: Sequence[Spec]) -> None:
        self._codec, self._memory = codec, memory
        self._lengths = [codec.lengths(spec.shape, spec.size)[0] for spec in specs]
        # An even number of halves is a whole number of words.
        self._buffer = specs[0].device.zeros((-(-sum(self._lengths) // 2) * 2,), codec.field_types[0])
        self._shares = split(self._buffer, self._lengths)
        self._all_peaks = specs[0].device.zeros((len(specs),), np.float32)
        self._peaks = split(self._all_peaks, [1] * len(specs))

    def sent_bytes(self) -> list[int]:
        return [share.nbytes for share in self._shares]

    def exchange(self, job: Job) -> Rounds:
        codec, memory = self._codec, self._memory
        sparse = isinstance(codec, SparseCodec)
        # With nothing kept, a cast needs no peaks, and the loss scale stays on to keep it from underflow.
        bare = not memory.keeps and not sparse

        def encode(span: slice) -> None:
            batch = (
                Batch(job, span, job.read(span)) if bare else compensated(codec, memory, job, span, self._peaks[span])
            )
            codec.encode(batch, [self._shares[span]])
            codec.measure([self._shares[span]], batch, job.world)
            memory.update(codec, [self._shares[span]], batch, weight=job.world)

        def decode(span: slice, outputs: Arrays) -> None:
            codec.decode([sums[span]], Batch(job, span, outputs), 1.0 if bare else job.scale, False)
            if not bare:
                job.kernels.find_peak(sums[span] if sparse else outputs, self._peaks[span])

        yield from memory.agree(job)
        job.each_span(encode)
        sums = split((yield Sum(self._buffer)), self._lengths)
        job.write(decode)
        if not bare:
            job.mark_non_finite(self._all_peaks)


class SummedInPlace(Scheme):
    """One float32 gradient that goes as it is. If its result goes into it anyway, it needs no buffer."""

    def __init__(self, codec: Codec, memory: Feedback, specs: Sequence[Spec]) -> None:
        self._codec, self._memory, self._specs = codec, memory, specs
        self._with_buffer: Summed | None = None

    def sent_bytes(self) -> list[int]:
        return [4 * spec.size for spec in self._specs]

    def exchange(self, job: Job) -> Rounds:
        (source,), (target,) = job.sources, job.targets
        # Another rank may use the buffer, whose length is even.
        if source is not target or job.device.needs_staging([source]) or source.size % 2:
            self._with_buffer = self._with_buffer or Summed(self._codec, self._memory, self._specs)
            yield from self._with_buffer.exchange(job)
            return
        flat = source.ravel()
        self._codec.encode(Batch(job, job.spans[0], [flat]), [[flat]])
        total = yield Sum(flat)
        if address_of(total) != address_of(flat):
            self._codec.decode([[total]], Batch(job, job.spans[0], [flat]), 1.0, False)


class SummedExactly(Scheme):
    """float64 gradients that go dense: the kernels would round them to float32."""

    is_steady = True

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._sizes = [spec.size for spec in specs]
        self._buffer = specs[0].device.empty((sum(self._sizes),), np.float64)

    def sent_bytes(self) -> list[int]:
        return [8 * size for size in self._sizes]

    def exchange(self, job: Job) -> Rounds:
        def shaped(flat: Array) -> Arrays:
            return [part.reshape(spec.shape) for part, spec in zip(split(flat, self._sizes), job.specs)]

        job.device.divide(job.sources, job.world, shaped(self._buffer))
        job.device.divide(shaped((yield Sum(self._buffer))), 1, job.targets)

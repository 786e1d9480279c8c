"""A reduce-scatter: each rank gets the mean of its own rows of every tensor. A result's other rows mean nothing."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import numpy as np

from grace_dl.methods.base import Batch, Codec, Scheme
from grace_dl.methods.casts import Dense
from grace_dl.methods.job import Arrays, Job, Spec, split
from grace_dl.methods.memories import DgcFeedback, Feedback
from grace_dl.methods.rounds import Rounds, Trade
from grace_dl.methods.schemes.gathered import decode_mean
from grace_dl.methods.schemes.message import offsets_of
from grace_dl.methods.schemes.sliced import SliceTrade, cut


def rows_of(spec: Spec, owner: int, world: int) -> slice:
    """As `torch.chunk` deals them out, so the last ranks may get fewer rows, or none."""
    each = -(-spec.shape[0] // world) * (spec.size // spec.shape[0])
    return slice(min(owner * each, spec.size), min((owner + 1) * each, spec.size))


def scattering(codec: Codec, memory: Feedback, specs: Sequence[Spec], rank: int, world: int) -> Scheme | None:
    """None for a method that needs whole tensors, or payloads of varying size."""
    slices = [[rows_of(spec, owner, world) for spec in specs] for owner in range(world)]
    if isinstance(codec, Dense) and not memory.keeps:
        return ScatteredSum(codec, specs, slices, rank)
    if codec.summable or codec.varying or isinstance(memory, DgcFeedback):
        return None
    return Scattered(codec, memory, specs, slices)


class Scattered(SliceTrade):
    def exchange(self, job: Job) -> Rounds:
        def decode(span: slice, outputs: Arrays) -> None:
            out = Batch(job, span, cut(self._slices[job.rank][span], outputs), offsets=offsets_of(arrived))
            decode_mean(self._codec, arrived, out, self._memory.gain * job.scale)

        arrived = yield from self._trade(job)
        job.write(decode)
        job.mark_non_finite(self._all_peaks, *(message.peaks for message in arrived))


class ScatteredSum(Scheme):
    """For values that go as they are, or in half precision."""

    is_steady = True

    def __init__(self, codec: Codec, specs: Sequence[Spec], slices: list[list[slice]], rank: int) -> None:
        self._codec, self._slices, self._sizes = codec, slices, [spec.size for spec in specs]
        device, (self._dtype,) = specs[0].device, codec.field_types
        lengths = [[each.stop - each.start for each in owned] for owned in slices]
        words = -(-max(map(sum, lengths)) * self._dtype.itemsize // 4)
        self._rows, self._total = device.zeros((len(slices), words), np.int32), device.zeros((words,), np.int32)
        self._shares = [split(row.view(self._dtype), owned) for row, owned in zip(self._rows, lengths)]
        self._sums = split(self._total.view(self._dtype), lengths[rank])

    def sent_bytes(self) -> list[int]:
        return [size * self._dtype.itemsize for size in self._sizes]

    def _encode(self, job: Job, span: slice) -> None:
        gradients = job.read(span)
        for owned, shares in zip(self._slices, self._shares):
            batch = Batch(job, span, cut(owned[span], gradients))
            self._codec.encode(batch, [shares[span]])
            self._codec.measure([shares[span]], batch, job.world)

    def exchange(self, job: Job) -> Rounds:
        def decode(span: slice, outputs: Arrays) -> None:
            out = Batch(job, span, cut(self._slices[job.rank][span], outputs))
            self._codec.decode([self._sums[span]], out, 1.0, False)

        job.each_span(partial(self._encode, job))
        arrived = yield Trade(self._rows)
        job.device.add_in_rank_order([row.view(self._dtype) for row in arrived], self._total.view(self._dtype))
        job.write(decode)

"""Each rank reduces one slice of every tensor, compresses it again and shares it."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import numpy as np

from grace_dl.methods.base import Batch, Codec, Scheme
from grace_dl.methods.job import Arrays, Job, Spec, split
from grace_dl.methods.memories import Feedback
from grace_dl.methods.rounds import Gather, Rounds, Trade
from grace_dl.methods.schemes.gathered import compensated, decode_mean
from grace_dl.methods.schemes.message import Draft, Layout, offsets_of

#: The kind of state that holds what the second compression left out.
SLICE_RESIDUALS = "slice_residuals"


def slice_of(size: int, owner: int, world: int) -> slice:
    return slice(size * owner // world, size * (owner + 1) // world)


def slice_name(name: str, owner: int, world: int) -> str:
    """The name under which users' parts meet a slice."""
    return f"{name}[{owner}/{world}]"


def sliced_names(name: str, world: int) -> list[str]:
    """All names under which they meet a tensor: its slices', then that of the slice that this rank has reduced."""
    return [*(slice_name(name, owner, world) for owner in range(world)), f"{name}[reduced]"]


def _cut(owner: int, world: int, arrays: Arrays) -> Arrays:
    return [array[slice_of(len(array), owner, world)] for array in arrays]


class Sliced(Scheme):
    is_steady = True

    def __init__(self, codec: Codec, memory: Feedback, specs: Sequence[Spec], rank: int, world: int) -> None:
        self._codec, self._memory = codec, memory
        slices = [[slice_of(spec.size, owner, world) for spec in specs] for owner in range(world)]
        shapes = [[(each.stop - each.start,) for each in owned] for owned in slices]
        self._layouts = [Layout(codec, owned, [size for (size,) in owned]) for owned in shapes]
        self._own_shapes = shapes[rank]
        device, longest = specs[0].device, max(layout.length for layout in self._layouts)
        self._rows = device.zeros((world, longest), np.int32)
        self._drafts = [Draft(layout, row) for layout, row in zip(self._layouts, self._rows)]
        self._reduced = device.zeros((longest,), np.int32)
        self._reduced_draft = Draft(self._layouts[rank], self._reduced)
        self._peaks = split(device.zeros((len(specs),), np.float32), [1] * len(specs))

    def exchange(self, job: Job) -> Rounds:
        codec, memory, world, own = self._codec, self._memory, job.world, self._layouts[job.rank]

        def encode(span: slice) -> None:
            whole = compensated(codec, memory, job, span, self._peaks[span])
            for owner, draft in enumerate(self._drafts):
                cut = partial(_cut, owner, world)
                batch = Batch(job, span, cut(whole.values), draft.peaks[span], part=1 + owner)
                job.kernels.find_peak(batch.values, batch.peaks)
                memory.update(codec, draft.encode(batch), batch, cut)

        def reduce(span: slice) -> None:
            shapes = self._own_shapes[span]
            means = job.kernels.scratch("slice", [size for (size,) in shapes])
            batch = Batch(job, span, means, self._reduced_draft.peaks[span])
            decode_mean(codec, arrived, batch._replace(offsets=offsets_of(arrived)), 1.0)
            if memory.keeps and not codec.votes:
                batch = batch._replace(values=job.kept(SLICE_RESIDUALS, span, shapes))
                job.kernels.compensate(means, batch.values, 1.0, 1.0, batch.peaks)
                codec.decode(self._reduced_draft.encode(batch), batch, -1.0, True)
            else:
                job.kernels.find_peak(means, batch.peaks)
                self._reduced_draft.encode(batch)

        def decode(span: slice, outputs: Arrays) -> None:
            for owner, message in enumerate(shared):
                out = Batch(job, span, _cut(owner, world, outputs))
                codec.decode(message.fields(span), out, memory.gain * job.scale, False)

        job.each_span(encode)
        arrived = [own.open_padded(row) for row in (yield Trade(self._rows))]
        job.each_span(reduce)
        for message in arrived:
            # Adds zero, or NaN where a rank's peak is not finite.
            job.kernels.add_scaled([message.peaks], [own.open_padded(self._reduced).peaks], 0.0, True)
        gathered = yield Gather(self._reduced)
        shared = [layout.open_padded(words) for layout, words in zip(self._layouts, gathered)]
        job.write(decode)
        job.mark_non_finite(*(message.peaks for message in shared))

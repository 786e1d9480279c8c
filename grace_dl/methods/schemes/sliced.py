"""Each rank reduces one slice of every tensor, compresses it again and shares it."""

from __future__ import annotations

from functools import partial
from typing import Any, Generator, Sequence

import numpy as np

from grace_dl.methods.base import Batch, Codec, Scheme
from grace_dl.methods.job import Arrays, Job, Spec, split
from grace_dl.methods.memories import Feedback
from grace_dl.methods.rounds import Gather, Round, Rounds, Trade
from grace_dl.methods.schemes.gathered import compensated, decode_mean
from grace_dl.methods.schemes.message import Draft, Layout, Message, offsets_of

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


def cut(slices: Sequence[slice], arrays: Arrays) -> Arrays:
    return [array[each] for array, each in zip(arrays, slices)]


class SliceTrade(Scheme):
    """Starts by sending each rank its slice of every tensor, compressed. `slices` has them by rank."""

    is_steady = True

    def __init__(self, codec: Codec, memory: Feedback, specs: Sequence[Spec], slices: list[list[slice]]) -> None:
        self._codec, self._memory, self._slices = codec, memory, slices
        sizes = [[each.stop - each.start for each in owned] for owned in slices]
        self._layouts = [Layout(codec, [(size,) for size in owned], owned) for owned in sizes]
        device, longest = specs[0].device, max(layout.length for layout in self._layouts)
        self._rows = device.zeros((len(slices), longest), np.int32)
        self._drafts = [Draft(layout, row) for layout, row in zip(self._layouts, self._rows)]
        self._all_peaks = device.zeros((len(specs),), np.float32)
        self._peaks = split(self._all_peaks, [1] * len(specs))

    def sent_bytes(self) -> list[int]:
        return list(map(sum, zip(*(draft.sent_bytes() for draft in self._drafts))))

    def _trade(self, job: Job) -> Generator[Round, Any, list[Message]]:
        """Each rank's message for this one."""

        def encode(span: slice) -> None:
            whole = compensated(self._codec, self._memory, job, span, self._peaks[span])
            for owner, draft in enumerate(self._drafts):
                owned = partial(cut, self._slices[owner][span])
                batch = Batch(job, span, owned(whole.values), draft.peaks[span], part=1 + owner)
                job.kernels.find_peak(batch.values, batch.peaks)
                self._memory.update(self._codec, draft.encode(batch), batch, owned)

        job.each_span(encode)
        return [self._layouts[job.rank].open_padded(row) for row in (yield Trade(self._rows))]


class Sliced(SliceTrade):
    def __init__(self, codec: Codec, memory: Feedback, specs: Sequence[Spec], rank: int, world: int) -> None:
        slices = [[slice_of(spec.size, owner, world) for spec in specs] for owner in range(world)]
        super().__init__(codec, memory, specs, slices)
        self._own_shapes = [(each.stop - each.start,) for each in slices[rank]]
        self._reduced = specs[0].device.zeros(self._rows.shape[1:], np.int32)
        self._reduced_draft = Draft(self._layouts[rank], self._reduced)

    def sent_bytes(self) -> list[int]:
        return list(map(sum, zip(super().sent_bytes(), self._reduced_draft.sent_bytes())))

    def exchange(self, job: Job) -> Rounds:
        codec, memory, own = self._codec, self._memory, self._layouts[job.rank]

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
                out = Batch(job, span, cut(self._slices[owner][span], outputs))
                codec.decode(message.fields(span), out, memory.gain * job.scale, False)

        arrived = yield from self._trade(job)
        # The report is about this rank's gradient, which the second compression no longer sees.
        job.gauge = None
        job.each_span(reduce)
        for message in arrived:
            # Adds zero, or NaN where a rank's peak is not finite.
            job.kernels.add_scaled([message.peaks], [own.open_padded(self._reduced).peaks], 0.0, True)
        gathered = yield Gather(self._reduced)
        shared = [layout.open_padded(words) for layout, words in zip(self._layouts, gathered)]
        job.write(decode)
        job.mark_non_finite(*(message.peaks for message in shared))

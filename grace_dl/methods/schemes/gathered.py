"""Every rank gets every rank's payload, and adds them up in rank order."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import numpy as np

from grace_dl.kernels.arrays import Array, address_of
from grace_dl.methods.base import ALONE, Batch, Codec, Scheme
from grace_dl.methods.job import Arrays, Job, Spec
from grace_dl.methods.memories import Feedback
from grace_dl.methods.rounds import Rounds
from grace_dl.methods.schemes.message import Draft, Layout, Message


def compensated(codec: Codec, memory: Feedback, job: Job, span: slice, peaks: Arrays) -> Batch:
    """A span's tensors, ready to encode."""
    values = memory.compensate(Batch(job, span, job.read(span), peaks))
    return Batch(job, span, codec.prepare(Batch(job, span, values, peaks)), peaks)


def offsets_of(messages: Sequence[Message]) -> np.ndarray:
    addresses = np.array([address_of(message.peaks) for message in messages], np.int64)
    return addresses - addresses[0]


def decode_mean(codec: Codec, messages: Sequence[Message], out: Batch, gain: float) -> None:
    """`gain` times the mean of the messages, or times their majority's sign. `out` has their offsets."""
    weight = 1.0 if codec.votes else gain / len(messages)
    separate = messages[:1] if codec.decodes_together else messages
    codec.decode_sum([message.fields(out.span) for message in separate], out, weight)
    if codec.votes:
        out.kernels.majority(out.values, gain)


class Gathered(Scheme):
    def __init__(self, codec: Codec, memory: Feedback, specs: Sequence[Spec]) -> None:
        self._codec, self._memory, self.is_steady = codec, memory, not codec.varying
        self._layout = Layout.of(codec, specs)
        self._draft = Draft(self._layout, device=specs[0].device)
        self._addresses: list[int] = []
        self._messages: list[Message] = []
        self._offsets = ALONE

    def _encode(self, job: Job, span: slice) -> None:
        codec, memory, draft = self._codec, self._memory, self._draft
        if codec.takes_feed and job.device.takes_feeds:
            batch = codec.prepare_feed(memory.feed(Batch(job, span, job.read(span), draft.peaks[span])))
        else:
            batch = compensated(codec, memory, job, span, draft.peaks[span])
        memory.update(codec, draft.encode(batch), batch)

    def _open(self, job: Job, arrived: Sequence[Array]) -> None:
        """Messages of fixed size that lie where the last ones did have the same views."""
        addresses = [each for words in arrived for each in (address_of(words), len(words))]
        if self._codec.varying or addresses != self._addresses:
            self._messages = self._layout.open_all(arrived, job.device)
            self._addresses, self._offsets = addresses, offsets_of(self._messages)

    def exchange(self, job: Job) -> Rounds:
        def decode(span: slice, outputs: Arrays) -> None:
            out = Batch(job, span, outputs, offsets=self._offsets)
            decode_mean(self._codec, self._messages, out, self._memory.gain * job.scale)

        yield from self._memory.agree(job)
        job.each_span(partial(self._encode, job))
        self._open(job, (yield self._draft.gather()))
        job.write(decode)
        job.mark_non_finite(*(message.peaks for message in self._messages))

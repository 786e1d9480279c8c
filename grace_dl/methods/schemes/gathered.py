"""Every rank gets every rank's payload, and adds them up in rank order."""

from __future__ import annotations

from functools import partial
from typing import Sequence

from grace_dl.methods.base import Batch, Codec, Scheme
from grace_dl.methods.job import Arrays, Job, Spec
from grace_dl.methods.memories import Feedback
from grace_dl.methods.rounds import Rounds
from grace_dl.methods.schemes.message import Draft, Inbox, Layout, Message


def compensated(codec: Codec, memory: Feedback, job: Job, span: slice, peaks: Arrays) -> Batch:
    """A span's tensors, ready to encode."""
    values = memory.compensate(Batch(job, span, job.read(span), peaks))
    return Batch(job, span, codec.prepare(Batch(job, span, values, peaks)), peaks)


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
        layout = Layout.of(codec, specs)
        self._draft, self._inbox = Draft(layout, device=specs[0].device), Inbox(layout)

    def sent_bytes(self) -> list[int]:
        return self._draft.sent_bytes()

    def _encode(self, job: Job, span: slice) -> None:
        codec, memory, draft = self._codec, self._memory, self._draft
        if codec.takes_feed and job.device.takes_feeds:
            batch = codec.prepare_feed(memory.feed(Batch(job, span, job.read(span), draft.peaks[span])))
        else:
            batch = compensated(codec, memory, job, span, draft.peaks[span])
        memory.update(codec, draft.encode(batch), batch)

    def exchange(self, job: Job) -> Rounds:
        def decode(span: slice, outputs: Arrays) -> None:
            out = Batch(job, span, outputs, offsets=self._inbox.offsets)
            decode_mean(self._codec, self._inbox.messages, out, self._memory.gain * job.scale)

        yield from self._memory.agree(job)
        job.each_span(partial(self._encode, job))
        self._inbox.open((yield self._draft.gather()), job.device)
        job.write(decode)
        job.mark_non_finite(*(message.peaks for message in self._inbox.messages))

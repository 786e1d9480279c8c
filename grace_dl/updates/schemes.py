"""How a bucket's updates are encoded, and how the ranks' mean is applied to the weights."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Iterator, Sequence

import numpy as np

from grace_dl.kernels.arrays import on_host
from grace_dl.kernels.dtypes import FLOAT64, HALVES
from grace_dl.kernels.host import HOST
from grace_dl.methods.base import Batch, Codec, Fields, Scheme
from grace_dl.methods.casts import Dense
from grace_dl.methods.job import Arrays, Job, Spec, split
from grace_dl.methods.method import Method
from grace_dl.methods.powersgd import PowerSGD
from grace_dl.methods.rounds import Round, Rounds, Sum
from grace_dl.methods.schemes.gathered import decode_mean
from grace_dl.methods.schemes.message import Draft, Inbox, Layout
from grace_dl.methods.topk import Entries
from grace_dl.updates.rule import Rule


@contextmanager
def _flat_weights(job: Job, span: slice, writes: bool) -> Iterator[Arrays]:
    """The weights where they lie, if they are contiguous float32 or float64, and otherwise copies.

    The copy of a half-precision tensor includes what rounding took off when it was last written.
    """
    device, kernels, arrays = job.device, job.kernels, (job.targets if writes else job.sources)[span]
    others = device.needs_staging(arrays)
    if not others:
        yield [array.ravel() for array in arrays]
        return
    staged = [index for index in others if arrays[index].dtype != FLOAT64]
    copies = dict(zip(staged, kernels.scratch("weights", [arrays[index].size for index in staged])))
    halves = [index for index in staged if arrays[index].dtype in HALVES]
    roundings = [job.state["rounding"][job.specs[span][index].name].ravel() for index in halves]
    exact, rounded = [copies[index] for index in halves], job.scratch("rounded weights", roundings)
    if staged:
        loaded = {**copies, **dict(zip(halves, rounded))}
        device.load([arrays[index] for index in staged], [loaded[index] for index in staged])
    if halves:
        # In this order, since the sum saturates unless what is added is not finite.
        kernels.add_scaled(roundings, exact, 1.0, False)
        kernels.add_scaled(rounded, exact, 1.0, True)
    flats = [copies[index] if index in copies else array.ravel() for index, array in enumerate(arrays)]
    yield flats
    if writes and staged:
        device.store(list(copies.values()), [arrays[index] for index in staged])
    if writes and halves:
        device.load([arrays[index] for index in halves], rounded)
        kernels.subtract(exact, rounded, roundings, kernels.scratch("peaks of rounding", [1] * len(halves)))
    for index in others if writes else ():
        if index not in copies and not arrays[index].flags.c_contiguous:
            np.copyto(arrays[index], flats[index].reshape(arrays[index].shape))


def outer_step(job: Job, span: slice, means: Arrays, sent: Arrays) -> None:
    """The rule's last lines, on the job's targets. It may overwrite the means."""
    rule: Rule = job.rule
    if rule.momentum:
        job.kernels.add_momentum(means, job.kept("momentum", span), rule.momentum)
    with _flat_weights(job, span, writes=True) as weights:
        job.kernels.outer_step(means, sent, weights, job.kept("shared", span), rule.lr, rule.keeps_sign)


class UpdateScheme(Scheme):
    """One round, whose job has the weights as its sources and targets. Encoding changes neither them nor the shared."""

    def __init__(self) -> None:
        #: The tensors in which the CPU has found weights that are not finite. Those are sent as no change.
        self.non_finite: set[str] = set()

    def exchange(self, job: Job) -> Rounds:
        outcome = yield self.encode(job)
        self.take(job, outcome)
        job.each_span(partial(self.apply, job))

    @abstractmethod
    def encode(self, job: Job) -> Round: ...

    @abstractmethod
    def take(self, job: Job, outcome: Any) -> None:
        """Keeps the round's outcome for `decode` and `apply`."""

    @abstractmethod
    def decode(self, job: Job, span: slice) -> tuple[Arrays, Arrays]:
        """The ranks' mean, and what this rank sent. Both are valid until the next call."""

    def apply(self, job: Job, span: slice) -> None:
        outer_step(job, span, *self.decode(job, span))

    def drift(self, job: Job, span: slice, peaks: Arrays, out: Arrays | None = None) -> Batch:
        """The weights minus the shared ones, ready to encode."""
        out = out or _room(job, span, "drift")
        with _flat_weights(job, span, writes=False) as weights:
            faults = job.kernels.subtract(weights, job.kept("shared", span), out, peaks)
        self.non_finite.update(spec.name for spec, count in zip(job.specs[span], faults or ()) if count)
        return Batch(job, span, out, peaks)


def _room(job: Job, span: slice, purpose: str) -> Arrays:
    return job.kernels.scratch(purpose, [spec.size for spec in job.specs[span]])


class GatheredUpdates(UpdateScheme):
    def __init__(self, codec: Codec, specs: Sequence[Spec]) -> None:
        super().__init__()
        self._codec, self.is_steady = codec, not codec.varying
        layout = Layout.of(codec, specs)
        self._draft, self._inbox = Draft(layout, device=specs[0].device), Inbox(layout)

    def sent_bytes(self) -> list[int]:
        return self._draft.sent_bytes()

    def encode(self, job: Job) -> Round:
        # PowerSGD then finds the factors of this rank's own update.
        job.each_span(partial(self._encode, replace(job, world=1)))
        return self._draft.gather()

    def _encode(self, job: Job, span: slice) -> None:
        peaks = self._draft.peaks[span]
        if not (self._codec.takes_drift and _has_sparse_kernels(job, span)):
            self._draft.encode(self.drift(job, span, peaks))
            return
        with _flat_weights(job, span, writes=False) as weights:
            self._draft.encode(Batch(job, span, weights, peaks, shared=job.kept("shared", span)))
        if job.device is HOST:
            self.non_finite.update(spec.name for spec, peak in zip(job.specs[span], peaks) if peak[0] != peak[0])

    def take(self, job: Job, outcome: Any) -> None:
        self._inbox.open(outcome, job.device)

    def decode(self, job: Job, span: slice) -> tuple[Arrays, Arrays]:
        means, sent, inbox = _room(job, span, "mean"), _room(job, span, "drift"), self._inbox
        decode_mean(self._codec, inbox.messages, Batch(job, span, means, offsets=inbox.offsets), 1.0)
        self._codec.decode(inbox.messages[job.rank].fields(span), Batch(job, span, sent), job.rule.own, False)
        return (self._limited(job, span, means) if job.rule.limit <= 1 else means), sent

    def _limited(self, job: Job, span: slice, means: Arrays) -> Arrays:
        """As the sparse kernel does it. Only float64 weights and checkpoints come here, so it works on the host."""
        assert isinstance(self._codec, Entries)
        entries = self._codec.entries_of([each.fields(span) for each in self._inbox.messages], Batch(job, span, means))
        limited = []
        for index, mean in enumerate(map(on_host, means)):
            bounds = np.zeros_like(mean)
            for values, positions in entries:
                np.maximum.at(bounds, on_host(positions[index]), np.abs(on_host(values[index])))
            bounds *= np.float32(job.rule.limit)
            limited.append(np.clip(mean, -bounds, bounds))
        return limited

    def apply(self, job: Job, span: slice) -> None:
        if job.rule.momentum or not (isinstance(self._codec, Entries) and _has_sparse_kernels(job, span)):
            super().apply(job, span)
        else:
            self._step_at_entries(job, span, [each.fields(span) for each in self._inbox.messages], job.rank)

    def apply_early(self, job: Job) -> None:
        """Takes a part of this rank's payload out of its weights, before the round has arrived."""
        job = replace(job, rule=Rule(0.0, own=job.rule.own_early))
        for span in job.spans:
            if _has_sparse_kernels(job, span):
                self._step_at_entries(job, span, [self._draft.fields(span)], 0)
            else:
                sent = _room(job, span, "drift")
                self._codec.decode(self._draft.fields(span), Batch(job, span, sent), job.rule.own, False)
                outer_step(job, span, sent, sent)

    def _step_at_entries(self, job: Job, span: slice, payloads: Sequence[Fields], own: int) -> None:
        assert isinstance(self._codec, Entries)
        with _flat_weights(job, span, writes=True) as weights:
            values, positions = zip(*self._codec.entries_of(payloads, Batch(job, span, weights)))
            shared, rule = job.kept("shared", span), job.rule
            job.kernels.outer_step_at(values, positions, own, weights, shared, rule.lr, rule.own, rule.limit)


def _has_sparse_kernels(job: Job, span: slice) -> bool:
    return all(array.dtype != FLOAT64 for array in job.sources[span])


class SummedUpdates(UpdateScheme):
    is_steady = True

    def __init__(self, codec: Codec, specs: Sequence[Spec]) -> None:
        super().__init__()
        device, dtype, self._codec = specs[0].device, codec.field_types[0], codec
        self._lengths = [codec.lengths(spec.shape, spec.size)[0] for spec in specs]
        # An even number of halves is a whole number of words. The sum overwrites its buffer, hence a second.
        self._buffer, own = (device.zeros((-(-sum(self._lengths) // 2) * 2,), dtype) for _ in range(2))
        self._shares, self._own = split(self._buffer, self._lengths), split(own, self._lengths)
        self._peaks = split(device.zeros((len(specs),), np.float32), [1] * len(specs))
        self._is_lossless = type(codec) is Dense

    def sent_bytes(self) -> list[int]:
        return [share.nbytes for share in self._shares]

    def encode(self, job: Job) -> Round:
        def encode(span: slice) -> None:
            batch = self.drift(job, span, self._peaks[span], self._own[span] if self._is_lossless else None)
            for shares in [self._shares] if self._is_lossless else [self._shares, self._own]:
                self._codec.encode(batch, [shares[span]])
            self._codec.measure([self._shares[span]], batch, job.world)

        job.each_span(encode)
        return Sum(self._buffer)

    def take(self, job: Job, outcome: Any) -> None:
        self._sums = split(outcome, self._lengths)

    def decode(self, job: Job, span: slice) -> tuple[Arrays, Arrays]:
        means = _room(job, span, "mean")
        self._codec.decode([self._sums[span]], Batch(job, span, means), 1.0, False)
        if self._is_lossless:
            return means, self._own[span]
        sent = _room(job, span, "drift")
        self._codec.decode([self._own[span]], Batch(job, span, sent), float(job.world), False)
        return means, sent


def builtin_scheme(method: Method, specs: Sequence[Spec]) -> UpdateScheme:
    codec = method.codec
    assert codec
    return (SummedUpdates if codec.summable and not isinstance(codec, PowerSGD) else GatheredUpdates)(codec, specs)

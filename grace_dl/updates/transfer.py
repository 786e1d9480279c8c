"""One round's payloads, from their encoding until they are applied. Training may go on between the two."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence
from weakref import WeakKeyDictionary

from grace_dl.engine.agreement import Check
from grace_dl.engine.channel import Channel, Task
from grace_dl.engine.plan import Bucket, Plan, Section
from grace_dl.errors import TransportError
from grace_dl.kernels.arrays import Array, on_host
from grace_dl.kernels.device import Device
from grace_dl.kernels.host import HOST
from grace_dl.methods.job import Job
from grace_dl.methods.rounds import GatherVarying, Round, Rounds
from grace_dl.updates.state import Update

#: For each of the transports' lines, the last thread that started collectives on it.
_senders: WeakKeyDictionary[Any, threading.Thread] = WeakKeyDictionary()


def wait_for_senders(channel: Channel) -> None:
    """Collectives must start in one order on all ranks, so those of a background thread go first."""
    sender = _senders.get(channel.transport.line)
    if sender:
        sender.join()


class _Payload:
    """That of one section. Its scheme has encoded it, and waits for the round's outcome."""

    def __init__(self, section: Section, job: Job) -> None:
        self.job, self.rounds = job, section.scheme.exchange(job)
        self.scheme: Any = getattr(section.scheme, "scheme", section.scheme)
        self.request: Round = next(self.rounds)
        self.outcome: Any = None

    @property
    def nbytes(self) -> int:
        request = self.request
        return sum(each.nbytes for each in (request.pieces if isinstance(request, GatherVarying) else request))

    def travel(self) -> Rounds:
        self.outcome = yield self.request


class _Parcel(NamedTuple):
    bucket: Bucket
    payloads: list[_Payload]


class Transfer:
    """Encoding and sending write no weight, so a round that fails there loses nothing."""

    def __init__(self, channel: Channel, name: str, start_check: Callable[[], Check], timeout: float) -> None:
        self._channel, self._name, self._start_check, self._timeout = channel, name, start_check, timeout
        self._check: Check | None = None
        self._parcels: list[_Parcel] = []
        self._tasks: list[Task] = []
        self._sender: threading.Thread | None = None
        self._failure: BaseException | None = None
        self.has_arrived = False
        #: What the ranks have said in the check.
        self.notes: list[Any] = []

    @property
    def payloads(self) -> Iterator[_Payload]:
        return (payload for parcel in self._parcels for payload in parcel.payloads)

    @property
    def device(self) -> Device:
        return next((payload.job.device for payload in self.payloads), HOST)

    def encode(self, plans: Sequence[Plan], job_of: Callable[[Section], Job], in_background: bool) -> None:
        if not in_background:
            wait_for_senders(self._channel)
            self._check = self._start_check()
        for bucket in (bucket for plan in plans for bucket in plan.buckets):
            self._parcels.append(_Parcel(bucket, [_Payload(section, job_of(section)) for section in bucket.sections]))

    def send(self) -> None:
        """The check must pass first, which takes as long as the slowest rank. A thread can wait for that instead."""
        if self._check:
            self._send(self._check)
            return
        line = self._channel.transport.line
        self._sender = threading.Thread(target=self._send_after, args=[_senders.get(line)], name="grace_dl updates")
        _senders[line] = self._sender
        self._sender.start()

    def _send_after(self, earlier: threading.Thread | None) -> None:
        try:
            if earlier:
                earlier.join()
            self._send(self._start_check())
            self._complete(self._tasks)
        except BaseException as failure:
            self._failure = failure

    def _send(self, check: Check) -> None:
        self.notes = check.require(self._timeout)
        try:
            self._start_payloads()
        except TransportError as failure:
            # Another rank may have ended its script with this round in flight. That matters only if it is waited for.
            self._failure = failure

    def _start_payloads(self) -> None:
        channel, longer = self._channel, []
        for index, (bucket, payloads) in enumerate(self._parcels):
            journeys = [payload.travel() for payload in payloads]
            rounds = journeys[0] if len(journeys) == 1 else bucket.shared_rounds.run(journeys)
            collectives = channel.run(f"{self._name}.{index}", next(rounds), rounds, bucket.sections[0].method.route)
            self._tasks.append(channel.start(f"the exchange of {payloads[0].job.specs[0].name!r}", collectives))
            if len(journeys) > 1 or isinstance(payloads[0].request, GatherVarying):
                longer.append(self._tasks[-1])
        # One rank may wait for this round alone, to save a checkpoint. So none may have a collective left to start.
        self._complete(longer)

    def _complete(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.complete(self._timeout)

    def wait(self) -> None:
        if self._sender:
            self._sender.join()
        if self._failure:
            raise self._failure
        self._complete(self._tasks)
        self.has_arrived = True

    def has_moved(self, weights: Mapping[str, Array]) -> bool:
        """A GPU's recorded launches know the weights by their addresses."""
        for job in (payload.job for payload in self.payloads):
            for spec, source in zip(job.specs, job.sources):
                now = weights[spec.name]
                if type(now) is not type(source) or now.dtype != source.dtype:
                    return True
                if job.device is not HOST and (now.address, now.strides) != (source.address, source.strides):
                    return True
        return False

    def apply_early(self, weights: Mapping[str, Array]) -> None:
        for payload in (payload for payload in self.payloads if payload.job.rule.own_early):
            payload.job.targets = [weights[spec.name] for spec in payload.job.specs]
            payload.scheme.apply_early(payload.job)

    def apply(self, weights: Mapping[str, Array] | None = None) -> None:
        """Without `weights`, to the arrays that were encoded."""
        for payload in self.payloads:
            if weights:
                payload.job.targets = [weights[spec.name] for spec in payload.job.specs]
            with suppress(StopIteration):
                payload.rounds.send(payload.outcome)

    def decoded(self) -> dict[str, Update]:
        """What `apply` would apply, as copies on the host."""
        updates = {}
        for payload in self.payloads:
            job, scheme = payload.job, payload.scheme
            scheme.take(job, payload.outcome)
            for span in job.spans:
                for spec, mean, sent in zip(job.specs[span], *scheme.decode(job, span)):
                    updates[spec.name] = Update(on_host(mean).copy(), on_host(sent).copy(), job.rule)
        return updates

"""Sends a round of updates, holds it while it is in flight, and applies it."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Iterator, NamedTuple

from grace_dl.engine.agreement import Check, complain, digest_of
from grace_dl.engine.plan import Section
from grace_dl.engine.policy import Policy
from grace_dl.engine.session import Session
from grace_dl.errors import GraceError
from grace_dl.kernels.arrays import Array, on_host
from grace_dl.kernels.device import Device
from grace_dl.kernels.host import HOST
from grace_dl.methods.job import Job, Spec
from grace_dl.methods.method import Method
from grace_dl.state.store import StateStore
from grace_dl.updates.alignment import Alignment
from grace_dl.updates.defaults import Situation, rule_for
from grace_dl.updates.interval import Stopwatch
from grace_dl.updates.members import Members
from grace_dl.updates.plans import MakeScheme, Plans, device_for, job_of
from grace_dl.updates.rule import AVERAGE, AVERAGE_STATISTICS, Rule, Schedule
from grace_dl.updates.schemes import outer_step
from grace_dl.updates.state import Update, UpdateState
from grace_dl.updates.transfer import Transfer, wait_for_senders

_CHECK_BYTES = 16


class Order(NamedTuple):
    """What one round is to do."""

    #: What the script is doing, for the ranks' check.
    call: str
    policy: Policy
    store: StateStore
    schedule: Schedule
    #: None for the plain mean.
    situation: Situation | None
    stopwatch: Stopwatch | None = None

    def rule(self, method: Method) -> Rule:
        codec = None if method.users_scheme else method.codec
        return rule_for(self.schedule, codec, self.situation) if self.situation else AVERAGE


class Rounds:
    """It lasts as long as the state and the transport do."""

    def __init__(self, session: Session, state: UpdateState, members: Members, make_scheme: MakeScheme) -> None:
        self._session, self.state, self.members, self._make_scheme = session, state, members, make_scheme
        # Bytes are counted as they are encoded, so that `stats` does not depend on a background thread's progress.
        self.channel, self.name = session.channel.uncounted(), f"{session.registered_name()}.updates"
        self.plans: Plans | None = None
        self._in_flight: Transfer | None = None
        self._must_realign = False

    def alignment(self) -> Alignment:
        wait_for_senders(self.channel)
        return Alignment(self.channel, f"{self.name}.align", self._session.timeout, self.members)

    def complain(self, complaint: GraceError) -> None:
        wait_for_senders(self.channel)
        complain(self.channel, f"{self.name}.check", self.members.specs, complaint, self._session.timeout)

    def run(self, order: Order) -> list[int]:
        """A whole round, which is sent again if a rank had loaded weights. Returns the ranks' counts of steps."""
        transfer = self._send(order, waits=True)
        if _has_restarts(transfer) and self.alignment().realign(self.state):
            transfer = self._send(order._replace(stopwatch=None), waits=True)
        if transfer.device is HOST:
            self._apply(transfer)
        else:
            self._apply_at_once(transfer)
        return [steps for _, steps in transfer.notes]

    def start(self, order: Order) -> None:
        """Leaves a round in flight until `finish`."""
        transfer = self._in_flight = self._send(order, waits=bool(order.stopwatch))
        if any(payload.job.rule.own_early for payload in transfer.payloads):
            with self._writing(transfer.device) as weights:
                transfer.apply_early(weights)

    def finish(self) -> None:
        self._wait()
        if self._must_realign:
            self.unpack()
            self._must_realign = False
            self.alignment().realign(self.state)
        transfer, self._in_flight = self._in_flight, None
        if transfer:
            self._apply(transfer)
        self._apply_waiting()

    def unapplied(self) -> dict[str, Update]:
        """Waits for the round in flight, which takes no call on the other ranks, and decodes it."""
        self._wait()
        return self._in_flight.decoded() if self._in_flight else self.state.waiting

    def unpack(self) -> None:
        """Moves the round in flight into the state, where single tensors can be taken out of it."""
        self.state.waiting, self._in_flight = self.unapplied(), None

    def drop_if_lost(self) -> None:
        if self._in_flight and not self._in_flight.has_arrived and self.channel.transport.is_outdated():
            self._in_flight = None

    def _plans_for(self, order: Order, device: Device) -> Plans:
        members, ledger = self.members, self._session.ledger
        inputs = members.specs, members.statistics, order.policy, device, ledger.rank, ledger.world
        if not (self.plans and self.plans.inputs == inputs):
            # The old plans' buffers go before the new ones come.
            self.plans = None
            self.plans = Plans(inputs, self._make_scheme)
            for table in (table for each in order.store.all() for table in each.by_kind.values()):
                table.update({name: device.adopt(array) for name, array in table.items()})
        return self.plans

    def _send(self, order: Order, waits: bool) -> Transfer:
        session, state, members, ledger = self._session, self.state, self.members, self._session.ledger
        weights = {name: members.model.read(tensor, on_host=False) for name, tensor in members.tensors.items()}
        for spec in (spec for spec in members.specs if weights[spec.name].shape != spec.shape):
            ledger.check(spec.name, weights[spec.name].shape, spec.dtype)
        device = device_for(weights, order.policy, order.store)
        weights = {name: on_host(array) for name, array in weights.items()} if device is HOST else weights
        device.follow_stream()
        state.fit_to(weights, device)
        plans = self._plans_for(order, device)
        state.announced, state.restarted = state.announced | state.restarted, set()
        name = f"{self.name}.{'dense' if order.policy.is_warming_up else 'round'}"
        transfer = Transfer(self.channel, name, partial(Check, *self._check_of(order, plans)), session.timeout)

        def job(section: Section) -> Job:
            rule = AVERAGE_STATISTICS if section.specs[0].name in members.statistics else order.rule(section.method)
            return job_of(section, order.store, rule, state.tables, weights, members.tensors)

        in_background = not waits and device is HOST and self.channel.transport.allows_threads
        with self._interruptible():
            transfer.encode([plans.parameters, plans.statistics], job, in_background)
            with order.stopwatch.waiting() if order.stopwatch else nullcontext():
                transfer.send()
                if waits:
                    transfer.wait()
        for spec in members.specs:
            ledger.steps[spec.name] += 1
        ledger.sent_bytes += _CHECK_BYTES + sum(payload.nbytes for payload in transfer.payloads)
        for name in (name for payload in transfer.payloads for name in payload.scheme.non_finite):
            session.warn_once(
                f"Rank {ledger.rank} has weights that are not finite, so it sends no change for them, and the shared "
                "weights stay finite. Its training has diverged: lower the learning rate, or load a checkpoint.",
                f" One such tensor is {name!r}.",
            )
        return transfer

    def _check_of(self, order: Order, plans: Plans) -> tuple[Any, ...]:
        """Each rank notes whether it has loaded weights, and its count of steps."""
        own = {
            "the call": order.call,
            **order.schedule.settings(),
            "the outer step": list(order.rule(order.policy.main)),
        }
        note = [bool(self.state.announced), self.state.steps]
        description = {
            "settings": {**own, **plans.description["settings"]},
            "tensors": plans.description["tensors"],
            "steps": [self._session.ledger.steps[spec.name] for spec in self.members.specs],
            "note": note,
        }
        return self.channel, f"{self.name}.check", description, plans.digest + digest_of([own, note])

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            self._in_flight = None
            if not isinstance(failure, Exception):
                # Ctrl-C finds each rank at another point.
                self.channel.give_up(f"{type(failure).__name__} in a round", self._session.timeout)
            raise

    def _wait(self) -> None:
        if self._in_flight:
            with self._interruptible():
                self._in_flight.wait()
            self._must_realign = _has_restarts(self._in_flight)

    @contextmanager
    def _beyond_undoing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            self._session.damage = f"{type(failure).__name__}: {failure}"
            raise

    @contextmanager
    def _writing(self, device: Device) -> Iterator[dict[str, Array]]:
        model, tensors = self.members.model, self.members.tensors
        weights = {name: model.open(tensor, on_host=device is HOST) for name, tensor in tensors.items()}
        with self._beyond_undoing():
            yield weights
            for name, tensor in tensors.items():
                model.commit(weights[name], tensor)

    def _apply_at_once(self, transfer: Transfer) -> None:
        """On a GPU, where finding the weights again would take longer than the launches."""
        if _has_restarts(transfer):
            # Realigning has dropped state that recorded launches would write.
            self.state.waiting = transfer.decoded()
            self._apply_waiting()
            return
        with self._beyond_undoing():
            transfer.apply()

    def _apply(self, transfer: Transfer) -> None:
        device = transfer.device
        device.follow_stream()
        with self._writing(device) as weights:
            if transfer.has_moved(weights):
                self.state.waiting = transfer.decoded()
            else:
                transfer.apply(weights)
        self._apply_waiting()

    def _apply_waiting(self) -> None:
        state, whole = self.state, slice(0, 1)
        if state.waiting:
            with self._writing(HOST) as weights:
                state.fit_to(weights, HOST)
                for name, (mean, sent, rule) in state.waiting.items():
                    specs, arrays = [Spec(name, weights[name].shape, mean.dtype, 0)], [weights[name]]
                    outer_step(Job(specs, [whole], arrays, arrays, state.tables, [0], rule=rule), whole, [mean], [sent])
            state.waiting = {}


def _has_restarts(transfer: Transfer) -> bool:
    return any(has_loaded for has_loaded, _ in transfer.notes)

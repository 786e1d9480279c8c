"""The built-in communicators, which exchange whole buckets."""

from __future__ import annotations

import warnings
import weakref
from typing import Any, ClassVar, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from grace_dl.engine import inputs
from grace_dl.engine.communicator import Communicator
from grace_dl.engine.framework import Tensor
from grace_dl.engine.giving_up import SharedTask
from grace_dl.engine.groups import Entry, Flight, Group, Step, complain
from grace_dl.engine.ledger import Ledger
from grace_dl.engine.pairing import Pairing
from grace_dl.engine.parts import defined_by_user
from grace_dl.engine.plain import transfer
from grace_dl.engine.plain_calls import Compressed
from grace_dl.engine.plan import Plan, Recipe
from grace_dl.engine.routes import Router
from grace_dl.engine.skip import Skip
from grace_dl.errors import GraceError, SettingsError
from grace_dl.kernels.arrays import address_of
from grace_dl.methods.catalogue import check_communicator
from grace_dl.methods.job import Spec
from grace_dl.methods.memories import DgcFeedback
from grace_dl.methods.settings import SETTINGS, read_setting

#: Unregistered tensors take turns with this many names for their checks. The names do not depend on the tensor, so
#: ranks that send different ones still meet, and hear of it.
_CHECKS_IN_FLIGHT = 32
_PAYLOAD_CALLS = ("async_send", "wait_receive", "send_receive")
_STEP_CALLS = ("send_step", "receive_step", *_PAYLOAD_CALLS)


class _Ticket(NamedTuple):
    step: Step
    entry: Entry


class _Parcel(NamedTuple):
    """Gradients as one plan has taken them."""

    group: Group
    plan: weakref.ref[Plan]
    entries: dict[int, Entry]
    per_bucket: dict[int, int]


class Bucketed(Communicator):
    route: ClassVar[str]
    skip: Any = None
    warmup_steps: int = 0
    bucket_mb: float = SETTINGS["bucket_mb"].default

    def _set_up(self) -> None:
        super()._set_up()
        self._registered: dict[str, Group] = {}
        self._lone: dict[str, Group] = {}
        self._lone_steps = 0
        self._last_with_check: dict[str, Step] = {}
        self._flight = Flight()
        self._checked_skip = Skip()
        self._warned_of: set[str] = set()
        #: Why a step could not open, while this rank may not wait to tell the others.
        self._untold_complaint: GraceError | None = None

    def __init__(
        self,
        compressor: Any,
        memory: Any,
        world_size: int | None = None,
        *,
        skip: Any = None,
        warmup_steps: int = 0,
        seed: int = Communicator.seed,
        timeout: float = Communicator.timeout,
        bucket_mb: float = bucket_mb,
    ) -> None:
        super().__init__(compressor, memory, world_size)
        self.skip, self.warmup_steps = skip, read_setting("warmup_steps", warmup_steps)
        self.seed, self.timeout = read_setting("seed", seed), read_setting("timeout", timeout)
        self.bucket_mb = read_setting("bucket_mb", bucket_mb)
        self._recipe(self._pair(), 0)

    def bind(self, upstream: Any, framework: str | None = None, **options: Any) -> None:
        before = self._bound
        super().bind(upstream, framework, **options)
        if self._bound is not before:
            for group in [*self._registered.values(), *self._lone.values()]:
                group.name = ""
            self._lone_steps = 0
        transport = self._router().transport
        if self.route == "alltoall" and not transport.has_alltoall:
            raise SettingsError(f"This {transport.name} has no alltoall. Use the communicator 'allgather'.")

    def step(self, tensor: Tensor, name: str) -> Tensor:
        if self._overrides(*_STEP_CALLS):
            return super().step(tensor, name)
        with self._flight.guard(harmless=(GraceError,)):
            ticket = self._send(None, tensor, name, in_place=False)
            self._flight.finish(lambda step: step is ticket.step)
        return self._receive(ticket)

    def step_all(self, named_tensors: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
        named = inputs.pairs_of(named_tensors)
        if not named or self._overrides(*_STEP_CALLS):
            return super().step_all(named)
        sources = [inputs.locate(self.framework, tensor, name) for name, tensor in named]
        group = self._registered.get(named[0][0])
        if group is None or list(group.index) != [name for name, _ in named]:
            self.register(named)
            group = self._registered[named[0][0]]
        for (name, _), source in zip(named, sources):
            group.check_entry(name, source)
        pairs = reversed(list(zip(named, sources)))
        with self._flight.guard(harmless=(GraceError,)):
            tickets = [self._send(group, tensor, name, False, source) for (name, tensor), source in pairs]
            return [self._receive(ticket) for ticket in reversed(tickets)]

    @property
    def checks_ranks(self) -> bool:
        """Whether a step starts with the check that the ranks agree. It does not if a subclass takes over the step."""
        return not self._overrides(*_STEP_CALLS)

    def start_check(self, tensor: Tensor, name: str, seconds: float | None) -> bool:
        """Starts the check of the step in which a registered tensor is about to be sent, unless it is under way.

        Says whether it has passed within `seconds`, after which `send_step` never waits. With None it waits for the
        outcome, and raises if the ranks disagree.
        """
        group = self._registered[name]
        if not group.step:
            group.check_entry(name, inputs.locate(self.framework, tensor, name))
        try:
            step = group.step or self._open(group, None, may_wait=seconds is None)
        except GraceError as complaint:
            if seconds is None:
                raise
            self._untold_complaint = complaint
            return False
        assert step.exchange
        with self._flight.guard():
            if seconds is not None:
                return step.exchange.check.passes_within(seconds, step.timeout)
            step.exchange.check.require(step.timeout)
        return True

    def send_step(self, tensor: Tensor, name: str) -> tuple[Any, Any]:
        group = self._registered.get(name)
        if not (group and group.step) and self._overrides(*_PAYLOAD_CALLS):
            if self.warmup_steps or Skip.read(self.skip) != Skip():
                self._warn_once(
                    f"{type(self).__name__} sends the payloads itself, so skip and warmup_steps are not used."
                )
            return super().send_step(tensor, name)
        return self._send(group, tensor, name, in_place=True), None

    def parcel_of(self, sent: Mapping[str, tuple[Any, Any]]) -> _Parcel | None:
        """Takes what `send_step` has just returned for registered tensors that will hold the next gradients too.

        Gives what `send_again` needs, or None if their results do not go straight into them.
        """
        tickets = {name: ticket for name, (ticket, _) in sent.items()}
        step = next(iter(tickets.values())).step
        for its_step, (tensor, source, target) in tickets.values():
            is_copy = source.size and self.framework.extent(tensor, source)[0] != address_of(source)
            if its_step is not step or source is not target or is_copy:
                return None
        entries, plan = {step.group.index[name]: each.entry for name, each in tickets.items()}, step.exchange.plan
        return _Parcel(step.group, weakref.ref(plan), entries, plan.count_by_bucket(entries))

    def send_again(self, parcel: _Parcel) -> tuple[Any, Any] | None:
        """After `start_check`, sends a parcel's tensors with no work for each. One `receive_step` then fills them all.

        Returns None, and sends nothing, if the plan has changed.
        """
        step = parcel.group.step
        if not (step and step.exchange and step.exchange.plan is parcel.plan()):
            return None
        step.exchange.plan.device.follow_stream()
        self._flight.add(step, parcel.entries, parcel.per_bucket)
        return _Ticket(step, next(iter(parcel.entries.values()))), None

    def receive_step(self, handles: Any, ctx: Any) -> Tensor:
        return self._receive(handles) if isinstance(handles, _Ticket) else super().receive_step(handles, ctx)

    def wait_receive(self, handles: Any, ctx: Any) -> Tensor:
        tensors, name = handles
        if self._overrides("send_receive"):
            return self._send_receive(tensors, name, ctx)
        return Bucketed.send_receive(self, tensors, name, ctx)

    def send_receive(self, tensors: Sequence[Tensor], name: str, ctx: Any) -> Tensor:
        if self.route == "alltoall":
            raise SettingsError("alltoall compresses slices, so it has no payload to send. Subclass Allgather instead.")
        like, results = tensors[0] if tensors else None, []
        compressed = Compressed(tensors, ctx, self._ledger.shapes.get(name), like)
        rounds = transfer(self._pair(), self.route, [compressed], [True], lambda _, result: results.append(result))
        # send_step has counted the payload.
        router = Router(self._router().transport, Ledger())
        steps = router.run(f"{self._prefix()}.direct", rounds, self.route)
        SharedTask(f"the exchange of {name!r}", steps, router.transport).complete(self._seconds())
        return self.framework.to_tensor(np.asarray(results[0]), like)

    def _overrides(self, *calls: str) -> bool:
        # The nearest class of ours: a front end's may differ from this one in its signatures.
        stock = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("grace_dl."))
        return defined_by_user(self, stock, calls)

    def _register(self, specs: list[Spec]) -> None:
        replaced = [self._registered[spec.name] for spec in specs if spec.name in self._registered]
        if any(group.step for group in replaced):
            raise GraceError(
                "Tensors cannot be registered while their exchange is under way. Receive them first. "
                "If that step was interrupted, build a new grace object."
            )
        # Ranks that differ in what they register must still meet under one name, to hear of it.
        name = replaced[0].name if replaced else self._new_name() if self._bound else ""
        self._registered = {key: group for key, group in self._registered.items() if group not in replaced}
        self._registered.update(dict.fromkeys((spec.name for spec in specs), Group(specs, name)))

    def _new_name(self) -> str:
        return f"grace{self._router().transport.new_channel()}"

    def _has_groups(self) -> bool:
        return bool(self._registered)

    def _require_rest(self, call: str) -> None:
        self._flight.require_intact()
        if self._flight.steps:
            raise GraceError(
                f"{call} was called while gradients were being exchanged. Call it after the optimizer's step. "
                "If that step was interrupted, build a new grace object."
            )

    def _after_loading(self) -> None:
        self._flight.damage = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._flight.steps:
            self._require_rest("load_state_dict()")
        super().load_state_dict(state)

    def _recipe(self, pairing: Pairing, steps: int) -> Recipe:
        culprit = pairing.labels["compressor"]
        if pairing.codec:
            check_communicator(type(pairing.codec), self.route)
        if self.route == "allreduce" and not getattr(self.compressor, "tensors_size_are_same", True):
            raise SettingsError(f"allreduce cannot carry {culprit}: its payloads differ in size. Use Allgather.")
        if self.route == "alltoall" and isinstance(pairing.feedback, DgcFeedback):
            raise SettingsError(
                "alltoall cannot carry the dgc memory, whose momentum would be cleared for entries that the second "
                "compression drops. Use the communicator 'allgather', or the memory 'residual'."
            )
        warmup_steps, ledger = read_setting("warmup_steps", self.warmup_steps), self._ledger
        return Recipe(
            *(culprit, pairing.labels["memory"], pairing.codec, pairing.feedback, pairing.fused, self.route),
            *(Skip.read(self.skip), warmup_steps, steps < warmup_steps, read_setting("bucket_mb", self.bucket_mb)),
            *(ledger.seed, ledger.rank, ledger.world),
        )

    def _send(self, group: Group | None, tensor: Tensor, name: str, in_place: bool, source: Any = None) -> _Ticket:
        source = inputs.locate(self.framework, tensor, name) if source is None else source
        flight, shared = self._flight, False
        if in_place and source.size:
            others = flight.extents.claim(name, *self.framework.extent(tensor, source))
            shared = bool(others) and flight.check_sharing(name, others)
        if group:
            group.check_entry(name, source)
            step = group.step or self._open(group, None)
        else:
            step = self._open_lone(name, source)
        try:
            entry = step.entry(tensor, name, source, in_place)
            entry = step.copy_of(entry) if shared else entry
        except BaseException as failure:  # A GPU has no room for the result.
            flight.drop(failure)
            raise
        flight.add(step, {step.group.index[name]: entry})
        return _Ticket(step, entry)

    def _open_lone(self, name: str, source: np.ndarray) -> Step:
        if not isinstance(name, str):
            raise SettingsError(f"A tensor's name must be a string that stays the same each step, not {name!r}.")
        for other in (self._lone.get(name), self._registered.get(name)):
            if other and other.step:
                raise GraceError(f"{name!r} was sent again before its result had been received.")
        check = f"{self._prefix()}.check{self._lone_steps % _CHECKS_IN_FLIGHT}"
        self._lone_steps += 1
        earlier = self._last_with_check.get(check)
        if earlier and earlier.exchange:
            with self._flight.guard():
                earlier.exchange.start_the_rest()
        group = self._lone.get(name)
        if name not in self._ledger.met:
            self._claim_saved_state({name: source.shape})
        if group is None or group.specs[0][1:3] != (source.shape, source.dtype):
            group = Group([Spec(name, source.shape, source.dtype, 0)], "")
        group.check_entry(name, source)
        step = self._last_with_check[check] = self._open(group, check)
        self._lone[name] = group
        return step

    def _open(self, group: Group, lone_check: str | None, may_wait: bool = True) -> Step:
        router, ledger, timeout = self._router(), self._ledger, self._seconds()
        if not lone_check:
            group.name = group.name or self._new_name()
        check = lone_check or f"{group.name}.check"
        untold, self._untold_complaint = self._untold_complaint, None
        try:
            if untold:
                raise untold
            self._flight.require_intact()
            pairing = self._begin()
            self._check_job(pairing)
            recipe = self._recipe(pairing, max(ledger.steps.get(spec.name, 0) for spec in group.specs))
            if lone_check:
                group.name = f"{self._prefix()}.{ledger.enter(*group.specs[0][:3]).place}"
        except GraceError as complaint:
            if may_wait and not self._flight.damage:
                complain(router, check, group.specs, complaint, timeout)
            raise
        # Of unregistered tensors, all have been seen once a name comes round again.
        if not lone_check or group.specs[0].name in self._lone:
            self._warn_of_idle_rules(recipe.skip)
            ledger.unclaimed.warn_of_a_new_name()
        step = Step(group, recipe, pairing, router, check, timeout)
        self._flight.open(step)
        return step

    def _warn_of_idle_rules(self, skip: Skip) -> None:
        if skip != self._checked_skip:
            self._checked_skip, shapes = skip, self._ledger.shapes
            for complaint in skip.complaints(shapes):
                self._warn_once(complaint, f" Their names are such as {', '.join(map(repr, list(shapes)[:3]))}.")

    def _warn_once(self, message: str, details: str = "") -> None:
        if message not in self._warned_of:
            self._warned_of.add(message)
            warnings.warn(message + details, stacklevel=2)

    def _receive(self, ticket: _Ticket) -> Tensor:
        step, entry = ticket
        if step.exchange:
            lone = step.group is self._lone.get(step.group.specs[0].name)
            self._flight.finish(
                lambda other: other is step or (lone and other.group.specs[0].name not in self._registered)
            )
        if step.failure:
            raise GraceError(f"This gradient's exchange failed: {step.failure}") from step.failure
        if entry.target is entry.source:
            return self.framework.write_back(entry.target, entry.tensor)
        return self.framework.to_tensor(entry.target, entry.tensor)


class Allreduce(Bucketed):
    """Adds the ranks' payloads up."""

    route = "allreduce"


class Allgather(Bucketed):
    """Gives every rank all payloads."""

    route = "allgather"


class Broadcast(Bucketed):
    """As `Allgather`, by one broadcast from each rank."""

    route = "broadcast"

    def __init__(
        self, compressor: Any, memory: Any, world_size: int | None = None, rank: int | None = None, **settings: Any
    ) -> None:
        super().__init__(compressor, memory, world_size, **settings)
        self.rank = rank

    def _check_job(self, pairing: Pairing) -> None:
        super()._check_job(pairing)
        if getattr(self, "rank", None) not in (None, self._ledger.rank):
            raise SettingsError(f"rank={self.rank} was given, but this is rank {self._ledger.rank}. Leave it out.")


class AllToAll(Bucketed):
    """Has each rank reduce one slice of every tensor, so that its traffic does not grow with the number of ranks."""

    route = "alltoall"


COMMUNICATORS = {kind.route: kind for kind in (Allreduce, Allgather, Broadcast, AllToAll)}

"""The tensors that are exchanged together, and their exchanges in flight."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from grace_dl.engine.exchange import Check, Exchange, complete
from grace_dl.engine.framework import Framework, Tensor, warn_of_copies
from grace_dl.engine.giving_up import give_up
from grace_dl.engine.handover import Handover
from grace_dl.engine.pairing import Pairing
from grace_dl.engine.plain import Plain, PlainSliced
from grace_dl.engine.plan import Bucket, Plan, Recipe, describe_tensors
from grace_dl.engine.routes import Router
from grace_dl.engine.self_check import fault_of
from grace_dl.engine.shared_memory import Extents
from grace_dl.engine.threads import mapper
from grace_dl.errors import GraceError
from grace_dl.kernels.arrays import Array, DeviceArray, on_host, overlaps_itself, place_of
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import name_of
from grace_dl.kernels.host import HOST
from grace_dl.methods.job import Job, Spec
from grace_dl.methods.schemes.summed import SummedInPlace


class Entry(NamedTuple):
    tensor: Tensor
    source: Array
    target: Array


class Group:
    """Registered tensors, or one that never was. `name` starts the names of its collectives."""

    def __init__(self, specs: Sequence[Spec], name: str) -> None:
        self.specs, self.name = list(specs), name
        self.index = {spec.name: index for index, spec in enumerate(specs)}
        self.step: Step | None = None
        self._plan: Plan | None = None
        self._pairing: Pairing
        #: Where the latest gradient lay, and whether one step's have ever lain in several places.
        self.place: Any = None
        self.scattered = False

    def plan_for(self, recipe: Recipe, pairing: Pairing, device: Device = HOST) -> Plan:
        self._pairing, places = pairing, pairing.ledger.places
        if any(spec.place != places[spec.name] for spec in self.specs):
            self.specs, self._plan = [spec._replace(place=places[spec.name]) for spec in self.specs], None
        if self._plan is None or self._plan.recipe != recipe or self._plan.device is not device:
            # The old plan's buffers go before the new one's come.
            self._plan = None
            scheme = _plain_scheme(recipe)(lambda: self._pairing, recipe.communicator)
            self._plan = Plan(recipe, self.specs, scheme, device)
        return self._plan

    def check_entry(self, name: str, source: Array) -> None:
        spec = self.specs[self.index[name]]
        if (source.shape, source.dtype) != (spec.shape, spec.dtype):
            raise GraceError(
                f"{name!r} is {name_of(source.dtype)} of shape {source.shape}, but was registered as "
                f"{name_of(spec.dtype)} of shape {spec.shape}. After changing a model, build a new grace object."
            )
        self.place = source.place if type(source) is DeviceArray else None


def _plain_scheme(recipe: Recipe) -> type[Plain]:
    return PlainSliced if recipe.communicator == "alltoall" else Plain


def _device_for(group: Group, recipe: Recipe, framework: Framework, router: Router) -> Device:
    if group.place is None or group.scattered:
        return HOST
    if not recipe.fused:
        obstacle = "A compressor or memory with methods of your own is served from the CPU"
    else:
        obstacle = fault_of(recipe, group.place, framework.device)
    if obstacle:
        warn_of_copies(obstacle)
        return HOST
    return router.device_at(group.place, framework.device)


class Step:
    """A group's exchange, and what it does to the grace object when it ends or fails."""

    def __init__(
        self, group: Group, recipe: Recipe, pairing: Pairing, router: Router, check: str, timeout: float
    ) -> None:
        self._device = _device_for(group, recipe, pairing.framework, router)
        plan, ledger = group.plan_for(recipe, pairing, self._device), pairing.ledger
        self.group, self.timeout, self._pairing, self._transport = group, timeout, pairing, router.transport
        self.failure: BaseException | None = None
        self._steps = [ledger.steps[spec.name] for spec in plan.specs]
        self._scale, self._state = ledger.scale, pairing.fused_state()
        self._handover = Handover.if_needed(pairing, plan.specs, plan.unread)
        self._undo = plan.residence.begin(self._state, self._scale != 1)
        self._first: tuple[str, Any] | None = None
        self._results: dict[str, Array] = {}
        self._map = mapper(pairing.framework.threads())
        self._names = (
            []
            if recipe.fused
            else [name for spec in plan.specs for name in _plain_scheme(recipe).names(spec, recipe.world)]
        )
        self._remembered = pairing.remember(self._names) if self._names else {}
        description = {**plan.description, "steps": self._steps, "complaint": ""}
        checking = Check(router, check, description, plan.digest)
        self.exchange: Exchange | None = Exchange(plan, router, group.name, checking, self._job, timeout)

    def entry(self, tensor: Tensor, name: str, source: Array, in_place: bool) -> Entry:
        """A gradient as the plan's device sees it, and where its result goes."""
        device, place = self._device, place_of(source)
        first, first_place = self._first = self._first or (name, place)
        if place != first_place and not self.group.scattered:
            self.group.scattered = True
            warn_of_copies(
                f"{first!r} lies on {first_place or 'cpu'} and {name!r} on {place or 'cpu'}, and a model on several "
                "devices is compressed on the CPU"
            )
        if device is HOST:
            source = source if place is None else self._pairing.framework.to_array(tensor)
            writable = in_place and source.flags.writeable
            return Entry(
                tensor, source, source if writable else self._pairing.framework.empty(source.shape, source.dtype)
            )
        device.follow_stream()
        if not (in_place or self._results):
            # All at once, so that memory cannot run out between two buckets.
            self._results = {spec.name: device.empty(spec.shape, spec.dtype) for spec in self.group.specs}
        if place != device.place:
            source = device.adopt(source)
        elif in_place and source.owner is tensor:
            if not (source.strides and overlaps_itself(source.shape, source.strides)):
                return Entry(tensor, source, source)
        return Entry(tensor, source, self._results[name] if self._results else device.empty(source.shape, source.dtype))

    def copy_of(self, entry: Entry) -> Entry:
        """The same gradient, which is then neither read nor written again."""
        device, source = self._device, entry.source
        empty = self._pairing.framework.empty if device is HOST else device.empty
        return Entry(entry.tensor, device.adopt(on_host(source).copy()), empty(source.shape, source.dtype))

    def has_taken(self, name: str) -> bool:
        return bool(self.exchange and self.group.index.get(name) in self.exchange.entries)

    def sums_in_place(self, name: str) -> bool:
        """Whether a tensor that has been sent is overwritten before its result is asked for."""
        assert self.exchange
        plan, index = self.exchange.plan, self.group.index[name]
        entry, scheme = self.exchange.entries[index], plan.buckets[plan.bucket_of[index]].scheme
        return isinstance(scheme, SummedInPlace) and entry.source is entry.target

    def _job(self, bucket: Bucket, entries: Sequence[Entry]) -> Job:
        ledger = self._pairing.ledger
        tensors, sources, targets = map(list, zip(*entries))
        if self._handover:
            sources = [self._handover.with_unsent(spec, each, self._scale) for spec, each in zip(bucket.specs, sources)]
        steps = [self._steps[member] for member in bucket.members]
        place = ledger.seed, ledger.rank, ledger.world, self._scale
        work = bucket.specs, bucket.spans, sources, targets, self._state, steps
        return Job(*work, *place, tensors, self._map, kernels=self._device.kernels)

    def _close(self) -> None:
        # Whoever still holds this step must not keep its gradients alive.
        self.exchange, self.group.step, self._remembered = None, None, {}
        self._undo, self._handover, self._results = None, None, {}

    def succeed(self) -> None:
        assert self.exchange
        ledger = self._pairing.ledger
        for spec in self.exchange.plan.specs:
            ledger.steps[spec.name] += 1
        ledger.dense_bytes += self.exchange.plan.dense_bytes
        if self._handover:
            self._handover.forget_what_was_sent()
        self.exchange.plan.residence.settle(self._state)
        self._close()

    def fail(self, failure: BaseException) -> bool:
        """Says whether the state is as it was before the step."""
        exchange, intact = self.exchange, True
        if exchange:
            self.failure = failure
            if not isinstance(failure, Exception):
                # Ctrl-C finds each rank at another point.
                give_up(self._transport, f"{type(failure).__name__} in a step", self.timeout)
            self._pairing.ledger.steps.update(zip((spec.name for spec in exchange.plan.specs), self._steps))
            if self._names:
                self._pairing.restore(self._names, self._remembered)
            elif self._undo:
                self._undo.apply()
            else:
                intact = not (exchange.touched_state and self._pairing.keeps_state)
            self._close()
            exchange.abandon()
        return intact


def complain(router: Router, check: str, specs: Sequence[Spec], complaint: GraceError, timeout: float) -> None:
    """Takes part in a step's check with no plan, so that the other ranks hear why instead of waiting."""
    description = {"settings": {}, "tensors": describe_tensors(specs), "steps": [], "complaint": str(complaint)}
    Check(router, check, description).require(timeout)


class Flight:
    """The steps that are under way. After a failure that left memory half updated, it refuses to go on."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.damage: str | None = None
        self.extents = Extents()

    @contextmanager
    def guard(self, harmless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            if not isinstance(failure, harmless):
                self.drop(failure)
            raise

    def check_sharing(self, name: str, others: Sequence[str]) -> bool:
        """Takes the gradients that lie where this one does, and says whether any is in flight."""
        sent = [(step, other) for other in others for step in self.steps if step.has_taken(other)]
        for step, other in sent:
            if step.sums_in_place(other):
                raise GraceError(
                    f"{name!r} shares memory with {other!r}, which is being summed where it lies. Send a copy of "
                    "one of them, made before either is sent."
                )
        return bool(sent)

    def open(self, step: Step) -> None:
        self.steps.append(step)
        step.group.step = step

    def drop(self, failure: BaseException) -> None:
        steps, self.steps, self.extents = self.steps, [], Extents()
        if not all([step.fail(failure) for step in steps]):
            self.damage = f"{type(failure).__name__}: {failure}"

    def require_intact(self) -> None:
        if self.damage:
            raise GraceError(
                f"An earlier step failed halfway, so this object's memory cannot be trusted ({self.damage}). "
                "Load a checkpoint into it, or build a new one."
            )

    def add(self, step: Step, entries: Mapping[int, Entry], per_bucket: Mapping[int, int] | None = None) -> None:
        assert step.exchange
        if step.exchange.add(entries, per_bucket):
            with self.guard():
                step.exchange.start_what_is_ready()

    def finish(self, wanted: Callable[[Step], Any]) -> None:
        steps = [step for step in self.steps if wanted(step)]
        exchanges = [step.exchange for step in steps if step.exchange]
        for exchange in exchanges:
            exchange.require_complete()
        with self.guard():
            complete([task for exchange in exchanges for task in exchange.start_the_rest()], steps[0].timeout)
            for step in steps:
                step.succeed()
            self.steps = [step for step in self.steps if step.exchange]
        self.extents = self.extents.only(self._has_taken) if self.steps else Extents()

    def _has_taken(self, name: str) -> bool:
        return any(step.has_taken(name) for step in self.steps)

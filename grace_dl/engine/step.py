"""One exchange of one group of tensors: the check that the ranks agree, then each bucket's rounds."""

from __future__ import annotations

from contextlib import suppress
from operator import is_
from typing import Any, Mapping, NamedTuple, Sequence

from grace_dl.engine import self_check
from grace_dl.engine.agreement import Check
from grace_dl.engine.channel import Channel, Task
from grace_dl.engine.plan import Plan, Section, is_summed_alone
from grace_dl.engine.policy import Policy
from grace_dl.engine.threads import MOST_THREADS, mapper
from grace_dl.errors import GraceError
from grace_dl.framework import Tensor, warn_of_copies
from grace_dl.kernels.arrays import Array, DeviceArray, on_host, overlaps_itself, place_of
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import name_of
from grace_dl.kernels.host import HOST
from grace_dl.methods.job import Job, Spec
from grace_dl.state.store import SavePoint, StateStore
from grace_dl.state.unsent import Handover

_SECONDS_TO_DRAIN = 2.0


def sent_twice(name: str) -> GraceError:
    return GraceError(
        f"{name!r} was sent again before its result had been received. Finish one step before you start the next. If "
        "that step was interrupted, build a new grace object."
    )


class Entry(NamedTuple):
    """A gradient, its values as the plan's device sees them, and where its result goes."""

    tensor: Tensor
    source: Array
    target: Array


class Group:
    """Tensors that were registered together, or one that never was. `name` starts the names of its collectives."""

    def __init__(self, specs: Sequence[Spec], name: str) -> None:
        self.specs, self.name = list(specs), name
        self.index = {spec.name: index for index, spec in enumerate(specs)}
        self.step: Step | None = None
        self.plan: Plan | None = None
        #: Where the latest gradient lay, and whether one step's have ever lain in several places.
        self.place: Any = None
        self.is_scattered = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own plan, since the copies of a buffer and of its views would no longer share memory."""
        return {**vars(self), "plan": None}

    def check_entry(self, name: str, source: Array) -> None:
        spec = self.specs[self.index[name]]
        if (source.shape, source.dtype) != (spec.shape, spec.dtype):
            raise GraceError(
                f"{name!r} is {name_of(source.dtype)} of shape {source.shape}, but was registered as "
                f"{name_of(spec.dtype)} of shape {spec.shape}. After changing a model, build a new grace object."
            )
        self.place = source.place if type(source) is DeviceArray else None

    def plan_for(self, policy: Policy, store: StateStore) -> Plan:
        ledger = store.ledger
        inputs = policy, self._device_for(policy, store), ledger.rank, ledger.world
        if any(spec.number != ledger.numbers[spec.name] for spec in self.specs):
            self.specs, self.plan = [spec._replace(number=ledger.numbers[spec.name]) for spec in self.specs], None
        if self.plan is None or self.plan.inputs != inputs:
            # The old plan's buffers go before the new one's come.
            self.plan = None
            self.plan = Plan(self.specs, *inputs)
        return self.plan

    def _device_for(self, policy: Policy, store: StateStore) -> Device:
        if self.place is None or self.is_scattered:
            return HOST
        for method in policy.methods:
            obstacle = self_check.fault_of(method, self.place, store.framework.device)
            if obstacle:
                warn_of_copies(obstacle)
                return HOST
        return store.devices[self.place]


class Step:
    """No state is touched until the check has passed, so ranks that disagree lose nothing."""

    def __init__(
        self, group: Group, policy: Policy, store: StateStore, channel: Channel, check_name: str, timeout: float
    ) -> None:
        self.group, self.timeout, self._store, self._channel = group, timeout, store, channel
        plan = self.plan = group.plan_for(policy, store)
        self.is_open = True
        self.failure: BaseException | None = None
        self._steps, self._scale = list(map(store.ledger.steps.__getitem__, plan.names)), store.ledger.scale
        handovers = [Handover.if_needed(each, plan.specs, plan.unread[each.method.layer]) for each in store.all()]
        self._handovers = list(filter(None, handovers))
        self._tables = [
            table for each in store.all() if not each.method.users_scheme for table in each.by_kind.values()
        ]
        self._is_backed_up = False
        self._save_point = self._prepare_state()
        self._entries: dict[int, Entry] = {}
        self._first: tuple[str, Any] | None = None
        self._results: dict[str, Array] = {}
        self._awaited = [len(bucket.members) for bucket in plan.buckets]
        self._full: list[int] = []
        self._tasks: dict[int, Task] = {}
        self._has_touched_state = False
        self._threads = min(store.framework.threads(), MOST_THREADS)
        self.check = Check(channel, check_name, {**plan.description, "steps": self._steps}, plan.digest)

    def _footprint(self) -> tuple[bool, list[Any]]:
        """While it stays the same, a step on a GPU allocates nothing, unless its payloads vary in size."""
        tables = self._tables if self.plan.device is not HOST else []
        return self._scale != 1, [entry for table in tables for entry in map(table.get, self.plan.names)]

    def _prepare_state(self) -> SavePoint | None:
        """Brings the state to the plan's device. If a GPU may run out of memory in this step, saves its part first."""
        plan, (is_scaled, entries) = self.plan, self._footprint()
        was_scaled, before = plan.settled or (None, [])
        is_settled = was_scaled == is_scaled and len(before) == len(entries) and all(map(is_, before, entries))
        if plan.has_varying_sizes or not is_settled:
            plan.settled, self._is_backed_up = None, plan.device is not HOST
        # Users' parts replace their entries, so saving those takes no copy.
        is_needed = self._is_backed_up or any(each.method.users_scheme for each in self._store.all())
        point = self._store.save_point(plan.names, DeviceArray if self._is_backed_up else ()) if is_needed else None
        if plan.settled is None:
            adopt = plan.device.adopt
            moved = [{name: adopt(table[name]) for name in plan.names if name in table} for table in self._tables]
            for table, entries_there in zip(self._tables, moved):
                table.update(entries_there)
        return point

    def entry(self, tensor: Tensor, name: str, source: Array, in_place: bool) -> Entry:
        device, place, framework = self.plan.device, place_of(source), self._store.framework
        first, first_place = self._first = self._first or (name, place)
        if place != first_place and not self.group.is_scattered:
            self.group.is_scattered = True
            warn_of_copies(
                f"{first!r} is on {first_place or 'cpu'} and {name!r} on {place or 'cpu'}, and a model on several "
                "devices is compressed on the CPU"
            )
        if device is HOST:
            source = source if place is None else framework.to_array(tensor)
            writable = in_place and source.flags.writeable
            return Entry(tensor, source, source if writable else framework.empty(source.shape, source.dtype))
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
        device, source = self.plan.device, entry.source
        empty = self._store.framework.empty if device is HOST else device.empty
        return Entry(entry.tensor, device.adopt(on_host(source).copy()), empty(source.shape, source.dtype))

    def has_taken(self, name: str) -> bool:
        return self.group.index.get(name) in self._entries

    def sums_in_place(self, name: str) -> bool:
        """Whether a tensor that has been sent is overwritten before its result is asked for."""
        index = self.group.index[name]
        _, source, target = self._entries[index]
        return source is target and is_summed_alone(self.plan.methods[index], self.plan.specs[index])

    @property
    def has_full_buckets(self) -> bool:
        """Whether any are waiting to start."""
        return bool(self._full)

    def add(self, name: str, entry: Entry) -> None:
        index = self.group.index[name]
        if index in self._entries:
            raise sent_twice(name)
        self._entries[index] = entry
        bucket = self.plan.bucket_of.get(index)
        if bucket is not None:
            self._awaited[bucket] -= 1
            if not self._awaited[bucket]:
                self._full.append(bucket)

    def add_all(self, entries: Mapping[int, Entry], per_bucket: Mapping[int, int]) -> None:
        """As `add`, for entries by their indices, of which each bucket gets so many."""
        if not self._entries.keys().isdisjoint(entries):
            raise sent_twice(self.plan.names[min(self._entries.keys() & entries.keys())])
        self._entries.update(entries)
        for bucket, count in per_bucket.items():
            self._awaited[bucket] -= count
            if not self._awaited[bucket]:
                self._full.append(bucket)

    def start_full_buckets(self) -> None:
        """Each encodes its gradients, and starts its first collective."""
        channel, ordered = self._channel, self._channel.transport.ordered
        while self._full:
            index = len(self._tasks) if ordered else self._full[0]
            # Where collectives are matched by order, they must start at the same point of the program on every rank,
            # whatever else shares the transport. So there the check is waited for.
            if index not in self._full or not self.check.passed(self.timeout, wait=ordered):
                return
            self._full.remove(index)
            _, sections, shared_rounds = self.plan.buckets[index]
            schemes = [section.scheme.exchange(self._job(section)) for section in sections]
            self._has_touched_state, first = True, sections[0]
            rounds = schemes[0] if len(schemes) == 1 else shared_rounds.run(schemes)
            payload = next(rounds)
            collectives = channel.run(f"{self.group.name}.{index}", payload, rounds, first.method.route)
            self._tasks[index] = channel.start(f"the exchange of {first.specs[0].name!r}", collectives)

    def _job(self, section: Section) -> Job:
        store = self._store.layers.get(section.method.layer, self._store)
        tensors, sources, targets = map(list, zip(*map(self._entries.__getitem__, section.members)))
        for handover in self._handovers:
            sources = [handover.with_unsent(spec, each, self._scale) for spec, each in zip(section.specs, sources)]
        return Job(
            section.specs,
            section.spans_for(sources, self._threads),
            sources,
            targets,
            store.by_kind,
            steps=list(map(self._steps.__getitem__, section.members)),
            seed=store.ledger.seed,
            rank=store.ledger.rank,
            world=store.ledger.world,
            scale=self._scale,
            originals=tensors,
            store=store,
            gauge=section.gauge(store.ledger),
            map=mapper(self._threads),
        )

    def poll(self) -> bool:
        """Does what needs no waiting. Says whether no collective that has been started is still under way."""
        self.start_full_buckets()
        # Where collectives are matched by order, when one starts must not depend on how soon another has ended.
        for task in () if self._channel.transport.ordered else self._tasks.values():
            while not task.is_finished and task.can_advance():
                task.advance(self.timeout)
        return self.check.passed(self.timeout, wait=False) and all(map(Task.can_advance, self._tasks.values()))

    def require_complete(self) -> None:
        if len(self._entries) < len(self.plan.names):
            missing = [name for index, name in enumerate(self.plan.names) if index not in self._entries]
            raise GraceError(
                f"A result was asked for before {len(missing)} registered tensors had been sent, such as "
                f"{missing[0]!r}. Send every registered tensor in each step, as zeros if it has no gradient."
            )

    def start_the_rest(self) -> list[Task]:
        """All its tasks, in an order that every rank shares."""
        self.check.require(self.timeout)
        self.start_full_buckets()
        return [self._tasks[index] for index in sorted(self._tasks)]

    def succeed(self) -> None:
        ledger = self._store.ledger
        for name in self.plan.names:
            ledger.steps[name] += 1
        ledger.dense_bytes += self.plan.dense_bytes
        for handover in self._handovers:
            handover.forget_what_was_sent()
        self.plan.settled = self.plan.settled or self._footprint()
        self._close()

    def fail(self, failure: BaseException) -> bool:
        """Says whether the state is as it was before the step."""
        if not self.is_open:
            return True
        self.failure, tasks, methods = failure, self._tasks.values(), [each.method for each in self._store.all()]
        if not isinstance(failure, Exception):
            # Ctrl-C finds each rank at another point.
            self._channel.give_up(f"{type(failure).__name__} in a step", self.timeout)
        self._store.ledger.steps.update(zip(self.plan.names, self._steps))
        if self._save_point:
            self._save_point.restore()
        self._close()
        for task in tasks:
            with suppress(GraceError):
                task.abandon(_SECONDS_TO_DRAIN / len(tasks))
        is_overwritten = self._has_touched_state and any(each.keeps_state and not each.users_scheme for each in methods)
        return self._is_backed_up or not is_overwritten

    def _close(self) -> None:
        # Whoever still holds this step must keep neither its gradients nor its plan's buffers alive.
        self.is_open, self.group.step, self._save_point = False, None, None
        self._entries, self._results, self._tasks, self._handovers = {}, {}, {}, []
        del self.plan

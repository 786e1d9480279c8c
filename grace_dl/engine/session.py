"""A grace object's whole life in the engine: its tensors, its channel to the other ranks, and its steps in flight."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from grace_dl.engine import inputs
from grace_dl.engine.agreement import complain
from grace_dl.engine.channel import Channel
from grace_dl.engine.overlaps import Extents
from grace_dl.engine.plan import Plan
from grace_dl.engine.policy import Policy
from grace_dl.engine.step import Entry, Group, Step, sent_twice
from grace_dl.errors import GraceError, SettingsError
from grace_dl.framework import Framework, Tensor
from grace_dl.kernels.arrays import Array, address_of
from grace_dl.kernels.host import Devices
from grace_dl.methods.job import Spec
from grace_dl.methods.settings import SETTINGS
from grace_dl.state import loading
from grace_dl.state.ledger import MOST_RANKS, Ledger
from grace_dl.state.store import StateStore, Table
from grace_dl.transports.base import Transport

#: Unregistered tensors take turns with this many names for their checks. The names do not depend on the tensor, so
#: ranks that send different ones still meet, and hear of it.
_CHECKS_IN_FLIGHT = 32
#: Reads the script's settings as they are now. A step calls it once, as it opens.
ReadSettings = Callable[[], Tuple[Policy, StateStore]]


class Ticket(NamedTuple):
    """What `receive` needs for a gradient that has been sent."""

    step: Step
    entry: Entry


class Bundle(NamedTuple):
    """Gradients as one plan has taken them, in memory that will hold the next ones too."""

    group: Group
    plan: weakref.ref[Plan]
    entries: dict[int, Entry]
    per_bucket: dict[int, int]


class Session:
    """Takes gradients with `send`, and gives the ranks' means with `receive`. Anything may happen between the two."""

    def __init__(self, framework: Framework) -> None:
        self.framework, self.ledger, self.devices = framework, Ledger(), Devices(framework.device)
        self.timeout: float = SETTINGS["timeout"].default
        #: By layer, the tables of what alltoall's second compression left out. All other state lies on the parts.
        self.second_residuals: dict[str, Table] = {}
        self.registered: dict[str, Group] = {}
        self.steps: list[Step] = []
        #: The failure after which the state was left half updated. No step runs until it has been replaced.
        self.damage: str | None = None
        #: Whether the ranks have made sure that their counters are the same, where a script may load them on one.
        self.is_synced = False
        #: For `Policy.scatters`.
        self.scatters = False
        self._channel: Channel | None = None
        self._expected: list[Spec] = []
        self._binding: Any = None
        self._prefix = ""
        self._unregistered: dict[str, Group] = {}
        self._unregistered_steps = 0
        self._last_with_check: dict[str, Step] = {}
        self._extents = Extents()
        self._checked_rules: Any = None
        self._warned_of: set[str] = set()
        #: Why a step could not open, while this rank may not wait to tell the others.
        self._untold_complaint: GraceError | None = None

    @property
    def transport(self) -> Transport | None:
        """None until it is bound, and after the upstream has been shut down."""
        return self._channel.transport if self._channel and not self._channel.transport.is_outdated() else None

    def bind(self, upstream: str | Transport | None, **options: Any) -> None:
        if self.transport and self._binding == (upstream, options):
            return
        transport = upstream if isinstance(upstream, Transport) else self.framework.transport(upstream, **options)
        if transport.size > MOST_RANKS:
            raise SettingsError(
                f"There are {transport.size} ranks, above the limit of {MOST_RANKS}. Use a smaller process group."
            )
        self._channel, self._binding = Channel(transport, self.devices, self.ledger), (upstream, options)
        self._prefix, self._unregistered_steps = "", 0
        for group in [*self.registered.values(), *self._unregistered.values()]:
            group.name = ""

    @property
    def channel(self) -> Channel:
        """Binds to whichever upstream is running, if need be."""
        upstream, options = self._binding or (None, {})
        if not (self.transport or isinstance(upstream, Transport)):
            self.bind(upstream, **options)
        assert self._channel
        return self._channel

    def prefix(self) -> str:
        """What the names of its collectives start with, apart from those of registered tensors."""
        channel = self.channel
        self._prefix = self._prefix or channel.new_name()
        return self._prefix

    def registered_name(self) -> str:
        """That of its registered tensors' collectives. Unlike `prefix`, a worker that has just joined has it too."""
        channel, group = self.channel, next(iter(self.registered.values()), None)
        if group is None:
            return self.prefix()
        group.name = group.name or channel.new_name()
        return group.name

    def register(self, named: Sequence[tuple[str, Tensor]], read_store: Callable[[], StateStore]) -> None:
        described = [(name, *inputs.describe(self.framework, tensor, name)) for name, tensor in named]
        shapes = {name: shape for name, shape, _ in described}
        if len(shapes) < len(described):
            ((name, _),) = Counter(name for name, _, _ in described).most_common(1)
            raise SettingsError(f"Two tensors are named {name!r}. Give each its own name.")
        replaced = [self.registered[name] for name in shapes if name in self.registered]
        if any(group.step for group in replaced):
            raise GraceError(
                "Tensors cannot be registered while their exchange is under way. Receive them first. "
                "If that step was interrupted, build a new grace object."
            )
        loading.claim(self.ledger, shapes, read_store, is_whole_model=not self.registered)
        specs = self.ledger.enter_all(described)
        # Ranks that differ in what they register must still meet under one name, to hear of it.
        name = replaced[0].name if replaced else self.channel.new_name() if self._channel else ""
        self.registered = {key: group for key, group in self.registered.items() if group not in replaced}
        self.registered.update(dict.fromkeys(shapes, Group(specs, name)))

    def expect(self, named: Sequence[tuple[str, Tensor]]) -> None:
        """For a report before the first step, where only that step shows which tensors will be registered."""
        self._expected = []
        for name, tensor in named:
            with suppress(GraceError):
                self._expected.append(Spec(name, *self.framework.describe(tensor), len(self._expected)))

    def specs(self) -> list[Spec]:
        """Of all the tensors that the script has given, without the slices that alltoall names for users' parts."""
        met = self.ledger.met
        return [spec for name, spec in met.items() if str(name).rpartition("[")[0] not in met] or self._expected

    def plans(self) -> list[Plan]:
        """Those of the latest exchanges."""
        return [group.plan for group in {*self._unregistered.values(), *self.registered.values()} if group.plan]

    def start_check(self, tensor: Tensor, name: str, seconds: float | None, read: ReadSettings) -> bool:
        """Says whether the ranks' check has passed within `seconds`. With None it waits, and raises if they differ."""
        group = self.registered[name]
        if not group.step:
            group.check_entry(name, inputs.locate(self.framework, tensor, name))
        try:
            step = group.step or self._open(group, read, may_wait=seconds is None)
        except GraceError as complaint:
            if seconds is None:
                raise
            self._untold_complaint = complaint
            return False
        with self.guard():
            if seconds is not None:
                return step.check.passes_within(seconds, step.timeout)
            step.check.require(step.timeout)
        return True

    def send(self, group: Group | None, tensor: Tensor, name: str, read: ReadSettings, in_place: bool) -> Ticket:
        """Without a group, the tensor is a step of its own."""
        ticket = self.take(group, tensor, name, read, in_place, inputs.locate(self.framework, tensor, name))
        if ticket.step.has_full_buckets:
            with self.guard():
                ticket.step.start_full_buckets()
        return ticket

    def take(
        self, group: Group | None, tensor: Tensor, name: str, read: ReadSettings, in_place: bool, source: Array
    ) -> Ticket:
        """As `send`, for a tensor whose array has been located, but it leaves full buckets to `receive`."""
        others = self._extents.claim(name, *self.framework.extent(tensor, source)) if in_place and source.size else ()
        is_shared = bool(others) and self._is_any_in_flight(name, others)
        if group:
            group.check_entry(name, source)
            step = group.step or self._open(group, read)
        else:
            step = self._open_unregistered(name, source, read)
        try:
            entry = step.entry(tensor, name, source, in_place)
            entry = step.copy_of(entry) if is_shared else entry
        except BaseException as failure:  # A GPU has no room for the result.
            self.drop_steps(failure)
            raise
        step.add(name, entry)
        return Ticket(step, entry)

    def bundle_of(self, tickets: Mapping[str, Ticket]) -> Bundle | None:
        """For gradients that have just been sent. None if their results do not go straight into them."""
        step = next(iter(tickets.values())).step
        for its_step, (tensor, source, target) in tickets.values():
            is_copy = source.size and self.framework.extent(tensor, source)[0] != address_of(source)
            if its_step is not step or source is not target or is_copy:
                return None
        entries = {step.group.index[name]: ticket.entry for name, ticket in tickets.items()}
        return Bundle(step.group, weakref.ref(step.plan), entries, step.plan.count_by_bucket(entries))

    def send_bundle(self, bundle: Bundle) -> Ticket | None:
        """After `start_check`, with no work for each tensor. None, with nothing sent, if the plan has changed."""
        step = bundle.group.step
        if not (step and step.plan is bundle.plan()):
            return None
        step.plan.device.follow_stream()
        step.add_all(bundle.entries, bundle.per_bucket)
        with self.guard():
            step.start_full_buckets()
        return Ticket(step, next(iter(bundle.entries.values())))

    def poll(self) -> bool:
        """Takes the steps in flight as far as they get without waiting. Says whether none is waiting for the others."""
        with self.guard():
            return all([step.poll() for step in self.steps])

    def receive(self, ticket: Ticket) -> Tensor:
        """The first call for a step ends it. Unregistered tensors' steps end together."""
        step, entry = ticket
        if step.is_open:
            candidates = self.steps if step.group is self._unregistered.get(step.group.specs[0].name) else []
            together = [each for each in candidates if each is step or each.group.specs[0].name not in self.registered]
            self.finish(together or [step])
        if step.failure:
            raise GraceError(f"This gradient's exchange failed: {step.failure}") from step.failure
        if entry.target is entry.source:
            return self.framework.write_back(entry.target, entry.tensor)
        return self.framework.to_tensor(entry.target, entry.tensor)

    def finish(self, steps: Sequence[Step]) -> None:
        for step in steps:
            step.require_complete()
        with self.guard():
            tasks = [task for step in steps for task in step.start_the_rest()]
            # In turns, so that one bucket's decoding hides another's next round.
            while tasks:
                tasks = [task for task in tasks if not task.is_finished]
                for task in tasks:
                    task.advance(steps[0].timeout)
            for step in steps:
                step.succeed()
            self.steps = [step for step in self.steps if step.is_open]
            self._last_with_check = {name: step for name, step in self._last_with_check.items() if step.is_open}
        self._extents = self._extents.only(self._has_taken) if self.steps else Extents()

    @contextmanager
    def guard(self, harmless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """A failure within it ends all steps in flight."""
        try:
            yield
        except BaseException as failure:
            if not isinstance(failure, harmless):
                self.drop_steps(failure)
            raise

    def drop_steps(self, failure: BaseException) -> None:
        steps, self.steps, self._last_with_check, self._extents = self.steps, [], {}, Extents()
        if not all([step.fail(failure) for step in steps]):
            self.damage = f"{type(failure).__name__}: {failure}"

    def require_rest(self, call: str) -> None:
        """Raises if the state is not that between two steps."""
        self._require_intact()
        if self.steps:
            raise GraceError(
                f"{call} was called while gradients were being exchanged. Call it after the optimizer's step. "
                "If that step was interrupted, build a new grace object."
            )

    def warn_once(self, message: str, details: str = "") -> None:
        if message not in self._warned_of:
            self._warned_of.add(message)
            warnings.warn(message + details, stacklevel=2)

    def _require_intact(self) -> None:
        if self.damage:
            raise GraceError(
                "An earlier step failed halfway, so this grace object's error-feedback memory cannot be trusted "
                f"({self.damage}). Load a checkpoint into it, or build a new one."
            )

    def _has_taken(self, name: str) -> bool:
        return any(step.has_taken(name) for step in self.steps)

    def _is_any_in_flight(self, name: str, others: Sequence[str]) -> bool:
        """Takes the gradients that lie where this one does."""
        sent = [(step, other) for other in others for step in self.steps if step.has_taken(other)]
        for step, other in sent:
            if step.sums_in_place(other):
                raise GraceError(
                    f"{name!r} shares memory with {other!r}, which an all-reduce is overwriting in place. Send a copy "
                    "of one of them, made before either is sent."
                )
        return bool(sent)

    def _open_unregistered(self, name: str, source: Array, read: ReadSettings) -> Step:
        if not isinstance(name, str):
            raise SettingsError(f"A tensor's name must be a string that stays the same each step, not {name!r}.")
        group = self._unregistered.get(name)
        if any(other and other.step for other in (group, self.registered.get(name))):
            raise sent_twice(name)
        check_name = f"{self.prefix()}.check{self._unregistered_steps % _CHECKS_IN_FLIGHT}"
        self._unregistered_steps += 1
        earlier = self._last_with_check.get(check_name)
        if earlier:
            with self.guard():
                earlier.start_the_rest()
        if group is None or (group.specs[0].shape, group.specs[0].dtype) != (source.shape, source.dtype):
            group = Group([Spec(name, source.shape, source.dtype, 0)], "")
        group.check_entry(name, source)
        step = self._last_with_check[check_name] = self._open(group, read, check_name)
        self._unregistered[name] = group
        return step

    def _open(self, group: Group, read: ReadSettings, own_check: str = "", may_wait: bool = True) -> Step:
        """An unregistered tensor brings its `own_check`'s name."""
        channel, ledger, first = self.channel, self.ledger, group.specs[0]
        if not own_check:
            group.name = group.name or channel.new_name()
        check_name = own_check or f"{group.name}.check"
        untold, self._untold_complaint = self._untold_complaint, None
        try:
            if untold:
                raise untold
            self._require_intact()
            policy, store = read()
            if own_check:
                loading.claim(ledger, {first.name: first.shape}, lambda: store)
                group.name = f"{self.prefix()}.{ledger.enter(first.name, first.shape, first.dtype).number}"
        except GraceError as complaint:
            if may_wait and not self.damage:
                complain(channel, check_name, group.specs, complaint, self.timeout)
            raise
        # Of unregistered tensors, all have been seen once a name comes round again.
        if not own_check or first.name in self._unregistered:
            self.warn_of_idle_rules(policy)
            ledger.unclaimed.warn_of_a_new_name()
        if policy.warmup_steps:
            policy = policy.at_step(max(ledger.steps[spec.name] for spec in group.specs))
        group.step = Step(group, policy, store, channel, check_name, self.timeout)
        self.steps.append(group.step)
        return group.step

    def warn_of_idle_rules(self, policy: Policy) -> None:
        rules, shapes = policy.selectors, self.ledger.shapes
        if rules != self._checked_rules:
            self._checked_rules = rules
            for complaint in policy.idle_rules(shapes):
                self.warn_once(complaint, f" Their names are such as {', '.join(map(repr, list(shapes)[:3]))}.")

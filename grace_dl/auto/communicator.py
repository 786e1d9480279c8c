"""The grace object of `auto`: a built-in communicator that times its own steps, and changes method between them."""

from __future__ import annotations

import logging
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, Iterator

from grace_dl.auto.candidates import NONE, Candidate, read_candidates, worth_timing
from grace_dl.auto.link import Meter
from grace_dl.auto.parts import AutoCompressor, AutoMemory
from grace_dl.auto.trials import Decision, Trials
from grace_dl.compat.bucketed import Bucketed
from grace_dl.compat.communicator import NamedTensors
from grace_dl.engine import inputs
from grace_dl.engine.cost import Fabric
from grace_dl.engine.policy import Policy
from grace_dl.errors import GraceError
from grace_dl.framework import Tensor
from grace_dl.methods.job import Spec
from grace_dl.methods.settings import read_setting
from grace_dl.state.store import StateStore

_log = logging.getLogger("grace_dl.auto")
#: By the end of these every tensor has shown up, and DDP has regrouped its buckets.
_UNTIMED_STEPS = 2


class _Lap:
    """One training step. It ends when some tensor has taken more steps than any had before."""

    def __init__(self, number: int, steps: int, dense_bytes: int) -> None:
        self.number, self.steps, self.dense_bytes = number, steps, dense_bytes
        self.start = self.last_opened = perf_counter()
        self.exchanging = 0.0
        #: The latest one, for the device that it lies on.
        self.gradient: Tensor = None


class Auto(Bucketed):
    """The grace object of the spec "auto", which times several methods in the first steps and keeps the best.

    It may choose no compression. Rank 0 logs the choice on the logger `grace_dl.auto`, and a checkpoint keeps it. The
    choice depends on timings, so two runs may choose differently.

    Args:
        world_size: Optional. If given, it is checked against the real number of ranks.
        among: The specs to choose from, as a list. The default is "bf16", "fp16", "qsgd:127" and "powersgd:4". No
            compression is always a candidate.
        settings: The settings of every method, such as `skip` and `timeout`. See `Bucketed`.

    Raises:
        SettingsError: A setting is out of range, or a spec in `among` cannot be a candidate.

    Examples:
        >>> grace = grace_from_params("auto,among=[fp16,topk:0.01]")
        >>> grace.choice is None  # It has not measured yet.
        True
    """

    compressor: AutoCompressor

    def __init__(self, world_size: int | None = None, *, among: Any = None, **settings: Any) -> None:
        self._candidates = read_candidates(among)
        self._specs: dict[str, Spec] = {}
        self._lap: _Lap | None = None
        self._trials: Trials | None = None
        self._said: Decision | None = None
        self._watching = False
        # Nothing is known of the link yet, and a dense step on a slow one would cost more than all the trials.
        compressor = AutoCompressor(self.framework, self._candidates[-1])
        super().__init__(compressor, AutoMemory(compressor), world_size, **settings)

    @property
    def choice(self) -> Decision | None:
        """The chosen method, with the reason. It is None while measuring, and is set in the same step on all ranks."""
        return self.compressor.decision

    def choose_again(self) -> None:
        """Measures and chooses again, as after a move to another cluster.

        Call it on all ranks between the same two steps.

        Raises:
            GraceError: A step is under way.

        Examples:
            >>> grace = grace_from_params("auto")
            >>> grace.choose_again()
            >>> grace.choice is None
            True
        """
        self._grace_session.require_rest("choose_again()")
        self.compressor.decision, self.compressor.restored = None, True

    @property
    def route(self) -> str:  # type: ignore[override]
        route, transport = self.compressor.method.route, self._grace_session.transport
        # A checkpoint may come from another transport.
        return "allgather" if route == "alltoall" and transport and not transport.has_alltoall else route

    @property
    def keeps_state(self) -> bool:
        return True

    def step(self, tensor: Tensor, name: str) -> Tensor:
        if self._has_nothing_to_do():
            return super().step(tensor, name)
        with self._watch():
            return super().step(self._outgoing(name, tensor), name)

    def step_all(self, named_tensors: NamedTensors) -> list[Tensor]:
        if self._has_nothing_to_do():
            return super().step_all(named_tensors)
        named = inputs.pairs_of(named_tensors)
        with self._watch():
            return super().step_all([(name, self._outgoing(name, tensor)) for name, tensor in named])

    def start_check(self, tensor: Tensor, name: str, seconds: float | None) -> bool:
        if self._has_nothing_to_do() or self._grace_session.steps:
            return super().start_check(tensor, name, seconds)
        with self._watch():
            return super().start_check(self._outgoing(name, tensor), name, seconds)

    def send_step(self, tensor: Tensor, name: str) -> tuple[Any, Any]:
        if self._has_nothing_to_do():
            return super().send_step(tensor, name)
        with self._watch():
            return super().send_step(self._outgoing(name, tensor), name)

    def send_bundle(self, bundle: Any) -> tuple[Any, Any] | None:
        return super().send_bundle(bundle) if self._has_nothing_to_do() else None

    def receive_step(self, handles: Any, ctx: Any) -> Tensor:
        if self._has_nothing_to_do() or not self._grace_session.steps:
            return super().receive_step(handles, ctx)
        with self._watch():
            return super().receive_step(handles, ctx)

    def _read_policy(self, store: StateStore) -> Policy:
        """The check then covers the method, so `auto`'s own collectives follow only steps that all ranks agreed on."""
        stage = "settled" if self.choice else f"trying {' or '.join(each.spec for each in self._candidates)}"
        label = f"auto ({stage}, at {self.compressor.method.codec.name})"
        return super()._read_policy(store)._replace(main=store.method._replace(compressor=label))

    def _has_nothing_to_do(self) -> bool:
        part = self.compressor
        return self._watching or not (part.restored or part.decision is None)

    @contextmanager
    def _watch(self) -> Iterator[None]:
        if not self._grace_session.steps:
            # The step itself raises the same, and tells the other ranks.
            with suppress(GraceError):
                self._before_exchange()
        exchanged, self._watching = self._grace_session.ledger.dense_bytes, True
        try:
            yield
        finally:
            self._watching = False
        if self._grace_session.ledger.dense_bytes != exchanged:
            self._after_exchange()

    def _outgoing(self, name: str, tensor: Tensor) -> Tensor:
        if not (isinstance(name, str) and self.framework.is_tensor(tensor)):
            return tensor
        self._specs[name] = Spec(name, *inputs.describe(self.framework, tensor, name), 0)
        if self._lap and not self._grace_session.steps:
            self.framework.wait(tensor)
            self._lap.gradient, self._lap.last_opened = tensor, perf_counter()
        return tensor

    def _before_exchange(self) -> None:
        self._begin()
        part = self.compressor
        if part.restored:
            method = part.method._replace(route=self.route)
            part.restored, self._lap, self._trials = False, None, None
            self._switch(method, part.decision and part.decision._replace(spec=method.spec), "keeps its checkpoint's")
        if part.decision is None and self._grace_session.ledger.world == 1:
            self._switch(NONE, Decision(NONE.spec, "There is only one rank.", self.stats()["steps"]))
        if part.decision is None:
            self._lap = self._lap or self._new_lap(0)

    def _new_lap(self, number: int) -> _Lap:
        return _Lap(number, self.stats()["steps"], self._grace_session.ledger.dense_bytes)

    def _after_exchange(self) -> None:
        lap = self._lap
        if lap is None or lap.gradient is None:
            return
        self.framework.wait(lap.gradient)
        now = perf_counter()
        lap.exchanging, lap.last_opened = lap.exchanging + now - lap.last_opened, now
        steps = self.stats()["steps"]
        if steps <= read_setting("warmup_steps", self.warmup_steps):
            self._lap = self._new_lap(0)
        elif steps > lap.steps:
            self._end_lap(lap, now - lap.start - lap.exchanging)

    def _end_lap(self, lap: _Lap, rest: float) -> None:
        meter = Meter(self._grace_session, lap.gradient)
        reports = meter.share([lap.exchanging, rest, lap.number, len(self._grace_session.steps)])
        _, _, numbers, in_flight = zip(*reports)
        if any(in_flight):
            return
        specs = [spec for name, spec in self._specs.items() if self._grace_session.ledger.steps.get(name)]
        number = lap.number + 1
        if len(set(numbers)) > 1:
            # Some ranks have joined, or loaded a checkpoint, and know nothing of the trials so far.
            number, self._trials = 0, None
        elif self._trials:
            # The rank that began last waited for nobody. A step may have held only some of the tensors.
            whole = sum(spec.size * spec.dtype.itemsize for spec in specs) / (
                self._grace_session.ledger.dense_bytes - lap.dense_bytes
            )
            self._trials.record(*(whole * seconds for seconds in min(reports)[:2]))
        elif number >= _UNTIMED_STEPS:
            self._trials = self._plan_trials(meter, specs)
        trials = self._trials
        if trials and trials.finished:
            self._switch(trials.method, Decision(trials.method.spec, trials.reason(), self.stats()["steps"]))
            return
        if trials and trials.method != self.compressor.method:
            self._switch(trials.method, None)
        self._lap = self._new_lap(number)

    def _plan_trials(self, meter: Meter, specs: list[Spec]) -> Trials:
        transport, policy = self._grace_session.channel.transport, self._read_policy(self._read_store())
        link = meter.measure_link(sum(spec.size for spec in specs))
        # A layer with a method of its own costs every candidate the same.
        skipped = [spec for spec in specs if policy.skip.covers(spec)]
        others = [spec for spec in specs if not any(rule.covers(spec) for rule in policy.selectors)]
        costs = worth_timing(self._candidates, others, skipped, Fabric.of(transport), transport.has_alltoall, link)
        return Trials(costs, link, self.compressor.method)

    def _switch(self, method: Candidate, decision: Decision | None, verb: str = "chose") -> None:
        self.compressor.switch(method, decision)
        if decision:
            self._lap = self._trials = None
            if self._grace_session.ledger.rank == 0 and decision != self._said:
                # At a lower level Python would not show it by default.
                _log.warning("grace_dl: auto %s %s. %s", verb, decision.spec, decision.reason)
            self._said = decision

"""Counts the optimizer's steps, runs a round whenever one is due, and serves the grace object's calls."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Tuple

import numpy as np

from grace_dl.engine.agreement import Check, describe_tensors, digest_of
from grace_dl.engine.plan import Plan
from grace_dl.engine.policy import Policy
from grace_dl.engine.session import Session
from grace_dl.errors import GraceError
from grace_dl.framework import Tensor
from grace_dl.kernels.arrays import on_host
from grace_dl.kernels.host import HOST
from grace_dl.state import checkpoint, loading
from grace_dl.state.store import StateStore
from grace_dl.updates import saving
from grace_dl.updates.alignment import checksum_of
from grace_dl.updates.defaults import Situation, policy_for
from grace_dl.updates.interval import Stopwatch, choose_interval
from grace_dl.updates.members import Members
from grace_dl.updates.model import Model
from grace_dl.updates.plans import MakeScheme, Plans
from grace_dl.updates.rounds import Order, Rounds
from grace_dl.updates.rule import Schedule
from grace_dl.updates.state import UpdateState, write

_log = logging.getLogger("grace_dl.auto")
#: Reads the script's settings as they are now.
ReadSettings = Callable[[], Tuple[Policy, StateStore, Schedule]]


class Exchange:
    """A front end calls `before_step` and `after_step` around each of the optimizer's steps."""

    def __init__(
        self, session: Session, read: ReadSettings, read_store: Callable[[], StateStore], make_scheme: MakeScheme
    ) -> None:
        self._session, self._read, self._read_store, self._make_scheme = session, read, read_store, make_scheme
        self._members: Members | None = None
        #: The model's own weights, while it holds the shared ones.
        self._set_aside: dict[str, np.ndarray] | None = None
        self._reset(None)

    def _reset(self, saved: saving.Saved | None) -> None:
        """The next step is a first one, with this state or with none."""
        self.state = UpdateState(saved.steps, saved.choice) if saved else UpdateState()
        #: The count of steps at which the next round runs.
        self._due, self._saved = 1, saved
        #: None until the first step.
        self._rounds: Rounds | None = None
        #: The parameters that have been loaded or broadcast since the last step, with their checksums each time.
        self._replaced: dict[str, list[int]] = {}
        self._stopwatch: Stopwatch | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy follows no optimizer, as a copy of the optimizer has no hooks. It has the state, as if just loaded."""
        saved = saving.Saved(checkpoint.unseal(self._read_store(), self.state_dict())) if self._rounds else self._saved
        unbound = dict.fromkeys(["_members", "_set_aside", "_rounds", "_stopwatch"])
        state = UpdateState(self.state.steps, self.state.choice)
        return {**vars(self), **unbound, "_saved": saved, "_replaced": {}, "state": state}

    @property
    def steps(self) -> int:
        return self.state.steps

    @property
    def members(self) -> Members:
        if self._members is None:
            raise GraceError(
                "With the setting every, a grace object needs the optimizer. Pass both to grace_dl.dist.enable or to "
                "DistributedOptimizer first."
            )
        if self._members.model.tensors() is not self._members.source:
            return self._find_members(self._members.model)
        return self._members

    def follow(self, model: Model) -> None:
        if self._rounds:
            self._reset(None)
        self._find_members(model)

    def weights_were_replaced(self, tensors: Iterable[Tensor]) -> None:
        """The shared weights start anew from what these tensors hold at the next step, unless a state is loaded too."""
        if not self._rounds:
            return
        members = self.members
        if self._set_aside is not None:
            self._session.warn_once(
                "Weights that are loaded inside shared_weights() are dropped when it ends. Load them outside that "
                "block to keep them."
            )
            return
        names = set(members.model.names_of(tensors))
        for name in names & members.tensors.keys() - members.statistics:
            self._replaced.setdefault(name, []).append(checksum_of(members.read(name)))
        # The next forward pass would make them differ between the ranks.
        self._start_anew(names & members.statistics)

    def before_step(self) -> Rounds:
        if self._set_aside is not None:
            raise GraceError(
                "The model holds the shared weights, which cannot be trained. Leave shared_weights() before a step or "
                "settle()."
            )
        members = self.members
        rounds = self._rounds or self._start(members)
        self._take_replaced()
        return rounds

    def after_step(self) -> None:
        assert self._rounds
        self.state.steps += 1
        self._session.ledger.dense_bytes += self._rounds.members.dense_bytes
        if self.state.steps >= self._due:
            self._round(self._rounds)

    def settle(self) -> None:
        rounds = self.before_step()
        rounds.finish()
        (policy, store, schedule), state, members = self._settings(rounds), self.state, rounds.members
        # Ranks with uneven inputs come here after different numbers of steps.
        state.steps = max(rounds.run(Order("settle()", policy._replace(is_warming_up=True), store, schedule, None)))
        rounds.plans = None
        for name, tensor in members.tensors.items():
            state.set_weights(members.model, name, tensor, on_host(state.shared[name]))
        rounds.alignment().copy_tensors(members.others, 0)
        members.model.drop_copies()

    def end(self) -> None:
        if self._rounds:
            self.settle()
        self._members = None
        self._reset(None)

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        if self._members is None or self._set_aside is not None:
            yield
            return
        members = self.members
        self._take_replaced()
        self._set_aside = {}
        try:
            for name, values in (self._saved.shared(members.shapes) if self._saved else self.state.shared).items():
                self._set_aside[name] = members.read(name).copy()
                write(members.model, members.everything[name], on_host(values))
            members.model.drop_copies()
            yield
        finally:
            own, self._set_aside, members = self._set_aside, None, self.members
            for name, values in own.items():
                write(members.model, members.everything[name], values)
            members.model.drop_copies()

    def plans(self, policy: Policy, store: StateStore, schedule: Schedule) -> list[Plan]:
        """Those of the last round, or else of the next."""
        if self._members is None:
            return []
        plans, members, ledger = self._rounds and self._rounds.plans, self.members, store.ledger
        if not plans:
            policy = policy_for(schedule, policy).at_step(self.steps)
            inputs = members.specs, members.statistics, policy, HOST, ledger.rank, ledger.world
            plans = Plans(inputs, self._make_scheme)
        return [plans.parameters, plans.statistics]

    def state_dict(self, of_all_ranks: bool = False) -> dict[str, Any]:
        session = self._session
        session.require_rest("state_dict()")
        if self._saved:
            return checkpoint.map_leaves(self._saved.checkpoint, lambda each: session.framework.to_saved(each.copy()))
        self._take_replaced()
        store, state, rounds = self._read_store(), self.state, self._rounds
        updates = rounds.unapplied() if rounds else {}
        known_by = {*updates, *state.rounding} - (rounds.members.statistics if rounds else set())
        checksums = {name: checksum_of(self.own_weights(name)) for name in sorted(known_by)}
        ranks = [{**checkpoint.capture(store), saving.KEY: saving.own_part(state, updates, checksums)}]
        if of_all_ranks and rounds:
            ranks = rounds.alignment().gather_trees(ranks.pop, "gather_state_dict()")
        return checkpoint.seal(store, ranks, **{saving.KEY: saving.common_part(state, updates)})

    def load_state_dict(self, saved: Any) -> None:
        store, session = self._read_store(), self._session
        loaded = checkpoint.unseal(store, saved)
        found = None if loaded.get("off") else saving.Saved(loaded)
        loading.load(store, loaded, session.transport)
        session.ledger.loaded = session.damage = None
        self._reset(found if found and loaded[saving.KEY]["shared"] else None)

    def drop_what_is_lost(self) -> None:
        """After the ranks of an elastic job have changed. What a round did not deliver is still in the weights."""
        self._replaced = {}
        if self._rounds:
            self._rounds.drop_if_lost()

    def choose_again(self) -> None:
        self.state.choice = self._stopwatch = None
        if self._saved:
            self._saved.choice = None

    def own_weights(self, name: str) -> np.ndarray:
        """Also while the model holds the shared ones."""
        set_aside = (self._set_aside or {}).get(name)
        return self.members.read(name) if set_aside is None else set_aside

    def _find_members(self, model: Model) -> Members:
        state, rounds = self.state, self._rounds
        members = self._members = Members(model, state.shared, self._session, self._read_store)
        if rounds:
            rounds.unpack()
            rounds.members = members
            state.forget(state.shared.keys() - members.tensors.keys())
            self._replaced.update({name: [] for name in members.tensors.keys() - state.shared.keys()})
        return members

    def _take_replaced(self) -> None:
        if self._replaced and self._set_aside is None:
            self._start_anew({name for name, checksums in self._replaced.items() if not self._is_back(name, checksums)})
            self._replaced = {}

    def _is_back(self, name: str, checksums: list[int]) -> bool:
        """Whether the script has loaded other weights for a while, such as an average to evaluate, and then its own."""
        is_known = name in self.state.shared and len(set(checksums)) > 1
        return is_known and checksums[0] == checksum_of(self.members.read(name))

    def _start_anew(self, names: set[str]) -> None:
        assert self._rounds
        members = self._rounds.members
        names = names & members.tensors.keys()
        if names:
            self._rounds.unpack()
            self.state.start_from(members.model, ((name, members.tensors[name]) for name in sorted(names)))
            self.state.restarted |= names

    def _settings(self, rounds: Rounds) -> tuple[Policy, StateStore, Schedule]:
        self._session.require_rest("A step")
        try:
            return self._read()
        except GraceError as complaint:
            rounds.complain(complaint)
            raise

    def _start(self, members: Members) -> Rounds:
        """Ranks without a state take the weights and the state of the first rank that has one, or else of rank 0."""
        session, saved = self._session, self._saved
        rounds = Rounds(session, self.state, members, self._make_scheme)
        (policy, store, schedule), alignment = self._settings(rounds), rounds.alignment()
        # The tensors' order may come from a checkpoint that only some ranks have.
        tensors = sorted(describe_tensors([spec._replace(number=0) for spec in members.specs]))
        settings = {"the call": "a first step, or one after load_state_dict()", **schedule.settings()}
        description = {
            "settings": {**settings, **policy.describe()},
            "tensors": tensors,
            "steps": [],
            "note": bool(saved),
        }
        check = Check(rounds.channel, f"{rounds.name}.check", description, digest_of(description))
        has_state = check.require(session.timeout)
        root = has_state.index(True) if any(has_state) else 0
        if not all(has_state):
            alignment.copy_tensors({**members.source.parameters, **members.source.others}, root, takes=not saved)
        if any(has_state) and not all(has_state):
            offered = saved.checkpoint if saved and store.ledger.rank == root else None
            trees = alignment.gather_trees(lambda: offered, "the first step")
            saved = saved or saving.Saved(checkpoint.unseal(store, trees[root]))
        if saved:
            loading.load(store, saved.checkpoint, session.transport)
            session.ledger.loaded = None
            self.state = rounds.state = saved.restored(members.shapes, members.read, store.ledger.rank)
            members = rounds.members = self._find_members(members.model)
        state = self.state
        state.start_from(members.model, [item for item in members.tensors.items() if item[0] not in state.shared])
        rounds.alignment().realign(state)
        self._saved, self._rounds = None, rounds
        self._set_due(schedule)
        session.warn_of_idle_rules(policy)
        if schedule.every == "auto":
            self._say("keeps its checkpoint's")
        return rounds

    def _set_due(self, schedule: Schedule) -> int:
        """Returns the interval."""
        every = int(schedule.every) if schedule.every != "auto" else self.state.choice[0] if self.state.choice else 1
        self._due = (self.state.steps // every + 1) * every
        return every

    def _round(self, rounds: Rounds) -> None:
        rounds.finish()
        (policy, store, schedule), state, members = self._settings(rounds), self.state, rounds.members
        every, policy = self._set_due(schedule), policy_for(schedule, policy).at_step(state.steps - 1)
        if schedule.every != "auto" or state.choice or policy.is_warming_up or not members.tensors:
            self._stopwatch = None
        elif not self._stopwatch:
            self._stopwatch = Stopwatch(partial(store.framework.wait, next(iter(members.tensors.values()))))
        situation = Situation(every, store.ledger.world, members.model.normalises, state.steps)
        order = Order(f"optimizer step {state.steps}", policy, store, schedule, situation, self._stopwatch)
        (rounds.start if schedule.overlap else rounds.run)(order)
        if self._stopwatch and self._stopwatch.laps:
            laps, self._stopwatch = rounds.alignment().gather(self._stopwatch.laps), None
            state.choice = (*choose_interval(laps, schedule.overlap), state.steps)
            self._set_due(schedule)
            self._say("chose")

    def _say(self, verb: str) -> None:
        if self.state.choice and self._session.ledger.rank == 0:
            # At a lower level Python would not show it by default.
            _log.warning("grace_dl: every=auto %s every=%d. %s", verb, *self.state.choice[:2])

"""A grace object's part in an elastic job: its memory rolls back with the model, and stays with its worker."""

from __future__ import annotations

import warnings
from typing import Any, Callable, NamedTuple

from grace_dl.engine.session import Session
from grace_dl.errors import GraceError
from grace_dl.state import checkpoint
from grace_dl.state.checkpoint import Tree
from grace_dl.state.resizing import resized, shared_state
from grace_dl.state.store import StateStore


class _Commit(NamedTuple):
    own: Tree
    world: int
    #: A checkpoint that was loaded, and that no step has fitted to the job yet.
    loaded: Any


class ElasticMemory:
    """Driven by the patched `hvd.elastic` states.

    A failure during a commit can leave some workers with the new model and some with the one before. So `prepare`
    keeps the memory for both until `confirm` says that all have saved, and `sync` takes the one that fits rank 0's.
    """

    def __init__(self, session: Session, read_store: Callable[[], StateStore]) -> None:
        self._session, self._read_store = session, read_store
        self._saved = self._capture()
        self._commits = [self._saved]
        self._prepared = self._has_synced = False

    def prepare(self) -> None:
        self._commits.append(self._capture())
        self._prepared = True

    def save(self) -> None:
        if not self._prepared:
            self._commits = [self._capture()]
        self._saved, self._prepared = self._commits[-1], False

    def confirm(self) -> None:
        self._commits = [self._saved]

    def restore(self) -> None:
        self._prepared = False
        self._load(self._saved)

    def sync(self, broadcast: Callable[[Any], Any]) -> None:
        """Fits the memory to rank 0's model and to the job's size. Only what all ranks share is broadcast."""
        try:
            live = self._capture()
        except GraceError:
            # The hosts changed in the middle of a step.
            self.restore()
            live = self._saved
        shared, parts = shared_state(live.own), checkpoint.parts_with_state(self._read_store())
        common = {
            path: saved for path, saved in live.own["parts"].items() if getattr(parts[path], "same_on_all_ranks", False)
        }
        tensors, shared, common, job_has_run = broadcast((live.own["tensors"], shared, common, self._has_synced))
        has_just_joined = job_has_run and not self._has_synced
        fitting = [each for each in (live, *self._commits[::-1]) if _steps(each.own["tensors"]) == _steps(tensors)]
        transport = self._session.channel.transport
        if fitting and not has_just_joined:
            own, world, loaded = fitting[0]
            own = own if loaded else resized(own, world, transport.rank, transport.size)
        else:
            if _steps(live.own["tensors"]) and not has_just_joined:
                warnings.warn(
                    f"Rank {transport.rank} has no grace state of rank 0's step, so its memory starts from zero: its "
                    "residuals for error feedback are lost, and training goes on.",
                    stacklevel=2,
                )
            own, loaded = {**live.own, "state": shared, "parts": {}}, None
        own = {**own, "rank": transport.rank, "tensors": tensors, "parts": {**own["parts"], **common}}
        self._load(_Commit(own, transport.size, loaded))
        self._has_synced = self._session.is_synced = True

    def _capture(self) -> _Commit:
        self._session.require_rest("commit()")
        return _Commit(checkpoint.capture(self._read_store()), self._session.ledger.world, self._session.ledger.loaded)

    def _load(self, commit: _Commit) -> None:
        session, ledger = self._session, self._session.ledger
        session.drop_steps(GraceError("The elastic state was rolled back."))
        checkpoint.apply(self._read_store(), commit.own)
        ledger.rank, ledger.world, ledger.loaded, session.damage = commit.own["rank"], commit.world, commit.loaded, None


def _steps(tensors: Tree) -> dict[str, int]:
    return {name: tensor["steps"] for name, tensor in tensors.items() if tensor["steps"]}

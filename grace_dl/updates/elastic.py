"""An exchange of updates in an elastic job: its state rolls back with the model, and follows rank 0's weights."""

from __future__ import annotations

from typing import Any, Callable

from grace_dl.engine.session import Session
from grace_dl.updates.exchange import Exchange


class ElasticUpdates:
    """Driven by the patched `hvd.elastic` states, which give every worker rank 0's model after a change."""

    def __init__(self, session: Session, exchange: Exchange) -> None:
        self._session, self._exchange = session, exchange
        self._saved = exchange.state_dict()
        self._prepared: Any = None

    def prepare(self) -> None:
        """A round in flight may fail here, which must be before the model is saved."""
        self._prepared = self._exchange.state_dict()

    def save(self) -> None:
        self._saved, self._prepared = self._prepared or self._exchange.state_dict(), None

    def confirm(self) -> None:
        """Only rank 0's state outlives a failure, so no earlier one is kept."""

    def restore(self) -> None:
        self._prepared = None
        self._exchange.load_state_dict(self._saved)

    def sync(self, broadcast: Callable[[Any], Any]) -> None:
        self._exchange.drop_what_is_lost()
        is_root = self._session.channel.transport.rank == 0
        # Horovod names a broadcast after the object's type, so that must be the same on all workers.
        self._saved = broadcast(self._exchange.state_dict() if is_root else {})
        self._exchange.load_state_dict(self._saved)

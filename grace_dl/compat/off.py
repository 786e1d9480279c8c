"""The grace object that stands for no compression, so that a script needs no branch."""

from __future__ import annotations

import warnings
from typing import Any

from grace_dl.compat.bucketed import Allreduce
from grace_dl.engine.policy import Policy
from grace_dl.engine.selector import Selector
from grace_dl.state import checkpoint
from grace_dl.state.store import StateStore


class Off(Allreduce):
    """Compression is off: the wrappers install nothing, and `step` gives the plain mean. Only that communicates."""

    #: As on `auto`, before it has chosen.
    choice = None

    def __init__(self, compressor: Any, memory: Any, layers: Any = None, **settings: Any) -> None:
        # Not through the base class, which asks for a patched upstream.
        self.compressor, self.memory = compressor, memory
        for key, value in settings.items():
            setattr(self, key, value)

    @property
    def is_off(self) -> bool:
        return True

    def choose_again(self) -> None:
        """There is nothing to choose."""

    def _read_policy(self, store: StateStore) -> Policy:
        """All tensors go dense anyway, so no rule can miss its aim."""
        return super()._read_policy(store)._replace(skip=Selector())

    def state_dict(self) -> dict[str, Any]:
        """An empty state, which any grace object loads."""
        return checkpoint.empty(self._read_store())

    def gather_state_dict(self) -> dict[str, Any]:
        return self.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Keeps nothing. Warns if the state holds gradient that was not sent."""
        if state is None or (isinstance(state, dict) and not state):
            return
        loaded = checkpoint.verified(self.framework, state)
        name = checkpoint.first_with_unsent_gradient(loaded)
        if name is not None:
            warnings.warn(
                f"Compression is off, so the gradient that the saved run had not sent yet, such as that of {name!r}, "
                "is dropped. To apply it, resume with the spec of the saved run.",
                stacklevel=2,
            )

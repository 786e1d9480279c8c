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
    """The grace object of the spec "off", whose calls are harmless so that your script needs no branch.

    Passing it to `enable`, `register_hook` or `DistributedOptimizer` installs no compression. `step` and the other
    calls that exchange a gradient return the plain mean, and only they communicate. Its state is empty.

    Examples:
        >>> grace_from_params("off").is_off
        True
    """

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
        """Does nothing. It exists so that a script written for `auto` also runs with compression off."""

    def _read_policy(self, store: StateStore) -> Policy:
        """All tensors go dense anyway, so no rule can miss its aim."""
        return super()._read_policy(store)._replace(skip=Selector())

    def state_dict(self) -> dict[str, Any]:
        """Returns an empty state, which any grace object can load."""
        return checkpoint.empty(self._read_store())

    def gather_state_dict(self) -> dict[str, Any]:
        return self.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Discards the state, with a warning if it holds residuals."""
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

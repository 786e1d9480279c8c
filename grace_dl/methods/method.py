"""A whole way to exchange a tensor: what compresses it, what keeps the error, and which collective carries it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from grace_dl.methods.base import Codec, Scheme
from grace_dl.methods.memories import Feedback


class Method(NamedTuple):
    #: None where the part is a user's own. A subclass of a built-in part has the built-in's.
    codec: Codec | None
    feedback: Feedback | None
    #: A communicator's name.
    route: str
    #: What messages and checkpoints call the two parts.
    compressor: str = ""
    memory: str = ""
    #: The scheme that calls a user's code, or None if the built-in kernels do all the work.
    users_scheme: Scheme | None = None
    #: The settings of a user's compressor, as far as they are known.
    users_settings: tuple[tuple[str, Any], ...] = ()
    #: The pattern in `layers` that names it, and under which its state is kept. "" for the main method.
    layer: str = ""
    #: The element type in which it sends tensors uncompressed, if that is all it does.
    dense_type: np.dtype | None = None

    @property
    def spec(self) -> str:
        """What a report calls it."""
        if self.dense_type is not None:
            return "none"
        return self.codec.spec if self.codec and not self.users_scheme else self.compressor

    @property
    def keeps_errors(self) -> bool:
        """Whether it may hold back a part of a gradient for a later step."""
        return bool(self.users_scheme or (self.feedback and self.feedback.keeps))

    @property
    def keeps_state(self) -> bool:
        return bool(self.keeps_errors or (self.codec and getattr(self.codec, "use_memory", self.codec.keeps)))

    def describe(self) -> dict[str, Any]:
        """What all ranks must have in common."""
        of_memory = self.feedback.settings() if self.feedback else {}
        return {
            **{"compressor": self.compressor, "memory": self.memory, "communicator": self.route},
            **(self.codec.settings() if self.codec else {}),
            **dict(self.users_settings),
            **{f"the memory's {name}": value for name, value in of_memory.items()},
        }

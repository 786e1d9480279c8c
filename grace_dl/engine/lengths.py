"""How ranks tell each other a length. It will size a buffer, so it travels with its complement, which shows damage."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from grace_dl.errors import TransportError


def announcement(length: int) -> np.ndarray:
    """Words to gather."""
    return np.array([length, ~length], np.int64).view(np.int32)


def announced(gathered: Iterable[np.ndarray]) -> list[int]:
    """Each rank's length."""
    pairs = [words.copy().view(np.int64).tolist() for words in gathered]
    if any(length < 0 or length != ~complement for length, complement in pairs):
        raise TransportError(
            "A rank's announced length of its message is invalid: it was damaged on the way. Check the network, and "
            "restart the job."
        )
    return [length for length, _ in pairs]

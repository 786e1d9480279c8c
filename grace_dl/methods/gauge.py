"""Measures how much compression changes each tensor, in the one exchange after `report()` has asked for it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Sequence

import numpy as np

from grace_dl.kernels.arrays import Array, on_host

if TYPE_CHECKING:
    from grace_dl.methods.job import Spec


class Gauge:
    def __init__(self) -> None:
        #: The tensors that have been measured since it was asked, or None if it never was.
        self._measured: set[str] | None = None
        #: By tensor, the squared norms of the error and of the input.
        self._squares: dict[str, np.ndarray] = {}
        #: The size of each tensor's last payload from a user's compressor, which no plan can tell.
        self.users_bytes: dict[str, int] = {}

    def ask(self) -> None:
        self._measured = set()

    def start(self, specs: Sequence[Spec]) -> Gauge | None:
        """Itself, if the exchange of these tensors is to be measured."""
        if self._measured is None or specs[0].name in self._measured:
            return None
        self._measured.update(spec.name for spec in specs)
        self._squares.update({spec.name: np.zeros(2) for spec in specs})
        return self

    def add(self, name: str, values: Array, decoded: Array) -> None:
        """Takes a tensor, or one slice of it."""
        exact = on_host(values).astype(np.float64).ravel()
        with np.errstate(invalid="ignore", over="ignore"):
            error = exact - on_host(decoded).ravel()
            self._squares[name] += error @ error, exact @ exact

    def error_of(self, spec: Spec) -> float | None:
        if spec.name not in self._squares:
            # An empty tensor is in no exchange.
            return 0.0 if self._squares and not spec.size else None
        error, whole = map(float, self._squares[spec.name])
        return math.sqrt(error / whole) if whole else math.inf if error else 0.0

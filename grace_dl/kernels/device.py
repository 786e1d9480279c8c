"""What the engine asks of the place where a bucket is worked on, apart from the methods' kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Mapping, Sequence

import numpy as np

from grace_dl.kernels.arrays import Array


class Device(ABC):
    #: The functions that `kernels.cpu` names.
    kernels: Any
    #: The framework's name for it, or None for the host.
    place: Any
    #: Tensors go through all passes in runs of about this many values.
    span_values: float
    #: A method's first kernel can compensate on the way. `cpu/floats.py` says how.
    takes_feeds = False

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array: ...

    @abstractmethod
    def room(self, name: str, length: int, dtype: Any) -> Array:
        """Uninitialised, and valid until the same name is asked for again."""

    @abstractmethod
    def adopt(self, array: Array) -> Array:
        """The array if it lies here, or else a copy that does."""

    @abstractmethod
    def write(self, values: np.ndarray, out: Array) -> None:
        """Copies from the host."""

    @abstractmethod
    def download_joined(self, pieces: Sequence[Array]) -> np.ndarray:
        """Joins int32 arrays on the host, waiting for the device only once."""

    @abstractmethod
    def joiner(self) -> Any:
        """An object whose `join(pieces)` joins int32 arrays, from here or from the host, in a buffer that it keeps."""

    def keys(self, values: list[int], request: Any) -> Any:
        """Keys for the random generator, as the kernels take them. A recording draws its next ones by `request`."""
        return values

    def follow_stream(self) -> None:  # noqa: B027
        """Makes all later work wait for what the caller's stream has been given so far."""

    @abstractmethod
    def needs_staging(self, arrays: Sequence[Array]) -> list[int]:
        """The indices of those that are not contiguous float32."""

    @abstractmethod
    def load(self, sources: Sequence[Array], flats: Sequence[Array]) -> None:
        """From floats of any type and layout to flat float32."""

    @abstractmethod
    def store(self, flats: Sequence[Array], targets: Sequence[Array]) -> None:
        """The way back. Finite values stay finite."""

    @abstractmethod
    def divide(self, sources: Sequence[Array], divisor: int, targets: Sequence[Array]) -> None:
        """Between float64 arrays of equal sizes and any layout."""

    @abstractmethod
    def add_in_rank_order(self, parts: Sequence[Array], out: Array) -> None:
        """Halves are added as float32. One of the parts may be `out` itself."""

    @abstractmethod
    def root_means(self, sums: Array, count: int) -> list[Any]:
        """The square root of each float64 over `count`, in a form that the kernel `clip` takes for its limits."""

    @abstractmethod
    def mark_non_finite(
        self,
        peaks: Sequence[Array],
        targets: Sequence[Array],
        names: Sequence[str],
        stores: Sequence[Mapping[str, Any]],
    ) -> None:
        """Fills target i with NaN, and the stores' entries under name i with zeros, if a peak i is not finite."""

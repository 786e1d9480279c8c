"""A GPU as a device."""

from __future__ import annotations

import math
from functools import partial
from types import SimpleNamespace
from typing import Any, Mapping, Sequence

import numpy as np
import torch
import triton

from grace_dl.kernels import cpu
from grace_dl.kernels.arrays import ABSENT, Array, DeviceArray, on_host, place_of, split
from grace_dl.kernels.cuda import (
    bins,
    dense,
    fixed_point,
    levels,
    low_rank,
    moves,
    narrow_entries,
    outer,
    select,
    signs,
    sparse,
)
from grace_dl.kernels.cuda.elements import KINDS, forms_of
from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.kernels.cuda.recording import Recording
from grace_dl.kernels.cuda.tables import Keys
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOAT32, INT32

_MODULES = (bins, dense, fixed_point, levels, low_rank, narrow_entries, outer, select, signs, sparse, Launcher)
_KERNELS = {name: vars(module)[name] for module in _MODULES for name in cpu.__all__ if name in vars(module)}


class _Joiner:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._buffer = launcher, ABSENT

    def join(self, pieces: Sequence[Array]) -> DeviceArray:
        """Valid until the next call."""
        lengths = [piece.size for piece in pieces]
        total = sum(lengths)
        if self._buffer is ABSENT or not total <= self._buffer.size <= 4 * total:
            self._buffer = self._launcher.empty((total + total // 8,), INT32)
        joined, sources, targets = self._buffer[:total], [], []
        for piece, part in zip(pieces, split(joined, lengths)):
            if type(piece) is DeviceArray:
                sources.append(piece)
                targets.append(part)
            else:
                self._launcher.write(piece, part)
        self._launcher.over(moves.copy, sources, sources, targets)
        return joined


class Gpu(Device):
    span_values = math.inf
    out_of_memory = torch.cuda.OutOfMemoryError

    def __init__(self, place: torch.device) -> None:
        self.place, self._launcher = place, Launcher(place)
        self.kernels = SimpleNamespace(**{name: partial(each, self._launcher) for name, each in _KERNELS.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no memory, since the launcher's tables hold the original's addresses."""
        return Gpu, (self.place,)

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.place) if self.place.type == "cuda" else self.place
        return f"{name} with torch {torch.__version__} and Triton {triton.__version__}"

    def empty(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        return self._launcher.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        return self._launcher.zeros(shape, dtype)

    def room(self, name: str, length: int, dtype: Any) -> DeviceArray:
        return self._launcher.scratch(name, [length], dtype)[0]

    def adopt(self, array: Array) -> DeviceArray:
        if place_of(array) == self.place:
            return array
        copy = self.empty(array.shape, array.dtype)
        self.write(on_host(array), copy)
        return copy

    def write(self, values: np.ndarray, out: DeviceArray) -> None:
        self._launcher.write(values, out)

    def copy(self, sources: list[DeviceArray], targets: list[DeviceArray]) -> None:
        """Between contiguous arrays of four-byte types."""
        self._launcher.over(moves.copy, sources, sources, targets)

    def download_joined(self, pieces: Sequence[DeviceArray]) -> np.ndarray:
        lengths = [piece.size for piece in pieces]
        joined = self.room("to download", sum(lengths), INT32)
        self.copy(list(pieces), split(joined, lengths))
        return joined.to_host()

    def joiner(self) -> _Joiner:
        return _Joiner(self._launcher)

    def keys(self, values: list[int], request: Any) -> Keys:
        keys = Keys(values)
        keys.request = request
        return keys

    def new_recording(self) -> Recording:
        return Recording(self._launcher)

    def follow_stream(self) -> None:
        self._launcher.follow_stream()

    def needs_staging(self, arrays: Sequence[DeviceArray]) -> list[int]:
        return [index for index, each in enumerate(arrays) if each.strides or each.dtype != FLOAT32]

    def load(self, sources: Sequence[DeviceArray], flats: Sequence[DeviceArray]) -> None:
        self._launcher.over(moves.load, flats, list(sources), forms_of(sources), list(flats))

    def store(self, flats: Sequence[DeviceArray], targets: Sequence[DeviceArray]) -> None:
        self._launcher.over(moves.store, flats, list(flats), list(targets), forms_of(targets))

    def divide(self, sources: Sequence[DeviceArray], divisor: int, targets: Sequence[DeviceArray]) -> None:
        reading, writing = (list(sources), forms_of(sources)), (list(targets), forms_of(targets))
        self._launcher.over(moves.divide, sources, *reading, float(divisor), *writing)

    def add_in_rank_order(self, parts: Sequence[DeviceArray], out: DeviceArray) -> None:
        self._launcher.over(moves.add_in_rank_order, [out], list(parts), len(parts), KINDS[out.dtype], out)

    def root_means(self, sums: DeviceArray, count: int) -> list[DeviceArray]:
        # In the sums' own keeping, since each bucket needs its roots until its last round.
        roots = sums.remembered("roots", lambda: self.empty(sums.shape, FLOAT32))
        self._launcher.over(moves.root_means, [sums], sums, float(count), roots)
        return split(roots, [1] * len(roots))

    def mark_non_finite(
        self,
        peaks: Sequence[Array],
        targets: Sequence[Array],
        names: Sequence[str],
        stores: Sequence[Mapping[str, Any]],
    ) -> None:
        states = [store.get(name, ABSENT) for store in stores for name in names]
        results = list(targets), forms_of(targets)
        self._launcher.run(moves.mark_non_finite, len(targets), list(peaks), len(peaks), *results, states, len(stores))

"""The host's memory as a device."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Mapping, Sequence

import numpy as np

from grace_dl.kernels import cpu
from grace_dl.kernels.arrays import Array, on_host
from grace_dl.kernels.cpu.scratch import Joiner, aligned
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import BFLOAT16, FLOAT32, HALVES, LARGEST

_CHUNK = 1 << 14


def load_floats(source: np.ndarray, flat: np.ndarray) -> None:
    if source.dtype in HALVES:
        bits = source.view(np.uint16)
        if not bits.flags.c_contiguous:
            bits = _halves_like(source)
            np.copyto(bits, source.view(np.uint16))
        cpu.widen([bits.ravel()], source.dtype == BFLOAT16, [flat], 1.0, False)
    else:
        with np.errstate(over="ignore"):
            np.copyto(flat.reshape(source.shape), source, casting="same_kind")


def store_floats(flat: np.ndarray, target: np.ndarray) -> None:
    if target.dtype in HALVES:
        bits = target.view(np.uint16)
        packed = bits if bits.flags.c_contiguous else _halves_like(target)
        cpu.narrow([flat], [packed.ravel()], target.dtype == BFLOAT16, 1, LARGEST[FLOAT32], LARGEST[target.dtype])
        if packed is not bits:
            np.copyto(bits, packed)
    else:
        np.copyto(target, flat.reshape(target.shape))


def as_float32(array: np.ndarray) -> np.ndarray:
    """A contiguous copy."""
    copy = np.empty(array.shape, np.float32)
    load_floats(array, copy.ravel())
    return copy


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Contiguous float32 values in another float type."""
    if dtype == FLOAT32:
        return values
    result = np.empty(values.shape, dtype)
    store_floats(values.ravel(), result)
    return result


def _halves_like(array: np.ndarray) -> np.ndarray:
    return cpu.scratch("halves", [(array.size + 1) // 2])[0].view(np.uint16)[: array.size].reshape(array.shape)


def fill_with_nan(array: np.ndarray) -> None:
    if array.dtype == BFLOAT16:
        array.view(np.uint16).fill(0x7FC0)
    else:
        array.fill(math.nan)


class Host(Device):
    kernels = cpu
    place = None
    # Fewer would stay in the cache from one pass to the next, but cost more in Python than that saves.
    span_values = 1 << 21
    takes_feeds = True

    def __reduce__(self) -> str:
        """It is known by its identity, so a copy of a grace object shares it."""
        return "HOST"

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return aligned(np.empty, shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return aligned(np.zeros, shape, dtype)

    def room(self, name: str, length: int, dtype: Any) -> np.ndarray:
        return np.empty(length, dtype)

    def adopt(self, array: Array) -> np.ndarray:
        return on_host(array)

    def write(self, values: np.ndarray, out: np.ndarray) -> None:
        np.copyto(out, values)

    def download_joined(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(pieces)

    def joiner(self) -> Joiner:
        return Joiner()

    def needs_staging(self, arrays: Sequence[np.ndarray]) -> list[int]:
        return [index for index, each in enumerate(arrays) if each.dtype != FLOAT32 or not each.flags.c_contiguous]

    def load(self, sources: Sequence[np.ndarray], flats: Sequence[np.ndarray]) -> None:
        for source, flat in zip(sources, flats):
            load_floats(source, flat)

    def store(self, flats: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
        for flat, target in zip(flats, targets):
            store_floats(flat, target)

    def divide(self, sources: Sequence[np.ndarray], divisor: int, targets: Sequence[np.ndarray]) -> None:
        for source, target in zip(sources, targets):
            np.divide(source, divisor, out=target)

    def add_in_rank_order(self, parts: Sequence[np.ndarray], out: np.ndarray) -> None:
        for start in range(0, len(out), _CHUNK):
            pieces, target = [part[start : start + _CHUNK] for part in parts], out[start : start + _CHUNK]
            if out.dtype in HALVES:
                total, is_bfloat16 = cpu.scratch("sum", [len(target)]), out.dtype == BFLOAT16
                for rank, piece in enumerate(pieces):
                    cpu.widen([piece.view(np.uint16)], is_bfloat16, total, 1.0, rank > 0)
                cpu.narrow(total, [target.view(np.uint16)], is_bfloat16, 1, 0.0, 0.0)
            else:
                with np.errstate(over="ignore", invalid="ignore"):
                    target[:] = sum(pieces[1:], pieces[0])

    def root_means(self, sums: np.ndarray, count: int) -> list[float]:
        return np.sqrt(sums / count).tolist()

    def mark_non_finite(
        self,
        peaks: Sequence[Array],
        targets: Sequence[Array],
        names: Sequence[str],
        stores: Sequence[Mapping[str, Any]],
    ) -> None:
        for index in np.flatnonzero(~np.isfinite(peaks).all(axis=0)).tolist():
            fill_with_nan(targets[index])
            for store in stores:
                if names[index] in store:
                    store[names[index]].fill(0)


HOST: Device = Host()


class Devices(Dict[Any, Device]):
    """One grace object's workspace at each place, made when it is first needed. None is the host."""

    def __init__(self, make: Callable[[Any], Device]) -> None:
        super().__init__({None: HOST})
        self._make = make

    def __missing__(self, place: Any) -> Device:
        self[place] = self._make(place)
        return self[place]

"""Calls into parts that a user wrote, one tensor at a time and on the gradient's device, checking what they return."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, NamedTuple, Optional, Sequence

import numpy as np

from grace_dl.compat.parts import Compressor, defined_by_user
from grace_dl.errors import GraceError
from grace_dl.framework import Tensor
from grace_dl.kernels.arrays import Array, place_of
from grace_dl.kernels.device import Device
from grace_dl.kernels.host import HOST, as_float32
from grace_dl.methods.gauge import Gauge
from grace_dl.state.store import StateStore

#: Takes what was compressed, and what its payload stands for.
Measure = Optional[Callable[[Array, Array], None]]


def measuring(gauge: Gauge | None, name: str) -> Measure:
    return partial(gauge.add, name) if gauge else None


class Compressed(NamedTuple):
    tensors: Sequence[Tensor]
    ctx: Any
    #: Of the tensor that it stands for, where that is known.
    shape: tuple[int, ...] | None
    #: A tensor on the device where the user's code works, and where we work on its results.
    like: Tensor
    device: Device = HOST
    name: str = ""


def unscaled(store: StateStore, source: Array, device: Device, scale: float) -> tuple[Array, bool]:
    """A copy of a gradient that users' parts may keep or write into, and whether it is finite."""
    copy = store.framework.working_copy(source, device)
    values = store.framework.operand(copy)
    if scale != 1:
        values /= scale
    return copy, bool((np.isfinite(values) if device is HOST else abs(values) < math.inf).all())


def compress(store: StateStore, tensor: Tensor, name: str, shape: tuple[int, ...]) -> Compressed:
    compressor, framework = store.compressor, store.framework
    returned = compressor.compress(tensor, name)
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2
    if not (is_pair and isinstance(returned[0], (tuple, list)) and all(map(framework.is_tensor, returned[0]))):
        raise GraceError(
            f"{type(compressor).__name__}.compress must return (tensors, ctx), where tensors is a list of "
            f"{framework.name} tensors, but returned {_outline(returned)} for {name!r}."
        )
    return Compressed(returned[0], returned[1], shape, tensor, name=name)


def _outline(value: Any) -> str:
    return f"({', '.join(map(_outline, value[:4]))})" if isinstance(value, (tuple, list)) else type(value).__name__


def compress_with_memory(
    store: StateStore, values: Array, name: str, like: Tensor, measure: Measure = None
) -> Compressed:
    memory, framework, device = store.memory, store.framework, store.devices[place_of(values)]
    store.ledger.device = device
    try:
        tensor = memory.compensate(framework.to_tensor(values, like), name)
        framework.require_tensor(tensor, values.shape, f"{type(memory).__name__}.compensate")
        before = framework.to_array(tensor).copy() if measure else None
        compressed = compress(store, tensor, name, values.shape)
        memory.update(tensor, name, store.compressor, compressed.tensors, compressed.ctx)
    finally:
        store.ledger.device = HOST
    compressed = compressed._replace(like=like, device=device)
    if measure and before is not None:
        measure(as_float32(before), decompress(store, arrays_of(store, compressed), compressed))
    return compressed


def arrays_of(store: StateStore, compressed: Compressed) -> list[np.ndarray]:
    """A payload is packed and sent from the host."""
    arrays = [store.framework.to_array(tensor) for tensor in compressed.tensors]
    store.ledger.gauge.users_bytes[compressed.name] = sum(array.nbytes for array in arrays)
    return arrays


def decompress(store: StateStore, payload: Sequence[np.ndarray], own: Compressed) -> Array:
    """Any rank's payload, with this rank's context."""
    framework, compressor = store.framework, store.compressor
    result = compressor.decompress([framework.to_tensor(array.copy(), own.like) for array in payload], own.ctx)
    return framework.copy_of_result(result, own.shape, f"{type(compressor).__name__}.decompress", own.device)


def averages(store: StateStore) -> bool:
    return bool(getattr(store.compressor, "average", True))


def divided(store: StateStore, total: Array, ranks: int) -> Array:
    """In place."""
    values = store.framework.operand(total)
    values /= ranks
    return total


def combine(store: StateStore, payloads: Sequence[Sequence[np.ndarray]], own: Compressed) -> Array:
    """The result from all ranks' payloads."""
    framework, compressor = store.framework, store.compressor
    if hasattr(compressor, "aggregate") and defined_by_user(compressor, Compressor, ["aggregate"]):
        tensors = [framework.to_tensor(decompress(store, payload, own), own.like) for payload in payloads]
        shape, source = tuple(map(int, tensors[0].shape)), f"{type(compressor).__name__}.aggregate"
        total = framework.copy_of_result(compressor.aggregate(tensors), shape, source, own.device)
    else:
        total = decompress(store, payloads[0], own)
        values = framework.operand(total)
        for payload in payloads[1:]:
            values += framework.operand(decompress(store, payload, own))
    return divided(store, total, len(payloads) if averages(store) else 1)

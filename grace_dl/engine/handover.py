"""Gradient that was left unsent reaches the results, also when the plan no longer reads the state that holds it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from grace_dl.engine.builtin import as_float32, checked_array, converted
from grace_dl.engine.pairing import Pairing, Store
from grace_dl.engine.routes import Router
from grace_dl.kernels import cpu
from grace_dl.kernels.arrays import Array, on_host, place_of
from grace_dl.kernels.dtypes import FLOAT64, FLOATS
from grace_dl.methods.job import Spec
from grace_dl.methods.schemes.sliced import SLICE_RESIDUALS, slice_name, slice_of


class Unread(NamedTuple):
    """The names of a plan's tensors whose state it does not read."""

    #: They bypass the memory.
    memory: frozenset[str]
    #: They do not go by alltoall, which has a second residual.
    second_residual: frozenset[str]


class Handover:
    """Adds such a residual to its tensor's next gradient.

    It stays in the state until that step has succeeded, so neither a checkpoint nor a failed step loses it.
    """

    def __init__(self, pairing: Pairing, specs: Sequence[Spec], unread: Unread) -> None:
        self._pairing, self._unread, self._second = pairing, unread, pairing.own[SLICE_RESIDUALS]
        self._delivered: list[tuple[Store, str]] = []
        self._stores = [store for path, store in pairing.stores().items() if path.startswith("memory.")]
        if pairing.fused:
            merge_second_residuals(pairing, [spec.name for spec in specs if self._is_merged(spec.name)])

    @classmethod
    def if_needed(cls, pairing: Pairing, specs: Sequence[Spec], unread: Unread) -> Handover | None:
        if pairing.fused and not pairing.ledger.sliced_among:
            residuals, second = pairing.memory._state.get("residuals", {}), pairing.own[SLICE_RESIDUALS]
            if residuals.keys().isdisjoint(unread.memory) and second.keys().isdisjoint(unread.second_residual):
                return None
        return cls(pairing, specs, unread)

    def _is_merged(self, name: str) -> bool:
        return name in self._unread.second_residual and name not in self._unread.memory

    def with_unsent(self, spec: Spec, gradient: Array, scale: float) -> Array:
        """The gradient itself if nothing is left for it, or else a new array on its device."""
        pairing, ledger = self._pairing, self._pairing.ledger
        found = [(where, self._take(key, where, spec)) for key, where in self._unread_entries(spec)]
        if spec.name in self._unread.second_residual and spec.name in self._second:
            # It is a part of the mean, which this rank alone holds.
            weight = ledger.world * (pairing.gain if pairing.fused else 1)
            left_out, own = on_host(self._second[spec.name]), slice_of(spec.size, ledger.rank, ledger.world)
            found.append((own, _times(left_out, weight) if len(left_out) == own.stop - own.start else None))
            self._delivered.append((self._second, spec.name))
        parts = [(where, values) for where, values in found if values is not None]
        if not parts:
            return gradient
        total, source = np.zeros(spec.size, np.float32), on_host(gradient)
        for where, values in parts:
            cpu.add_scaled([values], [total[where]], scale, True)
        if spec.dtype == FLOAT64:
            return spec.device.adopt(np.asarray(source + total.reshape(spec.shape)))
        # In this order the sum saturates, and yet an inf in the gradient stays one.
        cpu.add_scaled([as_float32(source).ravel()], [total], 1.0, True)
        return spec.device.adopt(converted(total.reshape(spec.shape), spec.dtype))

    def forget_what_was_sent(self) -> None:
        for store, key in self._delivered:
            store.pop(key, None)

    def _unread_entries(self, spec: Spec) -> list[tuple[str, slice]]:
        """The names under which the memory may hold a part of a tensor, and which this step does not use."""
        name, ledger = spec.name, self._pairing.ledger
        bypasses = name in self._unread.memory
        in_slices = not (self._pairing.fused or bypasses or name in self._unread.second_residual)
        entries = [(name, slice(0, spec.size))] if bypasses or in_slices else []
        for world in sorted(ledger.sliced_among - {ledger.world} if in_slices else ledger.sliced_among):
            entries += [(slice_name(name, owner, world), slice_of(spec.size, owner, world)) for owner in range(world)]
        return entries

    def _take(self, key: str, where: slice, spec: Spec) -> np.ndarray | None:
        """What the memory holds under a name, flat and in the results' unit."""
        pairing, stores = self._pairing, [store for store in self._stores if key in store]
        if not stores:
            return None
        if pairing.has_builtin_memory:
            # The last kind is what gets compressed. DGC clears its momentum where it has sent.
            held = list(pairing.memory._state.values())[-1].get(key)
            beta = getattr(pairing.feedback, "beta", 1.0)
        else:
            shape = spec.shape if key == spec.name else (where.stop - where.start,)
            held, beta = self._ask_users_memory(key, shape, [store[key] for store in stores]), 1.0
        if held is not None or pairing.has_builtin_memory:
            self._delivered += [(store, key) for store in stores]
        fits = held is not None and held.size == where.stop - where.start
        return _times(on_host(held), beta * pairing.gain) if fits else None

    def _ask_users_memory(self, key: str, shape: tuple[int, ...], entries: list[Any]) -> np.ndarray | None:
        """It holds what it would add to a gradient of zeros."""
        framework, memory = self._pairing.framework, self._pairing.memory
        tensors = [entry for entry in entries if framework.is_tensor(entry)]
        arrays = [*map(framework.to_array, tensors), *(each for each in entries if isinstance(each, np.ndarray))]
        if not any(array.dtype in FLOATS and as_float32(array).any() for array in arrays):
            return None
        zeros = framework.to_tensor(np.zeros(shape, np.float32), tensors[0] if tensors else None)
        source = f"{type(memory).__name__}.compensate"
        held = as_float32(checked_array(framework, memory.compensate(zeros, key), shape, source))
        return held if held.any() else None


def _times(values: np.ndarray, factor: float) -> np.ndarray:
    """Flat, and finite where the values are."""
    product = np.empty(values.size, np.float32)
    cpu.add_scaled([values.ravel()], [product], float(factor), False)
    return product


def merge_second_residuals(pairing: Pairing, names: Sequence[str]) -> None:
    """Moves what alltoall's second compression left out into a built-in memory's residual."""
    ledger, second = pairing.ledger, pairing.own[SLICE_RESIDUALS]
    residuals = pairing.memory._state.get("residuals", {})
    for name in [name for name in names if name in second and name in residuals]:
        whole, left_out = as_float32(on_host(residuals[name])), on_host(second.pop(name))
        own = whole.ravel()[slice_of(whole.size, ledger.rank, ledger.world)]
        if own.shape == left_out.shape:
            cpu.add_scaled([left_out], [own], float(ledger.world), True)
            residuals[name] = whole


def change_unit(pairing: Pairing, factor: float, router: Router | None = None) -> None:
    """Multiplies the residuals that are kept in units of efsignsgd's `lr`."""
    for store in [pairing.memory._state["residuals"], *([pairing.own[SLICE_RESIDUALS]] if pairing.fused else [])]:
        for name, residual in list(store.items()):
            if router and place_of(residual) is not None:
                device = router.device_at(residual.place, pairing.framework.device)
                device.follow_stream()
                device.kernels.add_scaled([residual.ravel()], [residual.ravel()], factor, False)
            else:
                store[name] = _times(on_host(residual), factor).reshape(residual.shape)

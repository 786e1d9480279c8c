"""Gradient that was left unsent reaches the results, also when the plan no longer reads the state that holds it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from grace_dl.kernels import cpu
from grace_dl.kernels.arrays import Array, on_host, place_of
from grace_dl.kernels.dtypes import FLOAT64, FLOATS
from grace_dl.kernels.host import as_float32, converted
from grace_dl.methods.job import Spec
from grace_dl.methods.schemes.sliced import SLICE_RESIDUALS, slice_name, slice_of
from grace_dl.state.store import StateStore, Table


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

    def __init__(self, store: StateStore, specs: Sequence[Spec], unread: Unread) -> None:
        self._store, self._unread, self._second = store, unread, store.by_kind[SLICE_RESIDUALS]
        self._delivered: list[tuple[Table, str]] = []
        self._tables = [table for path, table in store.own_tables().items() if path.startswith("memory.")]
        merge_second_residuals(store, [spec.name for spec in specs if self._is_merged(spec.name)])

    @classmethod
    def if_needed(cls, store: StateStore, specs: Sequence[Spec], unread: Unread) -> Handover | None:
        if not store.method.users_scheme and not store.ledger.sliced_among:
            residuals, second = store.memory_tables.get("residuals", {}), store.by_kind[SLICE_RESIDUALS]
            if residuals.keys().isdisjoint(unread.memory) and second.keys().isdisjoint(unread.second_residual):
                return None
        return cls(store, specs, unread)

    def _is_merged(self, name: str) -> bool:
        return name in self._unread.second_residual and name not in self._unread.memory

    def with_unsent(self, spec: Spec, gradient: Array, scale: float) -> Array:
        """The gradient itself if nothing is left for it, or else a new array on its device."""
        store, ledger = self._store, self._store.ledger
        found = [(where, self._take(key, where, spec)) for key, where in self._unread_entries(spec)]
        if spec.name in self._unread.second_residual and spec.name in self._second:
            # It is a part of the mean, which this rank alone holds.
            weight = ledger.world * (1 if store.method.users_scheme else store.gain)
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
        for table, key in self._delivered:
            table.pop(key, None)

    def _unread_entries(self, spec: Spec) -> list[tuple[str, slice]]:
        """The names under which the memory may hold a part of a tensor, and which this step does not use."""
        name, ledger = spec.name, self._store.ledger
        bypasses = name in self._unread.memory
        in_slices = self._store.method.users_scheme and not (bypasses or name in self._unread.second_residual)
        entries = [(name, slice(0, spec.size))] if bypasses or in_slices else []
        for world in sorted(ledger.sliced_among - {ledger.world} if in_slices else ledger.sliced_among):
            entries += [(slice_name(name, owner, world), slice_of(spec.size, owner, world)) for owner in range(world)]
        return entries

    def _take(self, key: str, where: slice, spec: Spec) -> np.ndarray | None:
        """What the memory holds under a name, flat and in the results' unit."""
        store, tables = self._store, [table for table in self._tables if key in table]
        if not tables:
            return None
        if store.has_builtin_memory:
            # The last kind is what gets compressed. DGC clears its momentum where it has sent.
            held = list(store.memory_tables.values())[-1].get(key)
            beta = getattr(store.method.feedback, "beta", 1.0)
        else:
            shape = spec.shape if key == spec.name else (where.stop - where.start,)
            held, beta = self._ask_users_memory(key, shape, [table[key] for table in tables]), 1.0
        if held is not None or store.has_builtin_memory:
            self._delivered += [(table, key) for table in tables]
        fits = held is not None and held.size == where.stop - where.start
        return _times(on_host(held), beta * store.gain) if fits else None

    def _ask_users_memory(self, key: str, shape: tuple[int, ...], entries: list[Any]) -> np.ndarray | None:
        """It holds what it would add to a gradient of zeros."""
        framework, memory = self._store.framework, self._store.memory
        tensors = [entry for entry in entries if framework.is_tensor(entry)]
        arrays = [*map(framework.to_array, tensors), *(each for each in entries if isinstance(each, np.ndarray))]
        if not any(array.dtype in FLOATS and as_float32(array).any() for array in arrays):
            return None
        zeros = framework.to_tensor(np.zeros(shape, np.float32), tensors[0] if tensors else None)
        source = f"{type(memory).__name__}.compensate"
        held = as_float32(framework.checked_array(memory.compensate(zeros, key), shape, source))
        return held if held.any() else None


def _times(values: np.ndarray, factor: float) -> np.ndarray:
    """Flat, and finite where the values are."""
    product = np.empty(values.size, np.float32)
    cpu.add_scaled([values.ravel()], [product], float(factor), False)
    return product


def merge_second_residuals(store: StateStore, names: Sequence[str]) -> None:
    """Moves what alltoall's second compression left out into a built-in memory's residual."""
    ledger, second = store.ledger, store.by_kind[SLICE_RESIDUALS]
    residuals = {} if store.method.users_scheme else store.memory_tables.get("residuals", {})
    for name in [name for name in names if name in second and name in residuals]:
        whole, left_out = as_float32(on_host(residuals[name])), on_host(second.pop(name))
        own = whole.ravel()[slice_of(whole.size, ledger.rank, ledger.world)]
        if own.shape == left_out.shape:
            cpu.add_scaled([left_out], [own], float(ledger.world), True)
            residuals[name] = whole


def change_unit(store: StateStore, factor: float) -> None:
    """Multiplies the residuals that are kept in units of efsignsgd's `lr`."""
    second = [] if store.method.users_scheme else [store.by_kind[SLICE_RESIDUALS]]
    for table in [store.memory_tables["residuals"], *second]:
        for name, residual in list(table.items()):
            if place_of(residual) is not None:
                device = store.devices[residual.place]
                device.follow_stream()
                device.kernels.add_scaled([residual.ravel()], [residual.ravel()], factor, False)
            else:
                table[name] = _times(residual, factor).reshape(residual.shape)

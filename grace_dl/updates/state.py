"""The shared weights, and what else an exchange of updates keeps between rounds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Mapping, NamedTuple

import numpy as np

from grace_dl.framework import Tensor
from grace_dl.kernels.arrays import Array, on_host, place_of
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOAT64, HALVES
from grace_dl.kernels.host import HOST, as_float32, store_floats
from grace_dl.methods.job import State
from grace_dl.updates.model import Model
from grace_dl.updates.rule import Rule


class Update(NamedTuple):
    """One tensor's part of a round, flat and decoded."""

    mean: np.ndarray
    sent: np.ndarray
    rule: Rule


def widened(weights: np.ndarray) -> np.ndarray:
    """A contiguous copy, in the type of the shared weights."""
    return np.array(weights, order="C") if weights.dtype == FLOAT64 else as_float32(weights)


def write(model: Model, tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """Takes values of the tensor's own type, or widened ones. Returns what the tensor then holds."""
    target = model.open(tensor, on_host=True)
    if target.dtype in HALVES and values.dtype != target.dtype:
        store_floats(as_float32(values).ravel(), target)
    else:
        np.copyto(target, values.reshape(target.shape))
    model.commit(target, tensor)
    return target


@dataclass
class UpdateState:
    """Its tables are by tensor name. The methods here are for rare events, and work on the host."""

    steps: int = 0
    #: What `every=auto` chose: the interval, the reason, and the count of steps by then.
    choice: tuple[int, str, int] | None = None
    #: These two are bit for bit the same on all ranks.
    shared: dict[str, Array] = field(default_factory=dict)
    momentum: dict[str, Array] = field(default_factory=dict)
    #: What half-precision weights could not hold of the outer steps. It counts as a part of them.
    rounding: dict[str, Array] = field(default_factory=dict)
    #: A round that has arrived but is not due yet, where it could not stay in its payloads.
    waiting: dict[str, Update] = field(default_factory=dict)
    #: The tensors whose shared weights have started anew on this rank since the last payload, and before it.
    restarted: set[str] = field(default_factory=set)
    announced: set[str] = field(default_factory=set)

    @property
    def tables(self) -> State:
        return {"shared": self.shared, "momentum": self.momentum, "rounding": self.rounding}

    def fit_to(self, weights: Mapping[str, Array], device: Device) -> None:
        """Gives the tables the types that the weights need, and brings them to a device."""
        for name, array in [item for item in weights.items() if item[1].dtype != self.shared[item[0]].dtype]:
            dtype = FLOAT64 if array.dtype == FLOAT64 else np.dtype(np.float32)
            if self.shared[name].dtype != dtype:
                self.shared[name] = on_host(self.shared[name]).astype(dtype)
            if array.dtype in HALVES and name not in self.rounding:
                self.rounding[name] = HOST.zeros(array.shape, np.float32)
        for table in self.tables.values():
            for name in [name for name, array in table.items() if place_of(array) != device.place]:
                table[name] = device.adopt(table[name])

    def start_from(self, model: Model, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            self.forget([name])
            self.shared[name] = widened(model.read(tensor, on_host=True))

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            for table in (self.shared, self.momentum, self.rounding, self.waiting):
                table.pop(name, None)

    def weights_of(self, model: Model, name: str, tensor: Tensor) -> np.ndarray:
        weights = widened(model.read(tensor, on_host=True))
        return np.asarray(weights + on_host(self.rounding[name])) if name in self.rounding else weights

    def set_weights(self, model: Model, name: str, tensor: Tensor, values: np.ndarray) -> None:
        held = write(model, tensor, values)
        if held.dtype in HALVES:
            self.rounding[name] = np.asarray(np.nan_to_num(as_float32(values) - as_float32(held)))

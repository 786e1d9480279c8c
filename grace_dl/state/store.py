"""A method's state between steps: tables of arrays by tensor name, and the one way to roll them back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable, MutableMapping, NamedTuple, Sequence

import numpy as np

from grace_dl.framework import Framework
from grace_dl.kernels.arrays import DeviceArray, split
from grace_dl.kernels.dtypes import FLOAT32
from grace_dl.kernels.host import Devices
from grace_dl.methods.job import State
from grace_dl.methods.memories import EFSignFeedback
from grace_dl.methods.method import Method
from grace_dl.methods.schemes.sliced import SLICE_RESIDUALS, sliced_names
from grace_dl.state.ledger import Ledger

Table = MutableMapping[str, Any]
SLICES = f"communicator.{SLICE_RESIDUALS}"


class Kind(NamedTuple):
    """What the arrays of a table are."""

    #: Gradient that has not been sent yet. A user's table may be that too.
    is_unsent: bool = True
    is_same_on_all_ranks: bool = False
    has_tensors_size: bool = False


_KINDS = {
    "residuals": Kind(has_tensors_size=True),
    "gradients": Kind(has_tensors_size=True),
    "momentums": Kind(is_unsent=False, has_tensors_size=True),
    "q_memory": Kind(is_unsent=False, is_same_on_all_ranks=True),
}


def kind_of(path: str) -> Kind:
    """A table's path is its part's, then its name: `memory.residuals`, or `layers[*.bias].memory.residuals`."""
    return _KINDS.get(path.rpartition(".")[2], Kind())


def prefix_of(layer: str) -> str:
    return f"layers[{layer}]." if layer else ""


def split_path(path: str) -> tuple[str, str]:
    """The prefix that names a layer, if any, and the rest."""
    prefix, end, rest = path.rpartition("].")
    return prefix + end, rest


@dataclass
class StateStore:
    """The tables of one method, with those of `layers` below it.

    The tables themselves belong to GRACE's parts, which also work on their own. A store is made anew for each use,
    since a script may replace a part.
    """

    method: Method
    framework: Framework
    ledger: Ledger
    devices: Devices
    compressor: Any
    memory: Any
    #: By path: those two, and the parts that they wrap.
    parts: dict[str, Any]
    #: By path: the built-in parts' float32 arrays.
    builtin_tables: dict[str, Table]
    #: No method of the memory is a user's.
    has_builtin_memory: bool
    layers: dict[str, StateStore] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: What the kernels get: the tables of the outermost parts, by their names.
        self.by_kind: State = self._named(["communicator", "compressor", "memory"])

    def _named(self, owners: Sequence[str]) -> Any:
        paths = [(path.rpartition("."), table) for path, table in self.builtin_tables.items()]
        return {name: table for (owner, _, name), table in paths if owner in owners}

    @property
    def memory_tables(self) -> State:
        return self._named(["memory"])

    @property
    def gain(self) -> float:
        """What turns a residual into the results' unit. A user's compressor has to do that itself."""
        return self.method.feedback.gain if self.method.codec and self.method.feedback else 1.0

    @property
    def unit(self) -> float | None:
        """The `lr` by which the residuals are multiplied, if the results are divided by it."""
        codec, feedback = self.method.codec, self.method.feedback
        return feedback.lr if codec and isinstance(feedback, EFSignFeedback) else None

    def all(self) -> list[StateStore]:
        return [self, *self.layers.values()]

    def users_tables(self) -> dict[str, Table]:
        """The dicts on users' parts. Their entries under a tensor's name count as that tensor's state."""
        return {
            f"{path}.{attribute}": value
            for path, part in self.parts.items()
            for attribute, value in getattr(part, "__dict__", {}).items()
            if isinstance(value, dict) and attribute not in ("_state", "_from_memory")
        }

    def own_tables(self) -> dict[str, Table]:
        return {**self.builtin_tables, **self.users_tables()}

    def with_layers(self, by_path: Any) -> dict[str, Any]:
        """What `by_path(store)` gives for this store and those of its layers, under their whole paths."""
        return {
            prefix_of(store.method.layer) + path: value
            for store in self.all()
            for path, value in by_path(store).items()
        }

    def tables(self) -> dict[str, Table]:
        return self.with_layers(StateStore.own_tables)

    def forget(self, names: Iterable[str]) -> None:
        tables = self.tables().values()
        for name in names:
            for table in tables:
                table.pop(name, None)

    def save_point(self, names: Sequence[str], copied: Any) -> SavePoint:
        """Entries of the type or types `copied` may be written into before it is restored. Others only get replaced."""
        slices = any(each.method.users_scheme and each.method.route == "alltoall" for each in self.all())
        worlds = self.ledger.sliced_among | ({self.ledger.world} if slices else set())
        in_slices = [each for name in names for world in worlds for each in sliced_names(name, world)]
        return SavePoint(self, list(dict.fromkeys([*names, *in_slices])), copied)


class SavePoint:
    """The state of some tensors as it was."""

    def __init__(self, store: StateStore, names: Sequence[str], copied: Any) -> None:
        self._store, self._names = store, names
        self._entries = {
            path: {name: table[name] for name in names if name in table} for path, table in store.tables().items()
        }
        on_gpus: dict[Any, list[DeviceArray]] = {}
        for entries in self._entries.values():
            for name, entry in [item for item in entries.items() if isinstance(item[1], copied)]:
                if type(entry) is DeviceArray:
                    on_gpus.setdefault(entry.place, []).append(entry)
                else:
                    entries[name] = self._copy(entry)
        # A GPU's arrays are written back, since a recorded step knows them by their addresses.
        self._backups = []
        for place, arrays in on_gpus.items():
            device: Any = store.devices[place]
            sizes = [array.size for array in arrays]
            self._backups.append((device, split(device.empty((sum(sizes),), FLOAT32), sizes), arrays))
            device.copy(arrays, self._backups[-1][1])

    def _copy(self, entry: Any) -> Any:
        framework = self._store.framework
        if framework.is_tensor(entry):
            return framework.to_tensor(framework.to_array(entry).copy(), entry)
        return entry.copy() if isinstance(entry, np.ndarray) else entry

    def restore(self) -> None:
        for device, copies, arrays in self._backups:
            device.copy(copies, arrays)
        self._store.forget(self._names)
        for path, table in self._store.tables().items():
            table.update(self._entries.get(path, {}))

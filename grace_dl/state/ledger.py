"""What a grace object knows of its tensors and its place in the job."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

import numpy as np

from grace_dl.errors import CheckpointError, GraceError
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOATS, name_of
from grace_dl.kernels.host import HOST
from grace_dl.methods.gauge import Gauge
from grace_dl.methods.job import Spec
from grace_dl.state.names import SavedNames, renamed

#: Positions travel as int32.
MOST_VALUES = 2**31 - 1
#: Far above any model. A script that makes up a new name each step gets here, before it runs out of memory.
MOST_TENSORS = 2**20
MOST_RANKS = 2**20


@dataclass
class Ledger:
    seed: int = 0
    rank: int = 0
    world: int = 1
    scale: float = 1.0
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)
    #: The bounds that the ranks agreed on for DGC's clipping in this step.
    limits: dict[str, float] = field(default_factory=dict)
    #: How often a built-in `compress` has met each name in this step. Each call gets random numbers of its own.
    draws: dict[str, int] = field(default_factory=dict)
    #: Where a built-in memory is to work while a user's compressor has it called.
    device: Device = HOST
    dense_bytes: int = 0
    sent_bytes: int = 0
    gauge: Gauge = field(default_factory=Gauge)
    #: The tensors that the script has given, in its order. A checkpoint may have brought others.
    met: dict[str, Spec] = field(default_factory=dict)
    #: The names of the checkpoint that was loaded, for as long as the script has given none of them.
    awaited: set[str] = field(default_factory=set)
    unclaimed: SavedNames = field(default_factory=lambda: SavedNames({}))
    #: The numbers of ranks among which tensors have been sliced for users' parts, now or before a checkpoint.
    sliced_among: set[int] = field(default_factory=set)
    #: A checkpoint, and the rank and number of ranks for which it was applied, until a step shows the real ones.
    loaded: tuple[Any, tuple[int, int]] | None = None

    def stats(self) -> dict[str, int]:
        steps = max(self.steps.values(), default=0)
        return {"steps": steps, "dense_bytes": self.dense_bytes, "sent_bytes": self.sent_bytes}

    def rename(self, new_names: Mapping[str, str]) -> None:
        for table in (self.shapes, self.numbers, self.steps):
            self.move_entries(table, new_names)
        if self.awaited:
            self.awaited = {renamed(name, new_names) for name in self.awaited}

    def move_entries(self, table: Any, new_names: Mapping[str, str]) -> None:
        names = list(table if self.sliced_among else new_names)
        moving = [name for name in names if name in table and renamed(name, new_names) != name]
        table.update({renamed(name, new_names): table.pop(name) for name in moving})

    def model(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the script has given."""
        return {name: shape for name, shape in self.shapes.items() if name in self.met}

    def check(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if dtype not in FLOATS:
            raise GraceError(f"{name!r} holds {name_of(dtype)}, but only floats can be compressed. Convert it first.")
        if self.shapes.get(name, shape) != shape:
            raise GraceError(
                f"{name!r} has shape {shape}, but this grace object, or the checkpoint that it loaded, knows that name "
                f"with shape {self.shapes[name]}. Give each tensor its own name, and each model its own grace object."
            )
        if Spec(name, shape, dtype, 0).size > MOST_VALUES:
            raise GraceError(f"{name!r} has shape {shape}, above the limit of {MOST_VALUES} values. Split it.")
        self._check_count(name not in self.shapes)
        # One new name may be a layer that was unfrozen. Once a name comes round again, the whole model has passed.
        if self.awaited and name not in self.awaited and self.steps.get(name):
            raise CheckpointError(
                f"The checkpoint is of another model: it has {min(self.awaited)!r}, and none of this one's tensors, "
                f"such as {name!r}. Load this model's checkpoint, or build a new grace object."
            )

    def _check_count(self, new_tensors: int) -> None:
        if len(self.shapes) + new_tensors > MOST_TENSORS:
            raise GraceError(
                f"A grace object takes {MOST_TENSORS} tensors at most. Give a tensor the same name at every step."
            )

    def enter_all(self, described: Sequence[tuple[str, tuple[int, ...], np.dtype]]) -> list[Spec]:
        """Enters all of the tensors, or none."""
        self._check_count(sum(name not in self.shapes for name, _, _ in described))
        for each in described:
            self.check(*each)
        return [self.enter(*each) for each in described]

    def enter(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Spec:
        self.check(name, shape, dtype)
        self.shapes[name] = shape
        self.steps.setdefault(name, 0)
        if name in self.awaited:
            self.awaited = set()
        spec = self.met[name] = Spec(name, shape, dtype, self.numbers.setdefault(name, len(self.numbers)))
        return spec

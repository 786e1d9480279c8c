"""Which of a model's tensors the rounds exchange."""

from __future__ import annotations

from typing import Callable, Collection, Mapping

import numpy as np

from grace_dl.engine.session import Session
from grace_dl.framework import Tensor
from grace_dl.kernels.dtypes import HALVES
from grace_dl.state.names import SavedNames
from grace_dl.state.store import StateStore
from grace_dl.updates.model import Model
from grace_dl.updates.state import widened, write


class Members:
    """The parameters and the running statistics. One that is frozen later stays, since the ranks' copies differ."""

    def __init__(
        self, model: Model, once_trained: Collection[str], session: Session, read_store: Callable[[], StateStore]
    ) -> None:
        self.model, self.source = model, model.tensors()
        parameters, statistics, others = self.source
        self.everything: dict[str, Tensor] = {**parameters, **statistics, **others}
        self.others = {name: tensor for name, tensor in others.items() if name not in once_trained}
        self.tensors = {name: tensor for name, tensor in self.everything.items() if name not in self.others}
        self.statistics = frozenset(statistics)
        session.register(list(self.tensors.items()), read_store)
        specs = session.registered[next(iter(self.tensors))].specs if self.tensors else []
        self.specs = sorted(specs, key=lambda spec: spec.number)
        #: What a step's gradients would take.
        self.dense_bytes = sum(spec.size * spec.dtype.itemsize for spec in specs if spec.name in parameters)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(map(int, tensor.shape)) for name, tensor in self.everything.items()}

    def read(self, name: str) -> np.ndarray:
        return self.model.read(self.everything[name], on_host=True)

    def write_saved(self, weights: Mapping[str, np.ndarray]) -> None:
        """Under their names in a checkpoint, which may have had other wrappers."""
        shapes = self.shapes
        new_names = SavedNames({name: array.shape for name, array in weights.items()}).new_names(shapes)
        for old, values in weights.items():
            name = new_names.get(old, old)
            if shapes.get(name) == values.shape:
                is_half = values.dtype in HALVES
                write(self.model, self.everything[name], widened(values) if is_half else values)
        self.model.drop_copies()

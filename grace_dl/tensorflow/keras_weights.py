"""Finds the rest of a model from the variables that an optimizer trains."""

from __future__ import annotations

import gc
import re
from collections import Counter
from typing import Any, Iterable, Sequence

import keras

from grace_dl.updates.model import Tensors


def plain(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras variable. It is the same object each time."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def _layers_around(trained: Sequence[Any]) -> list[Any]:
    """The layers that hold some of these variables, and none that another optimizer may train. Outer ones are first.

    Keras shows an optimizer no model, and a variable does not know its layer, so only the collector can tell.
    """
    places = {id(plain(variable)): place for place, variable in enumerate(trained)}
    found = []
    for layer in gc.get_objects():
        # isinstance would wake up lazy modules, and fail on dead proxies.
        if not issubclass(type(layer), keras.Layer) or "_layers" not in vars(layer):
            continue
        weights = layer.weights
        ours = [places[id(plain(weight))] for weight in weights if id(plain(weight)) in places]
        if ours and all(id(plain(weight)) in places for weight in layer.trainable_weights):
            found.append(((min(ours), -len(weights)), layer))
    return [layer for _, layer in sorted(found, key=lambda pair: pair[0])]


def _statistics_of(layers: Iterable[Any]) -> set[int]:
    """A frozen layer's do not move, so they need no average."""
    return {
        id(plain(weight))
        for outer in layers
        for layer in outer._flatten_layers()
        if layer.trainable
        for weight in layer._non_trainable_variables
        if isinstance(layer, keras.layers.BatchNormalization) or weight.name.startswith("moving_")
    }


class Weights:
    """Sorts and names the variables. Each keeps its name, and one that was trained stays a parameter."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Any]] = {}
        self._uses: Counter[str] = Counter()
        self._trained: set[int] = set()

    def around(self, trained: Sequence[Any], local: Iterable[Any]) -> Tensors:
        layers = _layers_around(trained)
        for variable in [*(weight for layer in layers for weight in layer.weights), *trained]:
            self._name(variable)
        self._trained.update(id(plain(variable)) for variable in trained)
        statistics, left_out = _statistics_of(layers), {id(variable) for variable in local}
        tensors = Tensors({}, {}, {})
        for key, (name, variable) in self._known.items():
            if key in left_out or not (variable.dtype.is_numeric or variable.dtype.is_bool):
                continue
            if key in self._trained:
                tensors.parameters[name] = variable
            elif key in statistics and variable.dtype.is_floating:
                tensors.statistics[name] = variable
            else:
                tensors.others[name] = variable
        return tensors

    def _name(self, variable: Any) -> None:
        if id(plain(variable)) in self._known:
            return
        # As the wrappers name gradients: without the running numbers, which differ in a loaded model.
        is_keras = isinstance(variable, keras.Variable)
        name = re.sub(r"_\d+/", "/", "/".join(variable.path.split("/")[-2:])) if is_keras else variable.name
        self._uses[name] += 1
        uses = self._uses[name]
        self._known[id(plain(variable))] = (name if uses == 1 else f"{name}#{uses}", plain(variable))

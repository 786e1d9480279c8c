"""Reads the `layers` setting: a method for the tensors that each pattern selects."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

from grace_dl.engine.selector import Selector
from grace_dl.errors import SettingsError

_FORM = "layers takes a dict from patterns to specs, such as {'embed*': 'qsgd:127'}"


class Layer(NamedTuple):
    #: The pattern as messages and checkpoints have it.
    name: str
    selector: Selector
    compressor: Any
    memory: Any
    route: str


def read_layers(layers: Any, make_parts: Callable[[Any], tuple[Any, Any, str]]) -> list[Layer]:
    if not isinstance(layers, Mapping):
        if layers is None:
            return []
        raise SettingsError(f"{_FORM}, not {layers!r}.")
    found: dict[str, Layer] = {}
    for pattern, spec in layers.items():
        try:
            selector = Selector.read(pattern)
            if selector == Selector():
                raise SettingsError(f"It selects nothing. {_FORM}.")
            layer = Layer(selector.text, selector, *make_parts(spec))
        except SettingsError as cause:
            raise SettingsError(f"In layers, {pattern!r} cannot have {spec!r}. {cause}") from None
        if layer.name in found:
            raise SettingsError(f"layers has the pattern {layer.name!r} twice. Give it once.")
        found[layer.name] = layer
    return list(found.values())

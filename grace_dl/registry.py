"""Compressors from your own code or from other packages, registered under a name that specs can use.

A registered name works wherever a built-in one does, except in `auto`'s `among`. A setting's value is read as a Python
literal if it is one, and otherwise as a string. Ranks compare the attributes that are named like the constructor's
arguments, as far as JSON can hold them. A checkpoint knows the method by the name of its class. An entry point may name
a class with or without the decorator.
"""

from __future__ import annotations

import inspect
import json
import re
import sys
from contextlib import suppress
from typing import Any, Callable, NamedTuple, TypeVar

from grace_dl.errors import SettingsError

ENTRY_POINTS = "grace_dl.methods"
_Class = TypeVar("_Class", bound=type)


class Registered(NamedTuple):
    compressor: type
    #: The arguments of its constructor.
    settings: tuple[str, ...]
    memory: str
    communicator: str


_methods: dict[str, Registered] = {}


def register_method(name: str, memory: str = "residual", communicator: str = "allgather") -> Callable[[_Class], _Class]:
    """Returns a class decorator that gives your own compressor a name, so that specs can use it.

    Args:
        name: The method's name: a letter, then letters, digits, `-` and `_`. In the spec `name:value,key=value`, the
            first value goes to the constructor's first argument, and the keys name its other arguments.
        memory: The memory (error feedback) to use unless the spec names another, such as "residual" or "none".
        communicator: The communicator to use unless the spec names another, such as "allgather" or "allreduce".

    Raises:
        SettingsError: The name is invalid or taken, the memory or communicator is unknown, the class lacks `compress`
            or `decompress`, or a constructor argument has the name of a common setting, such as `seed`.

    Examples:
        >>> from grace_dl import register_method
        >>> from grace_dl.dist import Compressor, grace_from_params
        >>> @register_method("steps", memory="none")
        ... class Steps(Compressor):
        ...     def __init__(self, size=0.1):
        ...         self.size = size
        ...     def compress(self, tensor, name):
        ...         return [(tensor / self.size).round().char()], None
        ...     def decompress(self, tensors, ctx):
        ...         return tensors[0] * self.size
        >>> grace_from_params("steps:0.5").step(torch.tensor([0.6, -1.1]), "weight")
        tensor([ 0.5000, -1.0000])
    """
    from grace_dl.methods.catalogue import CODECS, COMMUNICATOR_NAMES, MEMORIES
    from grace_dl.methods.settings import COMMON_KEYS, choose, squeeze

    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise SettingsError(f"register_method takes a name such as 'block_max', not {name!r}.")
    defaults = choose("memory", memory, MEMORIES), choose("communicator", communicator, COMMUNICATOR_NAMES)

    def register(compressor: _Class) -> _Class:
        if not (inspect.isclass(compressor) and hasattr(compressor, "compress") and hasattr(compressor, "decompress")):
            raise SettingsError(f"{name!r} must be a class with compress and decompress, not {compressor!r}.")
        # A notebook's cell that runs again defines the same class anew.
        taken = [other for other, each in _methods.items() if each.compressor.__qualname__ != compressor.__qualname__]
        if squeeze(name) in map(squeeze, [*CODECS, "auto", "off", *taken]):
            raise SettingsError(f"There is a method named {name!r} already. Give {compressor.__name__} another name.")
        arguments = inspect.signature(compressor).parameters.values()
        named = [each.name for each in arguments if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        settings = tuple(each for each in named if each not in ("average", "tensors_size_are_same", "world_size"))
        for setting in set(settings) & {*COMMON_KEYS, "compressor", "memory", "communicator", "layers", "among"}:
            raise SettingsError(
                f"{compressor.__name__} has an argument {setting!r}, but in a spec that key is reserved for a setting "
                "of the grace object. Give the argument another name."
            )
        _methods[name] = Registered(compressor, settings, *defaults)
        return compressor

    return register


def _entry_points() -> dict[str, Any]:
    if sys.version_info >= (3, 8):
        from importlib.metadata import distributions
    else:
        from importlib_metadata import distributions  # Numba needs it there too.
    points = [point for package in distributions() for point in package.entry_points]
    return {point.name: point for point in points if point.group == ENTRY_POINTS}


def names() -> list[str]:
    """It imports none of the packages that have an entry point."""
    return list({**_methods, **_entry_points()})


def find(name: str) -> Registered:
    """For one of the `names`."""
    if name not in _methods:
        point = _entry_points()[name]
        try:
            compressor = point.load()
        except Exception as failure:
            raise SettingsError(
                f"The method {name!r} cannot be loaded from {point.value} ({type(failure).__name__}: {failure}). Fix "
                "or reinstall that package."
            ) from failure
        if name not in _methods:
            register_method(name)(compressor)
    return _methods[name]


def settings_of(compressor: Any) -> tuple[tuple[str, Any], ...]:
    """What ranks compare of a registered compressor: the attributes that have the names of its arguments."""
    settings = next((each.settings for each in _methods.values() if each.compressor is type(compressor)), ())
    found = []
    for setting in [each for each in settings if hasattr(compressor, each)]:
        with suppress(TypeError, ValueError):  # Such as a tensor or a function.
            found.append((setting, json.dumps(getattr(compressor, setting), sort_keys=True)))
    return tuple(found)

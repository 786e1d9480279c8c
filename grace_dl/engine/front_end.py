"""Gives a framework GRACE's classes and module paths, all from the catalogue."""

from __future__ import annotations

import inspect
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, Callable, Mapping

from grace_dl.engine.auto.communicator import Auto
from grace_dl.engine.bucketed import COMMUNICATORS, Bucketed
from grace_dl.engine.builtin import BuiltinCompressor, BuiltinMemory, kept_tensors
from grace_dl.engine.communicator import Communicator
from grace_dl.engine.framework import Framework
from grace_dl.engine.off import Off
from grace_dl.engine.params import AUTO, OFF, read_params
from grace_dl.engine.parts import Compressor, Memory
from grace_dl.methods.catalogue import CODECS, MEMORIES

_MODULE_OF = {"alltoall": "all_to_all"}
_CUDA_ALIASES = ("qsgd", "natural")


def _init_powersgd_memory(self: Any, q_memory: Any = None, compress_rank: int = 1) -> None:
    BuiltinMemory.__init__(self, compress_rank)
    self.q_memory = q_memory


def _init_of(method: Any) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        BuiltinMemory.__init__(self, *args, **kwargs)

    __init__.__signature__ = inspect.signature(method.__init__)  # type: ignore[attr-defined]
    return __init__


def calls_of_grace_objects() -> list[Callable[..., Any]]:
    """The functions behind their public methods."""
    members = [item for kind in (Communicator, Bucketed, Auto, Off) for item in vars(kind).items()]
    return [member for name, member in members if inspect.isfunction(member) and not name.startswith("_")]


class _OtherName:
    """Reads a setting under its second name, unless a user's subclass has an attribute of that name."""

    def __init__(self, setting: str) -> None:
        self._setting = setting

    def __get__(self, part: Any, kind: type) -> Any:
        return self if part is None else getattr(part, self._setting)


class FrontEnd:
    """Makes `<package>.compressor.topk.TopKCompressor` and its like importable.

    `mixin` goes in front of every communicator class. `inits` replaces the constructors of the compressors it names.
    """

    def __init__(
        self,
        package: str,
        framework: Framework,
        mixin: type | None = None,
        inits: Mapping[str, Callable[..., None]] | None = None,
    ) -> None:
        self._package, self._framework = package, framework
        mixins = (mixin,) if mixin else ()
        self.Compressor = self._derive("", "Compressor", (Compressor,))
        self.Memory = self._derive("", "Memory", (Memory,))
        self.Communicator = self._derive("", "Communicator", (*mixins, Communicator))
        self.compressors = {
            name: self._builtin(
                f"compressor.{name}",
                codec,
                (BuiltinCompressor, self.Compressor),
                __init__=(inits or {}).get(name, _init_of(codec)),
                __doc__=f"Sends {codec.sends}.",
                average=not codec.votes,
                tensors_size_are_same=not codec.varying,
            )
            for name, codec in CODECS.items()
        }
        self.memories = {
            name: self._builtin(
                f"memory.{name}",
                memory,
                (BuiltinMemory, self.Memory),
                __init__=_init_powersgd_memory if name == "powersgd" else _init_of(memory),
                __doc__=f"A memory: {memory.summary}.",
            )
            for name, memory in MEMORIES.items()
        }
        self.communicators = {
            route: self._derive(
                f"communicator.{_MODULE_OF.get(route, route)}",
                kind.__name__,
                (self.Communicator, kind),
                __doc__=kind.__doc__,
            )
            for route, kind in {**COMMUNICATORS, AUTO: Auto, OFF: Off}.items()
        }
        self.compressors["powersgd"].compress_rank = _OtherName("rank")
        self.memories["powersgd"].rank = _OtherName("compress_rank")
        for name in _CUDA_ALIASES:
            setattr(self._module(f"compressor.{name}"), f"{CODECS[name].class_name}_CUDA", self.compressors[name])
        self._module("helper").grace_from_params = self.grace_from_params

    def grace_from_params(self, params: Mapping[str, Any] | str | None) -> Any:
        """The grace object that a dict with GRACE's keys, or a string such as 'topk:0.01', describes.

        With None, "" or "off" its `is_off` is True, and its calls are harmless.
        """
        (codec, of_codec), (feedback, of_memory), (route, of_communicator) = read_params(params)
        if route == AUTO:
            return self.communicators[AUTO](**of_communicator)
        # Not through a front end's own constructor, whose arguments may be other than the settings.
        compressor = self.compressors[codec].__new__(self.compressors[codec])
        BuiltinCompressor.__init__(compressor, **of_codec)
        return self.communicators[route](compressor, self.memories[feedback](**of_memory), **of_communicator)

    def _module(self, path: str) -> Any:
        name = f"{self._package}.{path}".rstrip(".")
        if name not in sys.modules:
            sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package="." not in path))
            parent, _, child = path.rpartition(".")
            setattr(self._module(parent), child, sys.modules[name])
        return sys.modules[name]

    def _derive(self, path: str, name: str, bases: tuple[type, ...], **members: Any) -> Any:
        module = self._module(path)
        members = {"__doc__": bases[-1].__doc__, **members, "__module__": module.__name__, "framework": self._framework}
        setattr(module, name, type(bases[-1])(name, bases, members))
        return getattr(module, name)

    def _builtin(self, path: str, method: Any, bases: tuple[type, ...], **members: Any) -> Any:
        state = {kind: kept_tensors(kind) for kind in method.keeps}
        return self._derive(path, method.class_name, bases, _method=method, **state, **members)

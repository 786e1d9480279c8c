"""Gives a framework GRACE's classes and module paths, all from the catalogue."""

from __future__ import annotations

import inspect
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, Callable, Mapping

from grace_dl import registry
from grace_dl.auto.communicator import Auto
from grace_dl.compat.bucketed import COMMUNICATORS, Bucketed
from grace_dl.compat.builtin import BuiltinCompressor, BuiltinMemory, kept_tensors
from grace_dl.compat.communicator import Communicator
from grace_dl.compat.descriptions import describe
from grace_dl.compat.off import Off
from grace_dl.compat.params import AUTO, OFF, UPDATES, Choice, read_params
from grace_dl.compat.parts import Compressor, Memory
from grace_dl.compat.updates import Updates
from grace_dl.errors import SettingsError
from grace_dl.framework import Framework
from grace_dl.methods.catalogue import CODECS, MEMORIES

MODULE_OF = {"alltoall": "all_to_all"}
CUDA_ALIASES = ("qsgd", "natural")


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
    members = [item for kind in (Communicator, Bucketed, Auto, Off, Updates) for item in vars(kind).items()]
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
                __doc__=describe(codec, f"The method `{name}`. It sends {codec.sends}."),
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
                __doc__=describe(memory, f"The memory (error feedback) `{name}`: {memory.summary}."),
            )
            for name, memory in MEMORIES.items()
        }
        self.communicators = {
            route: self._derive(
                f"communicator.{MODULE_OF.get(route, route)}",
                kind.__name__,
                (self.Communicator, kind),
                __doc__=kind.__doc__,
                _make_parts=staticmethod(self._parts_of_layer),
            )
            for route, kind in {**COMMUNICATORS, AUTO: Auto, OFF: Off, UPDATES: Updates}.items()
        }
        self.compressors["powersgd"].compress_rank = _OtherName("rank")
        self.memories["powersgd"].rank = _OtherName("compress_rank")
        for name in CUDA_ALIASES:
            setattr(self._module(f"compressor.{name}"), f"{CODECS[name].class_name}_CUDA", self.compressors[name])
        self._module("helper").grace_from_params = self.grace_from_params

    def grace_from_params(self, params: Mapping[str, Any] | str | None, layers: Mapping[Any, Any] | None = None) -> Any:
        """Builds a grace object from a spec or a dict of settings.

        Args:
            params: A spec of the form `name[:value][,key=value]...`, such as "topk:0.01,skip=bias". Or a dict with
                GRACE's keys, such as `{"compressor": "topk", "compress_ratio": 0.01, "memory": "residual"}`. None, ""
                and "off" mean no compression: the object's `is_off` is then True, and its calls are harmless.
            layers: Other methods for some tensors, as a dict from a name pattern to a spec. The first pattern that
                matches wins, and the remaining tensors use the method of `params`.

        Returns:
            The grace object, to pass to `DistributedOptimizer`, `enable` or `register_hook`.

        Raises:
            SettingsError: A method or setting is unknown or out of range, or the compressor, memory and communicator do
                not work together.

        Examples:
            >>> from grace_dl.dist import grace_from_params
            >>> grace = grace_from_params("topk:0.5", layers={"*.bias": "none"})
            >>> grace.step_all({"fc.weight": torch.tensor([1.0, -3.0]), "fc.bias": torch.tensor([1.0, -3.0])})
            [tensor([ 0., -3.]), tensor([ 1., -3.])]
        """
        choice = read_params(params)
        route, settings = choice.communicator
        if layers is not None:
            if "layers" in settings:
                raise SettingsError("layers is given twice, in params and as an argument. Give it once.")
            settings = {**settings, "layers": layers}
        return self.communicators[route](*([] if route == AUTO else self._parts_of(choice)), **settings)

    def _parts_of(self, choice: Choice) -> tuple[Any, Any]:
        (name, arguments), (memory, of_memory), _ = choice
        if name in self.compressors:
            # Not through a front end's own constructor, whose arguments may be other than the settings.
            compressor = self.compressors[name].__new__(self.compressors[name])
            BuiltinCompressor.__init__(compressor, **arguments)
        else:
            try:
                compressor = registry.find(name).compressor(**arguments)
            except (TypeError, ValueError) as cause:
                raise SettingsError(f"{name} cannot be built with the settings {arguments}: {cause}") from cause
        return compressor, self.memories[memory](**of_memory)

    def _parts_of_layer(self, spec: Any) -> tuple[Any, Any, str]:
        choice = read_params(spec)
        route, settings = choice.communicator
        if route == AUTO:
            raise SettingsError("auto chooses the main method only. Name a method for this layer, such as 'topk:0.01'.")
        for key in [each for each in settings if each != "communicator"]:
            raise SettingsError(
                f"{key} is a setting of the whole object, so one layer cannot have its own. Move it to the main spec."
            )
        return (*self._parts_of(choice), "allreduce" if route == OFF else route)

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
        facts = {"_method": method, "_catalogue_name": method.name, "_kinds_of_state": method.keeps}
        return self._derive(path, method.class_name, bases, **facts, **state, **members)

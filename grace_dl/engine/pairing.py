"""A compressor and a memory taken together: whether they fit, how they run, and what they keep."""

from __future__ import annotations

from typing import Any, Iterable, MutableMapping

from grace_dl.engine.builtin import Builtin, BuiltinCompressor, BuiltinMemory
from grace_dl.engine.framework import Framework
from grace_dl.engine.ledger import Ledger
from grace_dl.engine.parts import defined_by_user, walk
from grace_dl.errors import SettingsError
from grace_dl.methods.base import Codec
from grace_dl.methods.catalogue import check_memory
from grace_dl.methods.job import State
from grace_dl.methods.memories import EFSignFeedback, Feedback, PowerSGDFeedback
from grace_dl.methods.powersgd import PowerSGD
from grace_dl.methods.settings import read_setting

_COMPRESSOR_METHODS = ("compress", "decompress", "aggregate")
_MEMORY_METHODS = ("compensate", "update")
#: By compressor and memory, the attribute of each.
_SHARED = {("powersgd", "powersgd"): ("rank", "compress_rank"), ("efsignsgd", "efsignsgd"): ("lr", "lr")}
Store = MutableMapping[str, Any]


def _label(part: Any) -> str:
    generated = isinstance(part, Builtin) and "_method" in vars(type(part))
    return part._method.name if generated else type(part).__name__


def _check_part(role: str, part: Any, methods: Iterable[str], framework: Framework) -> None:
    if isinstance(part, type) or not all(callable(getattr(part, method, None)) for method in methods):
        raise SettingsError(f"The {role} must be an object with {' and '.join(methods)}, but is {part!r}.")
    other = getattr(part, "framework", None)
    if isinstance(other, Framework) and other.name != framework.name:
        raise SettingsError(
            f"The {role} {type(part).__name__} is for {other.name}, but the communicator is for {framework.name}. "
            "Import all three parts from the same front end."
        )


def _share_settings(compressor: Builtin, memory: Builtin) -> None:
    """A setting that both parts have is one setting: assigning it on either changes it on both."""
    attributes = _SHARED.get((compressor._method.name, memory._method.name))
    if attributes:
        places = list(zip((compressor, memory), attributes))
        values = {read_setting(name, getattr(part, name)) for part, name in places if name in (part._assigned or ())}
        if len(values) > 1:
            raise SettingsError(
                f"The compressor has {attributes[0]}={getattr(compressor, attributes[0])}, but its memory has "
                f"{attributes[1]}={getattr(memory, attributes[1])}. Set one only, or both alike."
            )
        for part, name in places:
            vars(part)["_assigned"] = set()
            if values:
                vars(part)[name] = min(values)


class Pairing:
    def __init__(self, framework: Framework, compressor: Any, memory: Any, ledger: Ledger, own: State) -> None:
        _check_part("compressor", compressor, _COMPRESSOR_METHODS[:2], framework)
        _check_part("memory", memory, _MEMORY_METHODS, framework)
        self.framework, self.compressor, self.memory, self.ledger = framework, compressor, memory, ledger
        #: The communicator's state.
        self.own = own
        self.labels = {"compressor": _label(compressor), "memory": _label(memory)}
        seen: set[int] = set()
        self.parts = dict([*walk("compressor", compressor, seen), *walk("memory", memory, seen)])
        for part in self.parts.values():
            if isinstance(part, Builtin):
                vars(part)["_ledger"] = ledger
        if isinstance(compressor, BuiltinCompressor) and isinstance(memory, BuiltinMemory):
            _share_settings(compressor, memory)
        self.feedback: Feedback | None = memory._configured() if isinstance(memory, BuiltinMemory) else None
        self.codec: Codec | None = self._codec() if isinstance(compressor, BuiltinCompressor) else None
        self.has_builtin_memory = self.feedback is not None and not defined_by_user(
            memory, BuiltinMemory, _MEMORY_METHODS
        )
        self.fused = (
            self.codec is not None
            and not defined_by_user(compressor, BuiltinCompressor, _COMPRESSOR_METHODS)
            and self.has_builtin_memory
            and compressor.average != self.codec.votes
        )

    def _codec(self) -> Codec:
        compressor, feedback = self.compressor, self.feedback
        vars(compressor).update(_from_memory={}, _gain=feedback.gain if feedback else 1.0)
        codec = compressor._configured()
        if feedback:
            check_memory(codec, feedback)
        if not isinstance(codec, PowerSGD):
            return codec
        rank = feedback.compress_rank if isinstance(feedback, PowerSGDFeedback) else 1
        if 1 not in (rank, codec.rank) and rank != codec.rank:
            raise SettingsError(
                f"powersgd has rank={codec.rank} but its memory has compress_rank={rank}. Set one only."
            )
        warm = codec.use_memory or feedback is None or bool(feedback.keeps)
        compressor._from_memory = {"rank": max(rank, codec.rank), "use_memory": warm}
        return compressor._configured()

    @property
    def gain(self) -> float:
        """What turns a residual into the results' unit. A user's compressor has to do that itself."""
        return self.feedback.gain if self.codec and self.feedback else 1.0

    @property
    def unit(self) -> float | None:
        """The `lr` by which the residuals are multiplied, if the results are divided by it."""
        return self.feedback.lr if self.codec and isinstance(self.feedback, EFSignFeedback) else None

    @property
    def keeps_state(self) -> bool:
        if not (self.fused and self.codec and self.feedback):
            return True
        return bool(self.feedback.keeps or getattr(self.codec, "use_memory", self.codec.keeps))

    def fused_state(self) -> State:
        return {**self.own, **getattr(self.compressor, "_state", {}), **getattr(self.memory, "_state", {})}

    def builtin_stores(self) -> dict[str, Store]:
        """Dicts of float32 arrays by tensor name."""
        stores: dict[str, Store] = {f"communicator.{kind}": kept for kind, kept in self.own.items()}
        for path, part in self.parts.items():
            if isinstance(part, Builtin):
                stores.update({f"{path}.{kind}": kept for kind, kept in part._state.items()})
        return stores

    def user_stores(self) -> dict[str, Store]:
        """The dicts on users' parts. Their entries under a tensor's name count as that tensor's state."""
        return {
            f"{path}.{attribute}": value
            for path, part in self.parts.items()
            for attribute, value in getattr(part, "__dict__", {}).items()
            if isinstance(value, dict) and attribute not in ("_state", "_from_memory")
        }

    def stores(self) -> dict[str, Store]:
        return {**self.builtin_stores(), **self.user_stores()}

    def forget(self, names: Iterable[str]) -> None:
        stores = self.stores().values()
        for name in names:
            for store in stores:
                store.pop(name, None)

    def remember(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Enough to undo a step of the plain path, which replaces entries rather than writing into them."""
        names = list(names)
        return {path: {name: store[name] for name in names if name in store} for path, store in self.stores().items()}

    def restore(self, names: Iterable[str], remembered: dict[str, dict[str, Any]]) -> None:
        self.forget(names)
        for path, store in self.stores().items():
            store.update(remembered.get(path, {}))

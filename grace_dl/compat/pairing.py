"""Reads a compressor and a memory, as they are now, into what the engine works with: a method and its state."""

from __future__ import annotations

from typing import Any, Iterable

from grace_dl import registry
from grace_dl.compat import builtin
from grace_dl.compat.builtin import Builtin, BuiltinCompressor, BuiltinMemory
from grace_dl.compat.parts import defined_by_user, walk
from grace_dl.compat.users_scheme import users_scheme
from grace_dl.engine.session import Session
from grace_dl.errors import SettingsError
from grace_dl.framework import Framework
from grace_dl.methods.method import Method
from grace_dl.state.store import SLICES, StateStore
from grace_dl.state.unsent import change_unit

_COMPRESSOR_METHODS = ("compress", "decompress", "aggregate")
_MEMORY_METHODS = ("compensate", "update")


def _check_part(role: str, part: Any, methods: Iterable[str], framework: Framework) -> None:
    if isinstance(part, type) or not all(callable(getattr(part, method, None)) for method in methods):
        raise SettingsError(f"The {role} must be an object with {' and '.join(methods)}, but is {part!r}.")
    other = getattr(part, "framework", None)
    if isinstance(other, Framework) and other.name != framework.name:
        raise SettingsError(
            f"The {role} {type(part).__name__} is for {other.name}, but the communicator is for {framework.name}. "
            "Import the compressor, memory and communicator from the same front end, such as "
            f"grace_dl.{framework.name}."
        )


def read_parts(session: Session, compressor: Any, memory: Any, route: str, layer: str = "") -> StateStore:
    """Raises if the two do not go together."""
    _check_part("compressor", compressor, _COMPRESSOR_METHODS[:2], session.framework)
    _check_part("memory", memory, _MEMORY_METHODS, session.framework)
    seen: set[int] = set()
    parts = dict([*walk("compressor", compressor, seen), *walk("memory", memory, seen)])
    tables = {SLICES: session.second_residuals.setdefault(layer, {})}
    for path, part in parts.items():
        if isinstance(part, Builtin):
            tables.update({f"{path}.{kind}": table for kind, table in builtin.attach(part, session.ledger).items()})
    codec, feedback = builtin.read_pair(compressor, memory)
    has_builtin_memory = feedback is not None and not defined_by_user(memory, BuiltinMemory, _MEMORY_METHODS)
    method = Method(codec, feedback, route, builtin.label(compressor), builtin.label(memory), layer=layer)
    is_builtin = codec is not None and not defined_by_user(compressor, BuiltinCompressor, _COMPRESSOR_METHODS)
    if not (codec and is_builtin and has_builtin_memory and compressor.average != codec.votes):
        scheme = users_scheme(route, any(isinstance(part, BuiltinCompressor) for part in parts.values()))
        method = method._replace(users_scheme=scheme, users_settings=registry.settings_of(compressor))
    store = StateStore(
        method,
        session.framework,
        session.ledger,
        session.devices,
        compressor=compressor,
        memory=memory,
        parts=parts,
        builtin_tables=tables,
        has_builtin_memory=has_builtin_memory,
    )
    factor = builtin.swap_unit(memory, store.unit) if store.unit else 1
    if factor != 1:
        change_unit(store, factor)
    return store

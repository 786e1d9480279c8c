"""Reads the dicts and strings that describe a grace object."""

from __future__ import annotations

import dataclasses
import re
import warnings
from typing import Any, Mapping, NamedTuple

from grace_dl.engine.bucketed import COMMUNICATORS
from grace_dl.errors import SettingsError
from grace_dl.methods.catalogue import CODECS, MEMORIES, default_communicator
from grace_dl.methods.settings import KEY_OF_ARGUMENT, SETTINGS, choose, read_setting, squeeze

#: It stands for all three parts.
AUTO = "auto"
OFF = "off"
_ROLES = ("compressor", "memory", "communicator")
_OF_COMMUNICATOR = ("world_size", "skip", "warmup_steps", "seed", "timeout", "bucket_mb")
_OF_AUTO = (*_OF_COMMUNICATOR, "among")
_LISTS = ("skip", "among")
_KEYS = (*_ROLES, *_LISTS, *SETTINGS)
_SHORT_KEYS = {"ratio": "compress_ratio", **KEY_OF_ARGUMENT}
#: A comma ends a setting unless it stands in a pattern's braces or brackets.
_COMMA = re.compile(r",(?![^{\[]*[}\]])")
_warned: set[str] = set()


class Choice(NamedTuple):
    """Each part's name in the catalogue, and its arguments."""

    compressor: tuple[str, dict[str, Any]]
    memory: tuple[str, dict[str, Any]]
    communicator: tuple[str, dict[str, Any]]


def keys_of(method: Any) -> dict[str, str]:
    """The key for each argument of a codec or a memory."""
    return {field.name: KEY_OF_ARGUMENT.get(field.name, field.name) for field in dataclasses.fields(method)}


def _key(word: object) -> str:
    return _SHORT_KEYS.get(squeeze(word)) or choose("setting", word, _KEYS)


def _collect(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for word, value in pairs:
        key = _key(word)
        if key in _LISTS:
            given.setdefault(key, []).extend(value if isinstance(value, (list, tuple)) else [value])
        elif key in given:
            raise SettingsError(f"{key} is given twice, as {given[key]!r} and as {value!r}. Give it once.")
        elif value is not None or key in _ROLES[:2]:
            given[key] = "none" if value is None else value
    return given


def _read_string(spec: str) -> dict[str, Any]:
    head, *rest = (part.strip() for part in _COMMA.split(spec.strip().strip("'\"")))
    word, colon, value = head.partition(":")
    name = choose("method", word, [*CODECS, AUTO])
    codec = CODECS.get(name)
    pairs: list[tuple[Any, Any]] = [("compressor", name)]
    if "=" in value:
        rest.insert(0, value)
    elif colon:
        if not (codec and keys_of(codec)):
            raise SettingsError(f"{name} has no setting, so {spec!r} cannot give one. Write {name!r}.")
        pairs.append((next(iter(keys_of(codec).values())), value))
    for part in filter(None, rest):
        key, equals, value = part.partition("=")
        if not equals:
            raise SettingsError(
                f"Cannot read {part!r} in {spec!r}. Write name[:value][,key=value]..., as in topk:0.01."
            )
        pairs.append((key, value.strip()))
    given = _collect(pairs)
    if codec:
        memory = MEMORIES[choose("memory", given.setdefault("memory", codec.default_memory), MEMORIES)]
        usable = {*_ROLES, *_OF_COMMUNICATOR, *keys_of(codec).values(), *keys_of(memory).values()}
        subject = f"{name} with the memory {memory.name}"
    else:
        usable, subject = {"compressor", *_OF_AUTO}, "auto, which chooses the method, memory and communicator,"
    for key in given.keys() - usable:
        valid = ", ".join(sorted(usable - {"compressor"}))
        raise SettingsError(f"{subject} has no setting {key}. It takes: {valid}.")
    return given


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, stacklevel=4)


def means_off(params: object) -> bool:
    """YAML reads a bare `off` as False."""
    if isinstance(params, str):
        return squeeze(params).strip("'\"") in ("", OFF)
    return params is None or params is False


def read_params(params: Mapping[str, Any] | str) -> Choice:
    if not isinstance(params, (str, Mapping)):
        raise SettingsError(f"grace_from_params takes a dict, or a string such as 'topk:0.01', not {params!r}.")
    given = _read_string(params) if isinstance(params, str) else _collect(list(params.items()))
    settings = {key: read_setting(key, value) for key, value in given.items() if key in SETTINGS}
    name = choose("compressor", given.get("compressor", "none"), [*CODECS, AUTO])
    if name == AUTO:
        # A script that fills its dict from a command line passes these whatever the compressor is.
        for role, valid in (("memory", MEMORIES), ("communicator", COMMUNICATORS)):
            if choose(role, given.get(role, AUTO), [*valid, AUTO]) != AUTO:
                _warn_once(role, f"auto chooses its own {role}, so {given[role]!r} is not used. Leave the key out.")
        of_auto = {key: settings.get(key, given[key]) for key in _OF_AUTO if key in given}
        return Choice((AUTO, {}), (AUTO, {}), (AUTO, of_auto))
    codec = CODECS[name]
    memory = MEMORIES[choose("memory", given.get("memory", "none"), MEMORIES)]
    route = choose("communicator", given.get("communicator", default_communicator(codec)), COMMUNICATORS)
    if "memory" not in given and codec.default_memory != "none":
        _warn_once(
            name,
            f"{name} loses accuracy without a memory. Add 'memory': {codec.default_memory!r}, "
            "or 'memory': 'none' if you mean to do without.",
        )

    def arguments(method: Any) -> dict[str, Any]:
        keys = {name: key for name, key in keys_of(method).items() if key != "world_size"}
        return {name: settings.get(key, SETTINGS[key].default) for name, key in keys.items()}

    of_communicator = {key: settings.get(key, given[key]) for key in _OF_COMMUNICATOR if key in given}
    return Choice((codec.name, arguments(codec)), (memory.name, arguments(memory)), (route, of_communicator))

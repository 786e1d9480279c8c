"""Reads the dicts and strings that describe a grace object."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any, Iterator, Mapping, NamedTuple

from grace_dl.engine.bucketed import COMMUNICATORS
from grace_dl.errors import SettingsError
from grace_dl.methods.catalogue import CODECS, MEMORIES, default_communicator
from grace_dl.methods.settings import (
    COMMON_KEYS,
    HOW_TO_WRITE_NUMBERS,
    KEY_OF_ARGUMENT,
    SETTINGS,
    choose,
    keys_of,
    read_setting,
    squeeze,
)
from grace_dl.methods.text import is_enclosed, items_of, split_at, unquoted

#: It stands for all three parts.
AUTO = "auto"
OFF = "off"
_ROLES = ("compressor", "memory", "communicator")
_OF_AUTO = (*COMMON_KEYS, "among")
_LISTS = ("skip", "among")
_KEYS = (*_ROLES, *_LISTS, *SETTINGS)
_SHORT_KEYS = {"ratio": "compress_ratio", **KEY_OF_ARGUMENT}
_SEPARATOR = re.compile(r"[,;\r\n]")
_SPACE_BEFORE_A_SETTING = re.compile(r"(?<![\s=:])\s+(?=[A-Za-z][\w-]*\s*=)")
_COMMA = re.compile(",")
_FORM = "Write name[:value][,key=value]..., as in topk:0.01."
_warned: set[str] = set()


class Choice(NamedTuple):
    """Each part's name in the catalogue, and its arguments."""

    compressor: tuple[str, dict[str, Any]]
    memory: tuple[str, dict[str, Any]]
    communicator: tuple[str, dict[str, Any]]


def _key(word: object) -> str:
    return _SHORT_KEYS.get(squeeze(word)) or choose("setting", word, _KEYS)


def _collect(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for word, value in pairs:
        key = _key(word)
        if key in _LISTS:
            given.setdefault(key, []).extend(value if isinstance(value, (list, tuple, Iterator)) else [value])
        elif key in given:
            raise SettingsError(f"{key} is given twice, as {given[key]!r} and as {value!r}. Give it once.")
        elif value is not None or key in _ROLES[:2]:
            given[key] = "none" if value is None else value
    return given


def _pairs_of_dict_text(text: str) -> list[tuple[Any, Any]]:
    """A dict as JSON or as Python prints it."""
    try:
        return json.loads(text, object_pairs_hook=list)
    except (ValueError, RecursionError) as error:
        try:
            return list(ast.literal_eval(text).items())
        except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
            raise SettingsError(f"Cannot read {text!r} as JSON ({error}). Mend it, or else: {_FORM}") from None


def _parts_of(spec: str) -> list[str]:
    parts: list[str] = []
    for item in filter(None, items_of(_SEPARATOR, spec)):
        first, *others = split_at(_SPACE_BEFORE_A_SETTING, item)
        parts.append(first)
        for other in others:
            # A key may have a space in it, as in `warmup steps=2`.
            key = squeeze(parts[-1].rpartition(":")[2] + other.partition("=")[0])
            parts.append(f"{parts.pop()} {other}" if key in map(squeeze, _KEYS) else other)
    return parts


def _settings_in(parts: list[str], spec: str) -> Iterator[tuple[str, Any]]:
    key = ""
    for part in parts:
        word, equals, value = (each.strip() for each in part.partition("="))
        if not equals:
            several = f"For several, write {key}=[a,b] or repeat the key. " if key in _LISTS else ""
            cure = HOW_TO_WRITE_NUMBERS if part[0].isdigit() else _FORM
            raise SettingsError(f"Cannot read {part!r} in {spec!r}. {several}{cure}")
        key = _key(word)
        yield key, split_at(_COMMA, value[1:-1]) if key == "among" and is_enclosed(value, "[(") else value


def _method_in(word: str) -> str:
    try:
        return choose("method", word, [*CODECS, AUTO, OFF])
    except SettingsError as error:
        raise SettingsError(f"{error} {_FORM}") from None


def _read_string(spec: str) -> dict[str, Any]:
    head, *rest = _parts_of(spec) or [""]
    if head.startswith("{"):
        return _collect(_pairs_of_dict_text(unquoted(spec)))
    word, colon, value = head.partition(":")
    name = _method_in(word)
    codec = CODECS.get("none" if name == OFF else name)
    pairs: list[tuple[Any, Any]] = [("compressor", name)]
    if "=" in value:
        rest.insert(0, value)
    elif colon:
        if not (codec and keys_of(codec)):
            raise SettingsError(f"{name} has no setting, so {spec!r} cannot give one. Write {name!r}.")
        if re.search(r"\d\s+\w", value):
            raise SettingsError(f"Cannot read {value.strip()!r} in {spec!r} as one value. {_FORM}")
        pairs.append((next(iter(keys_of(codec).values())), value))
    pairs += _settings_in(rest, spec)
    given = _collect(pairs)
    if codec:
        memory = MEMORIES[choose("memory", given.setdefault("memory", codec.default_memory), MEMORIES)]
        usable = {*_ROLES, *COMMON_KEYS, *keys_of(codec).values(), *keys_of(memory).values()}
        subject = f"{name} with the memory {memory.name}"
    else:
        usable, subject = {"compressor", *_OF_AUTO}, "auto, which chooses the method, memory and communicator,"
    for key in sorted(given.keys() - usable):
        valid = ", ".join(sorted(usable - {"compressor"}))
        raise SettingsError(f"{subject} has no setting {key}. It takes: {valid}.")
    return given


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, stacklevel=4)


def _means_off(params: object) -> bool:
    """YAML reads a bare `off` as False."""
    return params is None or params is False or (isinstance(params, str) and not unquoted(params))


def read_params(params: Mapping[str, Any] | str | None) -> Choice:
    params = OFF if _means_off(params) else params
    if not isinstance(params, (str, Mapping)):
        raise SettingsError(f"grace_from_params takes a dict, or a string such as 'topk:0.01', not {params!r}.")
    given = _read_string(params) if isinstance(params, str) else _collect(list(params.items()))
    settings = {key: read_setting(key, value) for key, value in given.items() if key in SETTINGS}
    name = choose("compressor", given.get("compressor", "none"), [*CODECS, AUTO, OFF])
    common = {key: settings.get(key, given[key]) for key in COMMON_KEYS if key in given}
    if name == OFF:
        return Choice(("none", {}), ("none", {}), (OFF, common))
    if "compressor" not in given and settings.keys() - {*COMMON_KEYS}:
        _warn_once("compressor", "The dict has no key 'compressor', so nothing is compressed. Add it.")
    if "among" in given and name != AUTO:
        _warn_once("among", f"among is a setting of {AUTO}, so {name} does not use it. Leave the key out.")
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

    return Choice((codec.name, arguments(codec)), (memory.name, arguments(memory)), (route, common))

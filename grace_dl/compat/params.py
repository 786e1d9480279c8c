"""Reads the dicts and strings that describe a grace object.

In a string, names ignore case and hyphens (`Top-K`). A value may be written as `1%`, `1e-2`, `2^-10`, `1.5k` or
`false`, with or without quotes. Semicolons, spaces and new lines separate settings as commas do. A string may also hold
a dict, as JSON or as Python prints it. An unknown or repeated key, or an ambiguous number such as `0,01`, raises a
`SettingsError`. A dict ignores the settings of other methods.
"""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from grace_dl import registry
from grace_dl.errors import SettingsError
from grace_dl.methods.catalogue import CODECS, COMMUNICATOR_NAMES, MEMORIES, default_communicator
from grace_dl.methods.settings import (
    COMMON_KEYS,
    HOW_TO_WRITE_NUMBERS,
    KEY_OF_ARGUMENT,
    SETTINGS,
    UPDATE_KEYS,
    choose,
    keys_of,
    read_setting,
    squeeze,
)
from grace_dl.methods.text import is_enclosed, items_of, split_at, unquoted

#: It stands for all three parts.
AUTO = "auto"
OFF = "off"
#: The kind of grace object that `every` makes.
UPDATES = "updates"
#: It stands for the method none with these settings. DiLoCo's own momentum of 0.9 is too much for short runs.
_DILOCO, _OF_DILOCO = "diloco", {"every": 30, "outer_momentum": 0.6}
_ROLES = ("compressor", "memory", "communicator")
_OF_OBJECT = (*COMMON_KEYS, "layers")
_OF_AUTO = (*_OF_OBJECT, "among")
_LISTS = ("skip", "among")
_KEYS = (*_ROLES, *_LISTS, "layers", *SETTINGS)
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


class _Entry(NamedTuple):
    """What the catalogue says of a method, built in or registered."""

    #: The key for each argument of its compressor.
    keys: dict[str, str]
    memory: str
    communicator: str


def _method_named(word: object, what: str) -> str:
    builtin = [*CODECS, AUTO, OFF, _DILOCO]
    # Looking for entry points reads every installed package's metadata.
    return choose(what, word, builtin if squeeze(word) in map(squeeze, builtin) else [*builtin, *registry.names()])


def _entry_of(name: str) -> _Entry:
    if name == _DILOCO:
        return _entry_of("none")._replace(keys={"every": "every"})
    codec = CODECS.get("none" if name in (AUTO, OFF) else name)
    if codec:
        return _Entry(keys_of(codec), codec.default_memory, default_communicator(codec))
    _, settings, memory, communicator = registry.find(name)
    return _Entry(dict(zip(settings, settings)), memory, communicator)


def _own_keys(name: str) -> Sequence[str]:
    """Those of a registered method. They are not ours to read, even where ours have the same names."""
    return () if name in (*CODECS, AUTO, OFF, _DILOCO) else list(_entry_of(name).keys)


def _key(word: object, own: Sequence[str] = ()) -> str:
    if squeeze(word) in map(squeeze, own):
        return choose("setting", word, own)
    return _SHORT_KEYS.get(squeeze(word)) or choose("setting", word, [*_KEYS, *own])


def _collect(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    named = [value for word, value in pairs if squeeze(word) == "compressor" and value is not None]
    own = _own_keys(_method_named(named[0], "compressor")) if named else ()
    for word, value in pairs:
        key = _key(word, own)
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
            raise SettingsError(
                f"Cannot read {text!r} as JSON ({error}). Correct it, or use a plain spec. {_FORM}"
            ) from None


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


def _settings_in(parts: list[str], spec: str, own: Sequence[str]) -> Iterator[tuple[str, Any]]:
    key = ""
    for part in parts:
        word, equals, value = (each.strip() for each in part.partition("="))
        if not equals:
            several = f"For several, write {key}=[a,b] or repeat the key. " if key in _LISTS else ""
            cure = HOW_TO_WRITE_NUMBERS if part[0].isdigit() else _FORM
            raise SettingsError(f"Cannot read {part!r} in {spec!r}. {several}{cure}")
        key = _key(word, own)
        yield key, split_at(_COMMA, value[1:-1]) if key == "among" and is_enclosed(value, "[(") else value


def _method_in(word: str) -> str:
    try:
        return _method_named(word, "method")
    except SettingsError as error:
        raise SettingsError(f"{error} {_FORM}") from None


def _read_string(spec: str) -> dict[str, Any]:
    head, *rest = _parts_of(spec) or [""]
    if head.startswith("{"):
        return _collect(_pairs_of_dict_text(unquoted(spec)))
    word, colon, value = head.partition(":")
    name = _method_in(word)
    entry = _entry_of(name)
    pairs: list[tuple[Any, Any]] = [("compressor", name)]
    if "=" in value:
        rest.insert(0, value)
    elif colon:
        if not entry.keys:
            raise SettingsError(f"{name} has no setting, so {spec!r} cannot give one. Write {name!r}.")
        if re.search(r"\d\s+\w", value):
            raise SettingsError(f"Cannot read {value.strip()!r} in {spec!r} as one value. {_FORM}")
        pairs.append((next(iter(entry.keys.values())), value))
    pairs += _settings_in(rest, spec, _own_keys(name))
    given = _collect(pairs)
    if name != AUTO:
        memory = MEMORIES[choose("memory", given.setdefault("memory", entry.memory), MEMORIES)]
        usable = {*_ROLES, *_OF_OBJECT, *UPDATE_KEYS, *entry.keys.values(), *keys_of(memory).values()}
        subject = f"{name} with the memory {memory.name}"
    else:
        usable, subject = {"compressor", *_OF_AUTO}, "auto, which chooses the method, memory and communicator,"
        _refuse_updates_of_auto(given)
    for key in sorted(given.keys() - usable):
        valid = ", ".join(sorted(usable - {"compressor"}))
        raise SettingsError(f"{subject} has no setting {key}. It takes: {valid}.")
    return given


def _refuse_updates_of_auto(given: Mapping[str, Any]) -> None:
    if "every" in given and read_setting("every", given["every"]):
        raise SettingsError(
            "The setting every cannot be combined with the method auto, which chooses among methods for gradients. "
            "Name a method, as in topk:0.01,bits=2,every=auto."
        )


def _update_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Empty where gradients are exchanged."""
    found = {key: settings[key] for key in UPDATE_KEYS if settings.get(key)}
    if found and "every" not in found:
        raise SettingsError(
            f"{next(iter(found))} belongs to an exchange of updates, which the setting every turns on. Add every, as "
            "in every=1."
        )
    return found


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
    name = _method_named(given.get("compressor", "none"), "compressor")
    if name == _DILOCO:
        name, given = "none", {**_OF_DILOCO, **given}
    own = {key: _literal(given[key]) for key in _own_keys(name) if key in given}
    settings = {key: read_setting(key, value) for key, value in given.items() if key in SETTINGS and key not in own}
    if "layers" in given:
        settings["layers"] = _as_dict(given["layers"])
    common = {key: settings.get(key, given[key]) for key in _OF_OBJECT if key in given}
    if name == OFF:
        return Choice(("none", {}), ("none", {}), (OFF, common))
    if "compressor" not in given and settings.keys() - {*_OF_OBJECT}:
        _warn_once(
            "compressor",
            "The dict has no key 'compressor', so nothing is compressed. Add it, as in 'compressor': 'topk'.",
        )
    if "among" in given and name != AUTO:
        _warn_once("among", f"among is a setting of {AUTO}, so {name} does not use it. Leave the key out.")
    of_updates = _update_settings(settings)
    if name == AUTO:
        _refuse_updates_of_auto(given)
        # A script that fills its dict from a command line passes these whatever the compressor is.
        for role, valid in (("memory", MEMORIES), ("communicator", COMMUNICATOR_NAMES)):
            if choose(role, given.get(role, AUTO), [*valid, AUTO]) != AUTO:
                _warn_once(role, f"auto chooses its own {role}, so {given[role]!r} is not used. Leave the key out.")
        of_auto = {key: settings.get(key, given[key]) for key in _OF_AUTO if key in given}
        return Choice((AUTO, {}), (AUTO, {}), (AUTO, of_auto))
    entry = _entry_of(name)
    memory = MEMORIES[choose("memory", given.get("memory", entry.memory if of_updates else "none"), MEMORIES)]
    route = choose("communicator", given.get("communicator", entry.communicator), COMMUNICATOR_NAMES)
    if "memory" not in given and entry.memory != "none" and not of_updates:
        _warn_once(
            name,
            f"{name} loses accuracy without a memory (error feedback). Add 'memory': {entry.memory!r}, or 'memory': "
            "'none' if you mean to do without.",
        )

    # A key that the compressor and its memory both have, such as lr, goes to both.
    settings.update({key: read_setting(key, own[key]) for key in own if key in keys_of(memory).values()})

    def arguments(method: Any) -> dict[str, Any]:
        keys = {name: key for name, key in keys_of(method).items() if key != "world_size"}
        return {name: settings.get(key, SETTINGS[key].default) for name, key in keys.items()}

    of_compressor = arguments(CODECS[name]) if name in CODECS else own
    of_object = (UPDATES, {**of_updates, "communicator": route, **common}) if of_updates else (route, common)
    return Choice((name, of_compressor), (memory.name, arguments(memory)), of_object)


def _literal(value: Any) -> Any:
    """A registered method's setting, as the number, truth or list that its text spells, or else as that text."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(squeeze(value), value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return unquoted(value)


def _as_dict(value: Any) -> Any:
    """`layers`, and the dicts within it, from the text or the pairs that a spec string gave."""
    if isinstance(value, str) and value.strip().startswith("{"):
        value = _pairs_of_dict_text(value.strip())
    is_pairs = isinstance(value, list) and all(isinstance(each, tuple) and len(each) == 2 for each in value)
    if is_pairs and len(dict(value)) < len(value):
        raise SettingsError(f"layers has a key twice, among {[key for key, _ in value]}. Give it once.")
    return {pattern: _as_dict(spec) for pattern, spec in value} if is_pairs else value

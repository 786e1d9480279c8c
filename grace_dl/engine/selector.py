"""Picks tensors by name or size, as the `skip` setting and the keys of `layers` do."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Set, ValuesView
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Real
from typing import Any, Iterator

import numpy as np

from grace_dl.errors import SettingsError
from grace_dl.methods.job import Spec
from grace_dl.methods.settings import SETTINGS, squeeze, whole_number
from grace_dl.methods.text import is_enclosed, items_of, plain, split_at, unquoted
from grace_dl.state.names import Shapes, innermost, mentions_a_wrapper, unwrapped

_ONLY_IN_REGEX = re.compile(r"[\^$|\\+(){}]|^\.\*")
_GLOB = re.compile(r"[*?\[]")
_GLOB_OF_ONE_LETTER = re.compile(r"\[(!.*|\w-\w|0\d+)\]")
_NUMBER = re.compile(r"[-+]?\d[\d_ ]*((\.\d*)?(e\+?\d+)?|(\.\d+)? ?[km])|\d+(\^|\*\*)\d+", re.IGNORECASE)
_LOOKS_LIKE_A_SIZE = re.compile(r"(?i)[<>]=? ?\d.*|[\d.]+ ?([kmg]i?b|[kmg]i|%)|\d+([,.']\d{3})+|\d+,\d+[km]|0\d\d")
_SEPARATOR = re.compile(r"[,;\r\n]")
_ASSIGNMENT = re.compile(r"([A-Za-z][\w-]*)\s*=")
_KEYS = {*map(squeeze, SETTINGS), "skip", "ratio", "rank", "memory", "communicator"}
_NEGATION = re.compile(r"\(\?<?!|\[\^")


@dataclass(frozen=True, order=True)
class _Pattern:
    regex: str
    flags: int
    written: str = field(compare=False)

    def matches(self, name: str) -> bool:
        """A model's wrappers count only for a pattern that mentions one."""
        inner = innermost(name)
        if mentions_a_wrapper(self.regex):
            spellings = [name, unwrapped(name), inner]
        else:
            # `*.fc.weight` matches `module.fc.weight` by its dot.
            spellings = [inner] if inner == name else [inner, f".{inner}"]
        # What a pattern leaves out would come in by another spelling.
        tried = spellings[:1] if _NEGATION.search(self.regex) else spellings
        return any(re.search(self.regex, str(spelling), self.flags) for spelling in tried)

    def __str__(self) -> str:
        return f"{self.regex} with the flags {self.flags}" if self.flags else self.regex


def _pattern(text: str) -> _Pattern:
    if not _KEYS.isdisjoint(map(squeeze, _ASSIGNMENT.findall(text))):
        raise SettingsError(f"skip={text!r} holds another setting. Put a comma between settings, or write \\= for =.")
    if not _ONLY_IN_REGEX.search(text):
        return _Pattern("^" + fnmatch.translate(text) if _GLOB.search(text) else re.escape(text), 0, text)
    try:
        return _Pattern(re.compile(text).pattern, 0, text)
    except (re.error, OverflowError, RecursionError) as error:
        raise SettingsError(
            f"skip={text!r} is not a valid regular expression: {error}. Correct it, or write a part of the name or a "
            "glob, such as bias or *.bn?.*."
        ) from None


def _size(rule: Any) -> int:
    try:
        if isinstance(rule, (str, Real)) and whole_number(rule) >= 0:
            return whole_number(rule)
    except (ValueError, OverflowError):
        pass
    raise SettingsError(f"skip must be a size from 0 up, a pattern for names or a list of them, not {rule!r}.")


def _is_list(text: str) -> bool:
    """Brackets and parentheses belong to globs and regular expressions too."""
    if is_enclosed(text, "("):
        return len(split_at(_SEPARATOR, text[1:-1])) > 1 or is_enclosed(text[1:-1], "'\"")
    return is_enclosed(text, "[{") and not _GLOB_OF_ONE_LETTER.fullmatch(text)


@lru_cache(maxsize=256)
def _rules_in(text: str) -> tuple[int | _Pattern, ...]:
    word = unquoted(text)
    if _LOOKS_LIKE_A_SIZE.fullmatch(word):
        raise SettingsError(f"Cannot read skip={word!r}. A size counts values, and is written as 1000 or 1k.")
    items = items_of(_SEPARATOR, text)
    if len(items) == 1 and _is_list(word):
        items = split_at(_SEPARATOR, word[1:-1])
    elif len(items) == 1:
        if word.lower() in ("", "none", "null", "false"):
            return ()
        return (_size(word) if _NUMBER.fullmatch(word) else _pattern(word),)
    return tuple(rule for item in items for rule in _rules_in(item))


def _rules(value: Any) -> Iterator[int | _Pattern]:
    if isinstance(value, str):
        yield from _rules_in(plain(value))
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _rules(each)
    elif isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        yield _Pattern(value.pattern, int(value.flags & ~re.UNICODE), value.pattern)
    elif isinstance(value, (Set, ValuesView)) or getattr(value, "ndim", None) == 1:
        yield from _rules(list(value))
    elif value is not None and value is not False:
        yield _size(value)


@dataclass(frozen=True)
class Selector:
    """Covers the tensors that have fewer values than `below`, and those whose name matches a pattern."""

    below: int = 0
    #: Sorted, since each rank has a set's in an order of its own.
    patterns: tuple[_Pattern, ...] = ()

    @classmethod
    def read(cls, value: Any) -> Selector:
        """From a size, a pattern for names, or a collection of those."""
        if value is None:
            return _NOTHING
        try:
            rules = set(_rules(value))
        except RecursionError:
            raise SettingsError(
                "skip holds lists within lists that are nested too deeply, or contain themselves. Give one list."
            ) from None
        sizes = [rule for rule in rules if isinstance(rule, int)]
        return cls(max(sizes, default=0), tuple(sorted(rule for rule in rules if isinstance(rule, _Pattern))))

    def covers(self, spec: Spec) -> bool:
        return spec.size < self.below or any(pattern.matches(spec.name) for pattern in self.patterns)

    @property
    def text(self) -> str:
        return ",".join([*([str(self.below)] if self.below else []), *(each.written for each in self.patterns)])

    def describe(self) -> list[Any]:
        return [self.below, *map(str, self.patterns)]

    def complaints(self, shapes: Shapes, setting: str) -> Iterator[str]:
        """About the rules that cover none of these tensors, and were probably meant to. `setting` formats a rule."""
        for pattern in self.patterns:
            if not any(map(pattern.matches, shapes)):
                yield f"{setting.format(repr(pattern.written))} matches no tensor so far."
        is_a_layer = self.below and any(str(self.below) in str(name).split(".") for name in shapes)
        if is_a_layer and all(np.prod(shape) >= self.below for shape in shapes.values()):
            size = setting.format(self.below)
            yield (
                f"{size} is a size, and no tensor is smaller than that. To select the layer with this number, write "
                f"{self.below}.*."
            )


_NOTHING = Selector()

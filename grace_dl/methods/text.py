"""Quotes, brackets and separators in settings that people type."""

from __future__ import annotations

import re

_QUOTES = "'\"`"
_CLOSERS = {"(": ")", "[": "]", "{": "}", **{quote: quote for quote in _QUOTES}}
#: What editors and chat programs make of plain characters, and what they add unseen.
_PLAIN = str.maketrans("“”„«»‘’‚，；：＝−–\u00a0\u202f", '"""""\'\'\',;:=--  ', "\ufeff\u200b")


def plain(text: str) -> str:
    return text.translate(_PLAIN).strip()


def unquoted(text: str) -> str:
    return plain(text).strip(_QUOTES).strip()


def _end_of(text: str, start: int) -> int:
    """The index after the character at `start`, or after the quotes or brackets that it opens if they are closed."""
    if text[start] not in _CLOSERS:
        return start + 1 + (text[start] == "\\" and text[start + 1 : start + 2] not in "\r\n")
    awaited, index = [_CLOSERS[text[start]]], start + 1
    while awaited and index < len(text):
        letter = text[index]
        if letter == awaited[-1]:
            awaited.pop()
        elif letter in _CLOSERS and awaited[-1] not in _QUOTES:
            awaited.append(_CLOSERS[letter])
        index += 1 + (letter == "\\")
    return start + 1 if awaited else index


def is_enclosed(text: str, openers: str) -> bool:
    return len(text) > 1 and text[0] in openers and _end_of(text, 0) == len(text)


def split_at(separator: re.Pattern[str], text: str) -> list[str]:
    """Cuts at the separators that stand outside quotes and brackets."""
    parts, start, index = [], 0, 0
    while index < len(text):
        found = separator.match(text, index)
        if found:
            parts.append(text[start:index].strip())
            start = found.end()
        index = found.end() if found else _end_of(text, index)
    return [*parts, text[start:].strip()]


def items_of(separator: re.Pattern[str], text: str) -> list[str]:
    """As `split_at`, for a text that may stand in quotes as a whole."""
    first, *others = parts = split_at(separator, plain(text))
    while not any(others) and len(first) > 1 and first[0] == first[-1] in _QUOTES:
        first, *others = parts = split_at(separator, first[1:-1].strip())
    return parts

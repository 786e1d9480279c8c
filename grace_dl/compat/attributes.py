"""Notices an assignment that was meant to change a setting, and does not."""

from __future__ import annotations

import difflib
import sys
import warnings
from typing import Any, Collection

from grace_dl.methods.catalogue import CODECS, MEMORIES
from grace_dl.methods.settings import COMMON_KEYS, KEY_OF_ARGUMENT, UPDATE_KEYS, keys_of, squeeze

_OF_COMPRESSORS = {word for codec in CODECS.values() for pair in keys_of(codec).items() for word in pair}
_OF_MEMORIES = {word for memory in MEMORIES.values() for word in keys_of(memory)}
_HOMES = {
    "grace.compressor, if its method has it": _OF_COMPRESSORS,
    "grace.memory, if that memory has it": _OF_MEMORIES,
    "the grace object itself": {*COMMON_KEYS, "compressor", "memory"},
    "the spec from which the object is built": {"communicator", "among", "layers", *UPDATE_KEYS},
}
_SYNONYMS = {"k": "compress_ratio", "density": "compress_ratio", "levels": "quantum_num", "learning_rate": "lr"}


def _nearest(word: str, settings: Collection[str]) -> str | None:
    word = _SYNONYMS.get(word, word)
    by_spelling = {squeeze(setting): setting for setting in sorted(settings)}
    close = difflib.get_close_matches(squeeze(word), by_spelling, 1, 0.8)
    in_part = [setting for setting in sorted(settings) if squeeze(word) in setting.split("_") and word != "steps"]
    return by_spelling[close[0]] if close else in_part[0] if in_part else None


def _is_ours(module: str) -> bool:
    return module.startswith("grace_dl.")


def warn_if_misplaced(owner: Any, attribute: str, settings: Collection[str]) -> None:
    """Called by `__setattr__` for a public attribute that is not one of the `settings`.

    A user's subclass may give any attribute a meaning.
    """
    if hasattr(type(owner), attribute) or attribute in vars(owner) or not _is_ours(type(owner).__module__):
        return
    if _is_ours(sys._getframe(2).f_globals.get("__name__", "")):
        return
    known = {word for words in _HOMES.values() for word in words}
    meant = attribute if attribute in known else _nearest(attribute, settings) or _nearest(attribute, known)
    if meant is None:
        return
    if meant in settings:
        cure = f"Did you mean {meant!r}?"
    else:
        homes = " or ".join(home for home, words in _HOMES.items() if meant in words)
        cure = f"{KEY_OF_ARGUMENT.get(meant, meant)!r} belongs to {homes}."
    own = ", ".join(settings) or "none"
    warnings.warn(
        f"{type(owner).__name__} has no setting {attribute!r}, so this changes nothing. {cure} Its settings are: "
        f"{own}.",
        stacklevel=3,
    )

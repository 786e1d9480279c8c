"""Reads the text that the small transformer learns: the GCIDE dictionary, or any other file."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path

from grace_dl.errors import GraceError

DEBIAN_FILE = "/usr/share/dictd/gcide.dict.dz"
_FEWEST_BYTES = 10_000


def load(path: str) -> bytes:
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise GraceError(
            f"Cannot read {path}: {error.strerror}. Run `apt-get install dict-gcide`, or name a text file with --data."
        ) from None
    try:
        text = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
    except (OSError, EOFError, zlib.error) as error:
        raise GraceError(f"{path} is not a whole gzip file ({error}). Fetch it again.") from None
    if len(text) < _FEWEST_BYTES:
        raise GraceError(f"{path} has {len(text):,} bytes of text. Name a file of at least {_FEWEST_BYTES:,}.")
    return text

"""Applies a series of patches to a source tree, all or nothing."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from grace_dl.upstream import UpstreamError
from grace_dl.upstream.diff import Conflict, FileDiff, parse, with_unix_line_ends


class Patch(NamedTuple):
    #: Its line in `series`: a file, and optionally `OLD=NEW`, a word that is replaced throughout the patch.
    name: str
    text: bytes
    header: str
    diffs: list[FileDiff]


class Change(NamedTuple):
    path: Path
    #: None removes the file.
    content: bytes | None
    #: None keeps the file's mode.
    executable: bool | None


class Misfit(UpstreamError):
    """The patches do not fit these files of a tree."""

    def __init__(self, tree: Path, faults: dict[str, Exception]) -> None:
        super().__init__("\n  ".join([f"the patches do not fit {tree}:", *map(str, faults.values())]))
        self.files = list(faults)


def load(location: Path) -> list[Patch]:
    """The patches of a folder with a `series` file, or the one patch that `location` is."""
    try:
        folder, names = location.parent, [location.name]
        if location.is_dir():
            listed = (location / "series").read_text("utf-8-sig", "replace").splitlines()
            folder, names = location, [name for name in (line.partition("#")[0].strip() for line in listed) if name]
        texts = [(name, _read(folder, name)) for name in names]
    except (OSError, ValueError) as error:
        raise UpstreamError(f"cannot read the patches in {location}: {error}") from error
    if not names or len({folder / name for name in names}) < len(names):
        raise UpstreamError(f"{location / 'series'} must list at least one patch, and each only once")
    return [Patch(name, text, *parse(name, text)) for name, text in texts]


def split_name(name: str) -> tuple[str, bytes, bytes]:
    """A series line's file, the word to replace in it, and the replacement. Without one, both words are empty."""
    renaming = re.fullmatch(r"(.+?) +(\w+)=(\w+)", name)
    return (renaming.group(1), renaming.group(2).encode(), renaming.group(3).encode()) if renaming else (name, b"", b"")


def _read(folder: Path, name: str) -> bytes:
    file, old, new = split_name(name)
    if (folder / file).exists() and not (folder / file).is_file():
        raise ValueError(f"{folder / file} is not a plain file")
    return (folder / file).read_bytes().replace(old, new)


def diffs_by_file(patches: list[Patch]) -> dict[str, list[FileDiff]]:
    chains: dict[str, list[FileDiff]] = {}
    for patch in patches:
        for diff in patch.diffs:
            chains.setdefault(diff.path, []).append(diff)
    return chains


def fingerprint(patches: list[Patch]) -> str:
    """A digest of what the patches do to each file. Their names, headers and grouping do not count."""
    effects = {
        path: [(diff.creates, diff.deletes, diff.executable, list(map(tuple, diff.hunks))) for diff in chain]
        for path, chain in diffs_by_file(patches).items()
    }
    return hashlib.sha256(repr(sorted(effects.items())).encode()).hexdigest()


def plan(patches: list[Patch], tree: Path, reverse: bool = False) -> list[Change]:
    """What must be written for the tree to have all of the patches, or with `reverse` none. Writes nothing."""
    changes = []
    faults: dict[str, Exception] = {}
    for name, chain in diffs_by_file(patches).items():
        path = (tree / name).resolve()
        if tree.resolve() not in path.parents:
            raise UpstreamError(f"{name} is a link that leads out of {tree}. Replace it with a copy.")
        try:
            found = path.read_bytes() if path.exists() else None
            stock, patched = _both_states(chain, found)
        except (Conflict, OSError) as fault:
            faults[name] = fault
            continue
        wanted = stock if reverse else patched
        modes = [diff.was_executable for diff in chain[::-1]] if reverse else [diff.executable for diff in chain]
        executable = next((mode for mode in modes[::-1] if mode is not None), None)
        if wanted != found or (found is not None and executable and not path.stat().st_mode & 0o100):
            changes.append(Change(path, wanted, executable))
    if faults:
        raise Misfit(tree, faults)
    return changes


def _both_states(chain: list[FileDiff], found: bytes | None) -> tuple[bytes | None, bytes | None]:
    """A file without and with its diffs, however many of the first ones it has already."""
    conflicts = []
    texts = [found] if not found or with_unix_line_ends(found) == found else [found, with_unix_line_ends(found)]
    # Hunks are first held to their own line numbers, so that a look-alike elsewhere cannot pass for one.
    for may_move in (False, True):
        for text in texts:
            for applied in range(len(chain), -1, -1):
                try:
                    stock = patched = text
                    for diff in chain[:applied][::-1]:
                        stock = diff.apply(stock, reverse=True, may_move=may_move)
                    for diff in chain[applied:]:
                        patched = diff.apply(patched, may_move=may_move)
                except Conflict as conflict:
                    conflicts.append(conflict)
                    continue
                if text is not found:
                    stock, patched = (state and state.replace(b"\n", b"\r\n") for state in (stock, patched))
                return stock, patched
    if found and b"\r\n" in found and len(texts) == 1:
        raise Conflict(chain[0], "it mixes Windows and Unix line ends. Convert it to one kind")
    raise conflicts[-1]


def write(changes: list[Change]) -> None:
    """Stages every file beside its place before it replaces any, so that a full disk changes nothing."""
    staged: dict[Path, Path] = {}
    made: list[Path] = []
    try:
        for path, content, executable in changes:
            if content is None:
                continue
            for folder in [folder for folder in path.parents if not folder.exists()][::-1]:
                folder.mkdir()
                made.append(folder)
            draft = staged[path] = path.with_name(f".{path.name}.{os.getpid()}.patching")
            draft.write_bytes(content)
            mode = (path if path.exists() else draft).stat().st_mode & 0o777
            if executable is not None:
                mode = mode | (mode & 0o444) >> 2 if executable else mode & 0o666
            draft.chmod(mode)
        for path, content, _ in changes:
            if content is not None:
                staged.pop(path).replace(path)
                continue
            path.unlink()
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)
    except OSError as error:
        raise UpstreamError(f"cannot write the patched files: {error}. Fix that and run this again.") from error
    finally:
        for draft in staged.values():
            with contextlib.suppress(OSError):
                draft.unlink()
        for folder in made[::-1]:
            with contextlib.suppress(OSError):
                folder.rmdir()


def apply(patches: list[Patch], tree: Path) -> None:
    write(plan(patches, tree))

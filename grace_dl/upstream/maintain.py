"""`grace-dl patches`: turns a series into a git repository with one commit for each patch, and back."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
from pathlib import Path
from typing import Mapping
from urllib.parse import quote, unquote

from grace_dl.upstream import UpstreamError, pins, series, source

_STOCK = "stock"
_TRAILER = re.compile(r"^Patch: *((?:\.\./common/)?[\w.-]+\.patch(?: +\w+=\w+)?) *$", re.MULTILINE)
_SHARED = "../common/"
# What is written must not depend on the maintainer's git settings.
_PLAIN_GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_IDENTITY = ("-c", "user.name=grace-dl", "-c", "user.email=")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = "edit: make DIR, with one commit for each patch. save: write DIR's commits back to patches/"
    parser.add_argument("action", choices=["edit", "save"], help=actions)
    parser.add_argument("upstream", metavar="UPSTREAM[==VERSION]", help="horovod, horovod==0.18.2 or byteps")
    parser.add_argument("tree", metavar="DIR", type=Path, help="the git repository to work in")


def run(args: argparse.Namespace) -> int:
    if args.action == "edit":
        release = pins.find(args.upstream)
        edit(source.fetch(release), release.patches, args.tree)
        print(f"{args.tree} holds {release}, with one commit for each patch after the tag `{_STOCK}`")
    else:
        asked = pins.find(args.upstream)
        release = pins.of_version(asked.name, pins.stated_version(asked, args.tree))
        if "==" in args.upstream and release != asked:
            raise UpstreamError(f"{args.tree} holds {release}, not {asked}. Leave out the version.")
        print(f"{release.patches}: {', '.join(save(args.tree, release.patches)) or 'nothing'} changed")
    return 0


def edit(archive: bytes, location: Path, tree: Path) -> None:
    if tree.exists() and (not tree.is_dir() or any(tree.iterdir())):
        raise UpstreamError(f"{tree} is in the way: it exists and is not an empty folder. Name a new one.")
    patches = series.load(location)
    source.unpack(archive, tree)
    _git(tree, "init")
    # Archives carry .gitattributes files that would rewrite line ends.
    (tree / ".git" / "info").mkdir(exist_ok=True)
    (tree / ".git" / "info" / "attributes").write_text("* -text\n")
    _commit(tree, "The source archive")
    _git(tree, "tag", _STOCK)
    for patch in patches:
        series.apply([patch], tree)
        _commit(tree, f"{patch.header}\n\nPatch: {patch.name}")
    _remember(tree, {patch.name: patch.text for patch in patches})


def save(tree: Path, location: Path) -> list[str]:
    """Writes the patches whose commits changed, and returns their names. Keeps what others changed meanwhile."""
    if not _baseline(tree).is_dir():
        raise UpstreamError(f"{tree} was not made by `grace-dl patches edit`. Run that first, and commit there.")
    unsaved = _git(tree, "status", "--short").decode()
    if unsaved:
        raise UpstreamError(f"{tree} has changes that are in no commit. Commit or remove them:\n{unsaved.rstrip()}")
    ours = _patches_of_commits(tree)
    if not location.is_dir() and list(ours) != [location.name]:
        raise UpstreamError(f"{location.name} is a single patch: squash your commits into the one that names it")
    if not ours:
        raise UpstreamError(f"{tree} has no commit after the tag `{_STOCK}`. Check out the branch with the patches.")
    folder = location if location.is_dir() else location.parent
    before = {unquote(path.name): path.read_bytes() for path in _baseline(tree).iterdir()}
    now = {patch.name: patch.text for patch in series.load(location)}
    changed = [name for name in sorted({*before, *ours}) if not _same(name, before.get(name), ours.get(name))]
    clashes = [name for name in changed if now.get(name) != before.get(name)]
    if clashes:
        raise UpstreamError(f"{', '.join(clashes)} also changed in {folder}: run `edit` again, in a new folder")
    # A shared patch that this series drops stays for the other.
    written = [name for name in changed if name in ours or not name.startswith(_SHARED)]
    changes = [_as_filed(folder, name, ours.get(name), listed=name in now) for name in written]
    if location.is_dir():
        names, listed = [name for name in ours if name in now or name in changed], list(now)
        for at, theirs in enumerate(listed):
            if theirs not in before and theirs not in ours:
                names.insert(max((names.index(name) + 1 for name in listed[:at] if name in names), default=0), theirs)
        changes.append(series.Change(location / "series", "".join(f"{name}\n" for name in names).encode(), None))
        shared = [change.content or b"" for name, change in zip(written, changes) if name.startswith(_SHARED)]
        for single in location.parent.glob("*.patch") if shared else ():
            changes.append(series.Change(single, with_shared_files(single.read_bytes(), shared), None))
    elif changed:
        shared = [path.read_bytes() for path in folder.glob("common/*.patch")]
        if with_shared_files(ours[location.name], shared) != ours[location.name]:
            raise UpstreamError(
                f"a commit changes a file that {location.name} only copies from {folder / 'common'}. "
                "Change it in a series that lists that patch: saving there updates the copy."
            )
    series.write(changes)
    _remember(tree, {name: ours.get(name) for name in changed})
    return changed


def _as_filed(folder: Path, name: str, text: bytes | None, listed: bool) -> series.Change:
    """Undoes the replacement that a series line asks for."""
    file, old, new = series.split_name(name)
    path = (folder / file).resolve()
    if text and old and old in text:
        raise UpstreamError(f"{file} is shared, so it cannot name both {old.decode()} and {new.decode()}. Reword it.")
    text = text and text.replace(new, old)
    if name.startswith(_SHARED) and not listed and path.exists() and not _same(file, path.read_bytes(), text):
        raise UpstreamError(f"{path} exists, with other changes than your commit. Give your patch another name.")
    return series.Change(path, text, None)


def with_shared_files(patch: bytes, shared: list[bytes]) -> bytes:
    """A patch that must stand alone, with its copies of the files that `shared` add brought up to date."""
    current = {part.partition(b"\n")[0]: part for text in shared for part in _by_file(text)[1:]}
    header, *parts = _by_file(patch)
    return header + b"".join(current.get(part.partition(b"\n")[0], part) for part in parts)


def _by_file(patch: bytes) -> list[bytes]:
    return re.split(rb"(?m)^(?=diff --git )", patch)


def _patches_of_commits(tree: Path) -> dict[str, bytes]:
    patches: dict[str, bytes] = {}
    for commit in _git(tree, "rev-list", "--reverse", f"{_STOCK}..HEAD").decode().split():
        message = _git(tree, "log", "-1", "--format=%B", commit).decode()
        trailer, header = _TRAILER.search(message), _TRAILER.sub("", message).strip()
        changes = _git(tree, "diff", "--no-renames", f"{commit}^", commit)
        if not trailer or trailer.group(1) in patches or "\n\n" not in header:
            raise UpstreamError(
                f"commit {commit[:8]} ({header.partition(chr(10))[0]}) needs a subject, a paragraph that says why, "
                "and a last line of its own such as `Patch: 0007-purpose.patch`"
            )
        name = trailer.group(1)
        patches[name] = f"{header}\n\n".encode() + re.sub(rb"(?m)^index .*\n", b"", changes)
        series.parse(name, patches[name])
    return patches


def _same(name: str, one: bytes | None, other: bytes | None) -> bool:
    """Whether two patches differ at most in how they are laid out."""
    if one is None or other is None:
        return one is other
    (header, diffs), (other_header, other_diffs) = series.parse(name, one), series.parse(name, other)
    return header == other_header and [vars(diff) for diff in diffs] == [vars(diff) for diff in other_diffs]


def _baseline(tree: Path) -> Path:
    return tree / ".git" / "grace-patches"


def _remember(tree: Path, texts: Mapping[str, bytes | None]) -> None:
    series.write([series.Change(_baseline(tree) / quote(name, safe=""), text, None) for name, text in texts.items()])


def _commit(tree: Path, message: str) -> None:
    _git(tree, "add", "--all", "--force")
    _git(tree, *_IDENTITY, "commit", "--cleanup=whitespace", "--message", message)


def _git(tree: Path, *arguments: str) -> bytes:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        outcome = subprocess.run(["git", *arguments], cwd=tree, env={**variables, **_PLAIN_GIT}, capture_output=True)
    except FileNotFoundError as error:
        raise UpstreamError("editing patches needs git. On Debian and Ubuntu: apt-get install git") from error
    if outcome.returncode:
        raise UpstreamError(f"git failed in {tree}: {(outcome.stderr or outcome.stdout).decode().strip()}")
    return outcome.stdout

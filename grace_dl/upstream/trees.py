"""Recognises a user's source tree by its contents, and says which commands make any other tree fit."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
from pathlib import Path

from grace_dl.upstream import UpstreamError, pins, series


def plan(requirement: str, tree: Path, reverse: bool = False) -> tuple[pins.Release, list[series.Change]]:
    """The release in `tree`, and the changes that patch it. Writes nothing."""
    asked = pins.find(requirement)
    stated = pins.stated_version(asked, tree)
    try:
        # Neighbouring releases can fit the same patches, so another version passes only if the user names ours.
        release = asked if "==" in requirement else pins.of_version(asked.name, stated)
    except UpstreamError as error:
        siblings = [each for each in pins.releases() if each.name == asked.name]
        fitting = next((each for each in siblings if _fits(each, tree)), None)
        lines = [f"{tree} states another version: {error}.", *_cure(fitting or asked, tree, [asked.version_file])]
        if fitting:
            lines += [f"The patches do fit it. To use them untested, give {asked.name}=={fitting.version} as UPSTREAM."]
        raise UpstreamError("\n".join(lines)) from error
    try:
        return release, series.plan(series.load(release.patches), tree, reverse)
    except series.Misfit as misfit:
        lines = [str(misfit)]
        with contextlib.suppress(UpstreamError):
            if pins.of_version(release.name, stated) != release:
                lines = [f"{tree} holds {release.name} {stated}, not {release}."]
        raise UpstreamError("\n".join(lines + _cure(release, tree, misfit.files))) from misfit


def _fits(release: pins.Release, tree: Path) -> bool:
    with contextlib.suppress(series.Misfit):
        series.plan(series.load(release.patches), tree)
        return True
    return False


def _cure(release: pins.Release, tree: Path, misfits: list[str]) -> list[str]:
    reasons, commands = _git_cure(release, tree, misfits)
    if not commands:
        fresh = f"{tree.resolve()}-{release.tag}"
        reasons = [f"This is not a complete, unedited tree of {release}. Undo your edits, or patch a fresh clone"]
        commands = [["git", "clone", "--recursive", "--branch", release.tag, release.repository, fresh]]
    typed = ("  " + " ".join(map(shlex.quote, command)) for command in commands)
    return [f"Nothing was changed. {'. '.join(reasons)}. Run:", *typed]


def _git_cure(release: pins.Release, tree: Path, misfits: list[str]) -> tuple[list[str], list[list[str]]]:
    """What is wrong with a clone, and the commands that set it right without losing an edit."""
    # With PKG-INFO, the repository was made from an archive and has none of the upstream's tags.
    head = (tree / ".git").exists() and not (tree / "PKG-INFO").exists() and _git(tree, "rev-parse", "HEAD")
    if not head:
        return [], []
    reasons, commands, git = [], [], ["git", "-C", str(tree)]
    tagged = _git(tree, "rev-parse", "--verify", f"{release.tag}^{{commit}}")
    submodules = [line.partition("\t")[2] for line in _git(tree, "ls-files", "--stage") if line.startswith("160000")]
    for folder in ["", *(name for name in submodules if (tree / name / ".git").exists())]:
        prefix = folder and f"{folder}/"
        in_the_way = {name[len(prefix) :] for name in misfits if name.startswith(prefix)}
        states = _git(tree / folder, "status", "--porcelain", "--no-renames", "--ignore-submodules", "-uall")
        # A checkout may trip over any edit, not only over those that the patches do.
        edited = [line[3:] for line in states if line[3:] in in_the_way or (tagged != head and line[0] != "?")]
        if edited:
            reasons = [
                "Your edits are in the way: `git stash` sets them aside, and `git stash pop` brings them back, with a "
                "conflict to resolve wherever a patch has changed the same line"
            ]
            commands.append(["git", "-C", str(tree / folder), "stash", "push", "-u", "--", *edited])
    if tagged != head:
        reasons.append(f"The clone is not at the tag {release.tag}")
        commands += [] if tagged else [[*git, "fetch", release.repository, "tag", release.tag]]
        commands.append([*git, "checkout", release.tag])
    stale = [line for line in _git(tree, "submodule", "status") if line.startswith(("-", "+"))]
    if stale:
        reasons.append("Its submodules are missing, or at other commits")
    if stale or tagged != head:
        commands.append([*git, "submodule", "update", "--init", "--recursive"])
    return reasons, commands


def _git(folder: Path, *arguments: str) -> list[str]:
    """The lines that git prints: none if it fails or is not installed."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        command = ["git", "--no-optional-locks", "-c", "core.quotePath=false", "-C", str(folder), *arguments]
        outcome = subprocess.run(command, env=variables, capture_output=True)
    except OSError:
        return []
    return [] if outcome.returncode else os.fsdecode(outcome.stdout).splitlines()

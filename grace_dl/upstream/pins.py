"""The upstream releases that we have patches for."""

from __future__ import annotations

import configparser
import os
import re
from pathlib import Path
from typing import NamedTuple

from grace_dl.upstream import UpstreamError

_SHIPPED = Path(__file__).resolve().parent / "patches"
PATCHES = _SHIPPED if _SHIPPED.is_dir() else _SHIPPED.parents[2] / "patches"


class Release(NamedTuple):
    name: str
    version: str
    sha256: str
    patches: Path
    version_file: str
    repository: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def tag(self) -> str:
        return f"v{self.version}"

    @property
    def archive_name(self) -> str:
        return f"{self.name}-{self.version}.tar.gz"


def releases() -> list[Release]:
    pins = configparser.ConfigParser()
    pins.read_string((PATCHES / "pins.ini").read_text(encoding="utf-8"))
    found = []
    for section in pins.sections():
        name, version = section.split("==")
        pin = pins[section]
        found.append(
            Release(name, version, pin["sha256"], PATCHES / pin["patches"], pin["version_file"], pin["repository"])
        )
    return found


def find(requirement: str) -> Release:
    """The release that `name` or `name==version` stands for."""
    name, _, version = (part.strip() for part in requirement.lower().partition("=="))
    candidates = [release for release in releases() if release.name == name]
    if not candidates:
        names = " or ".join(sorted({release.name for release in releases()}))
        raise UpstreamError(f"unknown upstream {requirement!r}: give {names}, optionally with ==VERSION")
    for release in candidates:
        if version in ("", release.version):
            return release
    supported = ", ".join(release.version for release in candidates)
    raise UpstreamError(f"there are no patches for {name} {version}. Supported versions: {supported}")


def of_version(name: str, version: str) -> Release:
    """The release that a tree or an installed package may be. BytePS's git tags all state 0.2.5, with no suffix."""
    version = version.partition("+")[0]
    stating = [each for each in releases() if each.name == name and each.version.partition(".post")[0] == version]
    return stating[0] if stating else find(f"{name}=={version or 'of no version'}")


def stated_version(release: Release, tree: Path) -> str:
    """What a source tree of this release's upstream gives as its version, or ""."""
    marker = tree / release.version_file
    if not os.path.isfile(marker) or not os.path.isfile(tree / "setup.py"):
        raise UpstreamError(
            f"{tree} is not a {release.name} source tree. Name the folder with setup.py and {release.version_file}."
        )
    stated = re.search(r"^(?:__version__|VERSION) *= *([^#+\n]+)", marker.read_text("utf-8", "replace"), re.MULTILINE)
    # Horovod writes '0.28.1' and BytePS (0, 2, 5, post15).
    return ".".join(re.findall(r"\w+", stated.group(1))) if stated else ""

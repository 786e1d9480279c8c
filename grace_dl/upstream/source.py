"""Gets a release's pinned archive, and unpacks it."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import tarfile
from pathlib import Path, PurePosixPath

from grace_dl.upstream import UpstreamError, cache, index
from grace_dl.upstream.pins import Release


def fetch(release: Release, archive: Path | None = None) -> bytes:
    """The checked archive: from the given file or folder, else the cache, else the package index."""
    if archive:
        archive = archive / release.archive_name if archive.is_dir() else archive
        try:
            return _checked(release, archive.read_bytes(), str(archive))
        except OSError as error:
            raise UpstreamError(
                f"cannot read the archive: {error}. Give --archive the path of {release.archive_name}."
            ) from error
    kept = cache.folder("archives") / release.archive_name
    with cache.locked(release.archive_name):
        with contextlib.suppress(OSError, UpstreamError):
            return _checked(release, kept.read_bytes(), str(kept))
        if os.path.lexists(kept):
            cache.warn(f"{kept} is damaged or unreadable, so it is downloaded again.")
        print(f"Downloading {release.archive_name}", flush=True)
        content = _checked(release, index.download(release.name, release.archive_name), "the download")
        cache.keep(content, kept)
    return content


def _checked(release: Release, content: bytes, origin: str) -> bytes:
    found = hashlib.sha256(content).hexdigest()
    if found != release.sha256:
        raise UpstreamError(
            f"{origin} has the wrong checksum for {release}, and was not used\n"
            f"  expected sha256 {release.sha256}\n"
            f"  found           {found}\n"
            f"Get {release.archive_name} as PyPI has it, and pass it with --archive FILE."
        )
    return content


def unpack(archive: bytes, tree: Path) -> None:
    """Writes the archive's top folder as `tree`. Only plain files come out, so no link can lead outside."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts:
                raise UpstreamError(f"the archive names a file outside its folder: {member.name}")
            content = members.extractfile(member) if member.isfile() else None
            if content:
                path = tree.joinpath(*name.parts[1:])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())
                path.chmod(0o755 if member.mode & 0o100 else 0o644)

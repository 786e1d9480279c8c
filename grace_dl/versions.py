"""The framework releases that the tests run on."""

from __future__ import annotations

import re
import warnings

TESTED = {
    "torch": ("1.4", "2.16"),
    "tensorflow": ("1.15", "2.22"),
    "keras": ("2.2", "3.16"),
    "mxnet": ("1.9", "1.9"),
}


def numbers(version: str) -> tuple[int, ...]:
    """The major and minor version, for comparing. Empty if `version` has no number."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def warn_if_untested(framework: str, version: str) -> None:
    """Warns when `version` is older than the oldest tested release, or newer than the newest."""
    oldest, newest = TESTED[framework]
    if not numbers(oldest) <= numbers(version) <= numbers(newest):
        tested = oldest if oldest == newest else f"{oldest} to {newest}"
        warnings.warn(
            f"{framework} {version} is outside the range that grace_dl is tested with ({tested}). "
            f"If something fails, try {framework} {newest}.",
            stacklevel=3,
        )

"""What this environment holds, found without importing it: a framework takes seconds to load, and may crash."""

from __future__ import annotations

import ast
import base64
import csv
import hashlib
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

#: A module that `grace-dl build` adds to an upstream. It holds one dict, of what the wheel was built from.
STAMP = "_grace_build.py"

_PROBE = """
import importlib, inspect, sys
module = importlib.import_module(sys.argv[1])
print("\\nprobe:", "grace" in inspect.signature(module.DistributedOptimizer).parameters)
"""


class Probe(NamedTuple):
    #: Why the module does not load, or "".
    failure: str
    takes_grace: bool


def folder(package: str) -> Path | None:
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin and spec.has_location else None


def _record(package: str) -> tuple[Path, list[list[str]]] | None:
    """The .dist-info folder that owns a package, and its list of files. tensorflow-cpu owns `tensorflow`."""
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(package)
    # A package that has lost its __init__.py has no `folder`, yet pip holds it to be installed.
    homes = spec and spec.submodule_search_locations or []
    for record in [path for home in homes for path in sorted(Path(home).parent.glob(f"{package}*.dist-info/RECORD"))]:
        rows = list(csv.reader(record.read_text("utf-8").splitlines()))
        if any(row[:1] == [f"{package}/__init__.py"] for row in rows):
            return record.parent, rows
    return None


def version(package: str) -> str | None:
    record = _record(package)
    if not record and not folder(package):
        return None
    stated = record and re.search(r"^Version: (.+)", (record[0] / "METADATA").read_text("utf-8"), re.MULTILINE)
    if stated:
        return stated.group(1)
    words = _python(f"import {package}; print({package}.__version__)").stdout.split()
    return words[-1] if words else "of unknown version"


def binaries(package: str) -> str:
    """A digest of a package's libraries, which tells two builds of one version apart, such as with and without CUDA."""
    record = _record(package)
    libraries = sorted(row[:2] for row in record[1] if re.search(r"\.so[.\d]*$", row[0])) if record else []
    return hashlib.sha256(repr(libraries).encode()).hexdigest()


def is_intact(package: str) -> bool:
    """Whether the package's files are as pip installed them."""
    record = _record(package)
    if not record:
        return False
    for name, checksum, *_ in record[1]:
        path = record[0].parent / name
        if name.startswith("../"):
            # Older pips rewrite a script's first line and keep its checksum.
            if not path.is_file():
                return False
        elif checksum.startswith("sha256="):
            digest = hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b""
            if base64.urlsafe_b64encode(digest).decode().rstrip("=") != checksum[len("sha256=") :]:
                return False
    return True


def stamp(package: str) -> dict[str, Any]:
    """Empty unless `grace-dl build` made the installed package."""
    home = folder(package)
    try:
        return dict(ast.literal_eval((home / STAMP).read_text("utf-8"))) if home else {}
    except (OSError, SyntaxError, ValueError):
        return {}


def probe(module: str) -> Probe:
    """Loads an upstream's plugin, such as horovod.torch, in a process of its own."""
    try:
        outcome = _python(_PROBE, module)
    except subprocess.TimeoutExpired as error:
        return Probe(f"it was still loading after {error.timeout:.0f} s", False)
    if "\nprobe:" in outcome.stdout:
        return Probe("", "\nprobe: True" in outcome.stdout)
    # Horovod prints that a plugin is missing, and then imports without it.
    lines = re.findall(r"Extension \S+ has not been built", outcome.stdout) or outcome.stderr.strip().splitlines()
    return Probe(lines[-1] if lines and outcome.returncode > 0 else f"it crashed ({outcome.returncode})", False)


def has_static_alloc_fault() -> bool | None:
    """Whether MXNet, without our fix, gives wrong gradients under static_alloc. None if it does not get that far."""
    code = "from grace_dl.mxnet.gluon import has_static_alloc_fault as test; print(test())"
    return {"True": True, "False": False}.get(_python(code).stdout.strip().rpartition("\n")[2])


def gpu_check() -> dict[str, Any]:
    """What `grace_dl.gpu_check` reports."""
    outcome = _python("import runpy; runpy.run_module('grace_dl.gpu_check', run_name='__main__')")
    if outcome.returncode:
        return {"gpu": "a GPU", "faults": (outcome.stderr.strip().splitlines() or ["the check crashed"])[-1:]}
    return dict(json.loads(outcome.stdout.splitlines()[-1]))


def import_failure(module: str) -> str:
    """Why a module does not load, or ""."""
    outcome = _python(f"import {module}")
    return (outcome.stderr.strip().splitlines() or ["it crashed"])[-1] if outcome.returncode else ""


def _python(code: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    # In the working directory, an upstream's source tree would hide the installed package.
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd="/", capture_output=True, text=True, errors="replace", timeout=600)

"""`grace-dl doctor`: says what is installed, whether it is patched and loads, and how to fix each problem."""

from __future__ import annotations

import argparse
import platform
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

from grace_dl import __version__
from grace_dl.upstream import UpstreamError, cuda, installed, installer, pins, series, toolchain
from grace_dl.upstream.recipes import FRAMEWORKS, ON_HOST, OVER_NCCL, Recipe, recipe_for

_STATIC_ALLOC = {
    True: "has the static_alloc fault (wrong gradients); importing a patched horovod.mxnet or byteps.mxnet fixes it",
    False: "does not have the static_alloc fault",
    None: "could not be tested for the static_alloc fault",
}


class Finding(NamedTuple):
    subject: str
    text: str
    #: Set for a problem: how to fix it.
    cure: str = ""


class Absent(Finding):
    """Something optional that is not there."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each line starts with ok, absent (optional, and not here) or PROBLEM. Exits with 1 on a problem."


def run(args: argparse.Namespace) -> int:
    problems = 0
    for finding in _findings():
        state = "PROBLEM" if finding.cure else "absent" if isinstance(finding, Absent) else "ok"
        print(f"{state:8}{finding.subject:20}{finding.text}", flush=True)
        if finding.cure:
            print(f"{'':28}to fix it: {finding.cure}")
            problems += 1
    if not problems:
        print("No problems. What is absent matters only if you use it: DDP needs neither Horovod nor BytePS.")
    return 1 if problems else 0


def _findings() -> Iterator[Finding]:
    yield Finding("grace_dl", f"{__version__} on Python {platform.python_version()} ({sys.executable})")
    for package in ("numpy", "numba"):
        version = installed.version(package)
        failure = installed.import_failure(package) if version else "not installed"
        yield Finding(package, failure or str(version), _install("--upgrade numba") if failure else "")
    for package in FRAMEWORKS:
        version = installed.version(package)
        yield Finding(package, version) if version else Absent(package, "is not installed")
    if installed.folder("mxnet"):
        yield Finding("mxnet", _STATIC_ALLOC[installed.has_static_alloc_fault()])
    if installed.folder("torch") and cuda.has_driver():
        yield from _gpu_kernels()
    try:
        yield Finding("compiler", toolchain.banner(*toolchain.compilers()["CXX"], "--version"))
    except UpstreamError as error:
        yield Absent("compiler", f"only `grace-dl build` needs one, and {error}")
    for name in dict.fromkeys(release.name for release in pins.releases()):
        yield from _upstream(name)


def _install(arguments: str) -> str:
    return f"{'uv' if installer.uv() else 'python -m'} pip install {arguments}"


def _gpu_kernels() -> Iterator[Finding]:
    subject, found = "GPU kernels", installed.gpu_check()
    if not found:
        yield Absent(subject, "were not checked, since torch finds no GPU")
    elif not found["faults"]:
        yield Finding(subject, f"of every method give the CPU's results on {found['gpu']}")
    for fault in found.get("faults", ()):
        yield Finding(subject, fault, "install the Triton that came with torch, a C compiler and Python's headers")


def _upstream(name: str) -> Iterator[Finding]:
    home, version = installed.folder(name), installed.version(name)
    if not home or not version:
        yield Absent(name, f"is not installed; `grace-dl build {name}` installs it")
        return
    cure = f"grace-dl build {name}"
    try:
        release = pins.of_version(name, version)
    except UpstreamError as error:
        yield Finding(name, str(error), cure)
        return
    if release != pins.find(name):
        cure += f"=={release.version}"
    stamp = installed.stamp(name)
    if stamp and stamp.get("patches") != series.fingerprint(series.load(release.patches)):
        yield Finding(name, f"{version} was built with the patches of another grace_dl", cure)
    elif stamp and not installed.is_intact(name):
        yield Finding(name, f"{version} has files that were changed or removed after it was installed", cure)
    else:
        yield Finding(name, version)

    recipe = recipe_for(release)
    if not recipe.frameworks:
        yield Finding(name, "has no framework to run with", f"{_install('torch')} && {cure}")
    built_for = recipe.built_for(home)
    for framework, now in recipe.frameworks.items():
        plugin = f"{name}.{framework}"
        then = built_for.get(framework)
        if built_for and not then:
            yield Finding(plugin, f"was not built, although {framework} {now} is installed", cure)
        elif then and then.partition("+")[0] != now.partition("+")[0] or stamp and then != now:
            yield Finding(plugin, f"was built for {framework} {then}, but {framework} {now} is installed", cure)
        else:
            yield _loaded(plugin, framework, cure)
            yield from _path(recipe, home / framework, cure)


def _path(recipe: Recipe, plugin: Path, cure: str) -> Iterator[Finding]:
    """How a plugin carries tensors, as its compiled code shows, and whether that suits this machine."""
    subject, libraries = f"{recipe.release.name}.{plugin.name}", list(plugin.rglob("*.so"))
    if not libraries:
        return
    path = recipe.path_of(b"".join(library.read_bytes() for library in libraries))
    text, has_driver = f"carries {path}", cuda.has_driver()
    if path != ON_HOST and recipe.gpu_build_needs_driver and not has_driver:
        yield Finding(subject, f"{text}, so no worker can start here, without an NVIDIA driver", f"{cure} --cpu")
    elif path == OVER_NCCL:
        yield Finding(subject, text if has_driver else f"{text}; this machine has no NVIDIA driver")
    else:
        yield Finding(subject, f"{text}; {recipe.gpu().lack or f'`{cure} --gpu` builds it with NCCL'}")


def _loaded(plugin: str, framework: str, cure: str) -> Finding:
    probe = installed.probe(plugin)
    if probe.failure:
        failure = installed.import_failure(framework)
        if failure:
            return Finding(framework, f"does not load: {failure}", f"reinstall {framework}, then {cure}")
        return Finding(plugin, f"does not load: {probe.failure}", cure)
    if not probe.takes_grace:
        return Finding(plugin, "loads, but is not patched: it takes no grace object", cure)
    return Finding(plugin, "patched, and loads")

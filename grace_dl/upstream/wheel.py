"""Builds a patched wheel, or finds it in the cache."""

from __future__ import annotations

import configparser
import contextlib
import fnmatch
import hashlib
import inspect
import json
import os
import platform
import pprint
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from grace_dl import __version__
from grace_dl.upstream import UpstreamError, cache, installed, progress, series, source, toolchain
from grace_dl.upstream.recipes import FRAMEWORKS, OVER_NCCL, Recipe

_COMPILER_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_", "CUDA_HOME", "CPATH", "LIBRARY_PATH")
# What `pip wheel --no-build-isolation` would call, in an environment that may have no pip.
_BUILD = "import sys; from setuptools import build_meta; build_meta.__legacy__.build_wheel(sys.argv[1])"


class Wheel:
    """The wheel that this environment needs. Its version ends in a digest of everything that goes into it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.release = recipe.release
        self.patches = series.load(self.release.patches)
        self.compilers = toolchain.compilers()
        prefixes = _COMPILER_VARIABLES + recipe.variables
        variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        self.gpu = recipe.gpu()
        self.inputs = {
            "grace_dl": __version__,
            "archive": self.release.sha256,
            "patches": series.fingerprint(self.patches),
            "recipe": hashlib.sha256(Path(inspect.getfile(type(recipe))).read_bytes()).hexdigest(),
            "frameworks": recipe.frameworks,
            "binaries": {package: installed.binaries(package) for package in recipe.frameworks},
            "platform": [sysconfig.get_config_var("SOABI"), *platform.libc_ver()],
            "compilers": [[toolchain.banner(*cc, "--version"), *cc[1:]] for cc in self.compilers.values()],
            "variables": {**variables, **recipe.environment()},
            "facts": recipe.facts(),
            "gpu": [part and part.version for part in (self.gpu.toolkit, self.gpu.nccl)],
        }
        digest = hashlib.sha256(json.dumps(self.inputs, sort_keys=True).encode()).hexdigest()
        self.local_version = f"+grace.{__version__}.b{digest[:12]}"
        self.version = self.release.version + self.local_version
        self.name = f"{self.release.name}-{self.version}"

    def get(self, archive: Path | None, jobs: int) -> Path:
        with cache.locked(self.name):
            for path in cache.folder("wheels").glob(f"{self.name}-*.whl"):
                if _is_whole(path):
                    print(f"Using {path}", flush=True)
                    return path
                cache.warn(f"{path} is damaged or unreadable, so it is built again.")
            return self._build(source.fetch(self.release, archive), jobs)

    def _build(self, archive: bytes, jobs: int) -> Path:
        missing = self.recipe.missing_requirements()
        if missing:
            progress.pip_install(*missing)
        with tempfile.TemporaryDirectory(prefix=f"{self.name}-", dir=_place_to_build()) as scratch:
            work = Path(scratch).resolve()
            tree = work / "source"
            source.unpack(archive, tree)
            series.apply(self.patches, tree)
            self._label(tree)
            python = _python_inside(work)
            targets = ", ".join(f"{package} {version}" for package, version in self.recipe.frameworks.items())
            print(f"CUDA and NCCL: {self.gpu}", flush=True)
            log = cache.folder("logs") / f"{self.name}.log"
            output = progress.run(
                f"Building {self.release} for {targets}",
                [python, "-u", "-c", _BUILD, work / "dist"],
                log,
                cwd=tree,
                env=self._environment(work, python, jobs),
            )
            built = next((work / "dist").glob("*.whl"))
            fault = self._fault(built)
            if fault:
                raise progress.failure(f"{fault}. Nothing was installed.", output, log)
            return cache.keep(built.read_bytes(), cache.folder("wheels") / built.name)

    def _fault(self, built: Path) -> str:
        if not built.name.startswith(f"{self.name}-"):
            return f"the build gave {built.name} instead of {self.name}"
        with zipfile.ZipFile(built) as wheel:
            for framework in self.recipe.frameworks:
                plugins = fnmatch.filter(wheel.namelist(), f"{self.release.name}/{framework}/*.so")
                if not plugins:
                    return f"the build left out the {framework} plugin"
                if self.recipe.wants_gpu and self.recipe.path_of(b"".join(map(wheel.read, plugins))) != OVER_NCCL:
                    return f"the {framework} plugin was built without NCCL"
        return ""

    def _label(self, tree: Path) -> None:
        (tree / self.release.name / installed.STAMP).write_text(pprint.pformat(self.inputs) + "\n", "utf-8")
        options = configparser.ConfigParser(interpolation=None)
        options.read(tree / "setup.cfg")
        options.read_dict({"egg_info": {"tag_build": self.local_version}})
        with (tree / "setup.cfg").open("w") as stream:
            options.write(stream)

    def _environment(self, work: Path, python: Path, jobs: int) -> dict[str, str]:
        prefix = self.recipe.prefix
        switches = {f"{prefix}_{word}_{name}" for word in ("WITH", "WITHOUT") for name in FRAMEWORKS.values()}
        variables = {name: value for name, value in os.environ.items() if name not in switches}
        variables.update(
            PATH=f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}",
            MAKEFLAGS=f"-j{jobs}",
            # Paths below `work` reach ccache as relative ones, so the next fresh tree finds what this one compiled.
            CCACHE_BASEDIR=str(work),
            CCACHE_SLOPPINESS="include_file_ctime,include_file_mtime",
        )
        ccache = toolchain.which("ccache")
        if ccache and not _compiles([ccache, *self.compilers["CC"]], work):
            cache.warn("ccache fails, perhaps for a full or read-only cache, so this build does without it.")
            variables["CCACHE_DISABLE"] = "1"
        for variable, command in self.compilers.items():
            variables[variable] = " ".join(map(shlex.quote, command))
            if ccache and not self.recipe.finds_ccache and Path(command[0]).name != "ccache":
                # A script, since distutils links with only the first word of CXX.
                script = work / "bin" / Path(command[0]).name
                script.parent.mkdir(exist_ok=True)
                script.write_text(f'#!/bin/sh\nexec {shlex.quote(ccache)} {variables[variable]} "$@"\n')
                script.chmod(0o755)
                variables[variable] = str(script)
        return {**variables, **self.recipe.environment(), **self.recipe.prepare(work)}


def copy_whole(wheel: Path, folder: Path) -> Path:
    """Copies a wheel so that the folder never holds part of one."""
    return cache.write_whole(wheel.read_bytes(), folder / wheel.name)


def _compiles(compiler: list[str], work: Path) -> bool:
    # A file that no cache has seen, so that ccache has to store something.
    (work / "probe.c").write_text(f"int probe_{os.urandom(8).hex()};\n")
    return not subprocess.run([*compiler, "-c", "probe.c"], cwd=work, capture_output=True).returncode


def _place_to_build() -> str:
    """The temporary folder, since the cache may be full. The cache only where no build could work in that."""
    for place in (tempfile.gettempdir(), str(cache.folder("build"))):
        # The upstreams' build files split paths at spaces, and run programs that they have just compiled.
        if place.split() == [place] and os.access(place, os.W_OK) and not os.statvfs(place).f_flag & os.ST_NOEXEC:
            return place
    raise UpstreamError(
        f"cannot build in {tempfile.gettempdir()}. "
        "Set TMPDIR to a folder that has no space in its path, and where programs may run."
    )


def _python_inside(work: Path) -> Path:
    """This interpreter, by way of a link in `work`: the framework's headers then have one path in every environment."""
    python = Path(sys.executable)
    if sys.prefix == sys.base_prefix or python.parents[1] != Path(sys.prefix):
        return python
    (work / "env").symlink_to(sys.prefix)
    return work / "env" / python.relative_to(sys.prefix)


def _is_whole(path: Path) -> bool:
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as wheel:
        return wheel.testzip() is None
    return False

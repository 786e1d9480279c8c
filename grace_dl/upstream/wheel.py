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
import shutil
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from grace_dl import __version__
from grace_dl.upstream import UpstreamError, cache, installed, progress, series, source, toolchain
from grace_dl.upstream.recipes import FRAMEWORKS, OVER_NCCL, Recipe

_COMPILER_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_", "CUDA_HOME", "CPATH", "LIBRARY_PATH")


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
            return self._build(source.fetch(self.release, archive), jobs)

    def _build(self, archive: bytes, jobs: int) -> Path:
        missing = self.recipe.missing_requirements()
        if missing:
            progress.pip_install(*missing)
        parent = cache.folder("build")
        if any(character.isspace() for character in str(parent)):
            # The upstreams' build files split paths at spaces.
            parent = Path(tempfile.gettempdir())
        self._remove_abandoned_trees()
        with tempfile.TemporaryDirectory(prefix=f"{self.name}-", dir=parent) as scratch:
            work = Path(scratch).resolve()
            tree = work / "source"
            source.unpack(archive, tree)
            series.apply(self.patches, tree)
            self._label(tree)
            python = _python_inside(work)
            targets = ", ".join(f"{package} {version}" for package, version in self.recipe.frameworks.items())
            log = cache.folder("logs") / f"{self.name}.log"
            print(f"CUDA and NCCL: {self.gpu}", flush=True)
            progress.run(
                f"Building {self.release} for {targets}",
                [python, *"-m pip wheel -v --no-build-isolation --no-deps --no-index -w".split(), work / "dist", "."],
                log,
                cwd=tree,
                env=self._environment(work, python, jobs),
            )
            built = next((work / "dist").glob("*.whl"))
            self._check(built, log)
            return copy_whole(built, cache.folder("wheels"))

    def _check(self, built: Path, log: Path) -> None:
        if not built.name.startswith(f"{self.name}-"):
            raise UpstreamError(f"the build gave {built.name} instead of {self.name}. The whole log is in {log}")
        with zipfile.ZipFile(built) as wheel:
            for framework in self.recipe.frameworks:
                plugins = fnmatch.filter(wheel.namelist(), f"{self.release.name}/{framework}/*.so")
                if not plugins:
                    raise UpstreamError(f"the build left out the {framework} plugin. The whole log is in {log}")
                if self.recipe.wants_gpu and self.recipe.path_of(b"".join(map(wheel.read, plugins))) != OVER_NCCL:
                    raise UpstreamError(f"the {framework} plugin came out without NCCL. The whole log is in {log}")

    def _remove_abandoned_trees(self) -> None:
        for work in cache.folder("build").iterdir():
            owner = work.name.rpartition("-")[0]
            if owner == self.name or cache.is_free(owner):
                shutil.rmtree(work, ignore_errors=True)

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
        ccache = None if self.recipe.finds_ccache else toolchain.which("ccache")
        for variable, command in self.compilers.items():
            variables[variable] = " ".join(map(shlex.quote, command))
            if ccache and Path(command[0]).name != "ccache":
                # A script, since distutils links with only the first word of CXX.
                script = work / "bin" / Path(command[0]).name
                script.parent.mkdir(exist_ok=True)
                script.write_text(f'#!/bin/sh\nexec {shlex.quote(ccache)} {variables[variable]} "$@"\n')
                script.chmod(0o755)
                variables[variable] = str(script)
        return {**variables, **self.recipe.environment(), **self.recipe.prepare(work)}


def copy_whole(wheel: Path, folder: Path) -> Path:
    """Copies a wheel so that the folder never holds part of one."""
    draft = folder / f".{wheel.name}.{os.getpid()}.part"
    try:
        shutil.copyfile(wheel, draft)
        draft.replace(folder / wheel.name)
    finally:
        with contextlib.suppress(FileNotFoundError):
            draft.unlink()
    return folder / wheel.name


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

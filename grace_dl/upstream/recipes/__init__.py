"""How each upstream is built. The module named after an upstream has its recipe, as `RECIPE`."""

from __future__ import annotations

import importlib
import os
from pathlib import Path

from grace_dl.upstream import cuda, installed
from grace_dl.upstream.pins import Release

#: Each framework's package, and its name in the upstreams' <UPSTREAM>_WITH_<NAME> variables.
FRAMEWORKS = {"torch": "PYTORCH", "tensorflow": "TENSORFLOW", "mxnet": "MXNET"}
#: How a compiled plugin carries tensors.
ON_HOST = "tensors in host memory only"
THROUGH_HOST = "GPU tensors, without NCCL"
OVER_NCCL = "GPU tensors, over NCCL"


class Recipe:
    """The steps that differ between upstreams. All of them are built by `pip wheel`, from a fresh, patched tree."""

    #: The prefixes of the user's variables that change the wheel, and so belong in its key.
    variables: tuple[str, ...] = ()
    #: Whether the build looks for ccache itself. If not, it is handed a CC and a CXX that go through it.
    finds_ccache = False
    #: Whether a build for GPUs runs on no machine without one.
    gpu_build_needs_driver = False
    #: Bytes that only a plugin with that path holds, the most capable path first.
    path_marks: dict[str, bytes] = {}

    def __init__(self, release: Release, frameworks: dict[str, str]) -> None:
        self.release = release
        #: The version of each framework to build for.
        self.frameworks = frameworks
        #: True for --gpu, False for --cpu, and None for what this machine has.
        self.wants_gpu: bool | None = None

    @property
    def prefix(self) -> str:
        return self.release.name.upper()

    def gpu(self) -> cuda.Gpu:
        """What this build takes of CUDA and NCCL."""
        if self.wants_gpu is False:
            return cuda.Gpu(lack="--cpu was given")
        if os.environ.get(f"{self.prefix}_WITHOUT_CUDA", "0") not in ("", "0"):
            return cuda.Gpu(lack=f"{self.prefix}_WITHOUT_CUDA is set")
        return cuda.find(self.frameworks, self.prefix)

    def check(self) -> None:
        """Raises `UpstreamError`, saying what to do, if the build cannot work here."""

    def warnings(self) -> list[str]:
        """What the build will lack that the user probably expects."""
        return []

    def missing_requirements(self) -> list[str]:
        """What pip must install before the build."""
        return [package for package in ("setuptools", "wheel") if not installed.folder(package)]

    def facts(self) -> dict[str, str]:
        """Whatever else on this machine ends up in the wheel, such as a library's version."""
        return {}

    def environment(self) -> dict[str, str]:
        """The build's variables. They win over the user's, and are part of the wheel's key."""
        return {
            f"{self.prefix}_{'WITH' if package in self.frameworks else 'WITHOUT'}_{name}": "1"
            for package, name in FRAMEWORKS.items()
        }

    def prepare(self, work: Path) -> dict[str, str]:
        """Makes what the build needs beside its tree, and returns the variables that lead there."""
        nccl = self.gpu().nccl
        if not nccl or os.environ.get(f"{self.prefix}_NCCL_LINK", "").upper() == "STATIC":
            return {}
        flags = [os.environ.get("LDFLAGS", ""), *(f"-Wl,-rpath,{path}" for path in cuda.run_paths())]
        return {
            f"{self.prefix}_NCCL_HOME": str(nccl.lay_out(work / "nccl")),
            f"{self.prefix}_NCCL_LINK": "SHARED",
            "LDFLAGS": " ".join(flags).strip(),
        }

    def path_of(self, plugin: bytes) -> str:
        """How a compiled plugin carries tensors."""
        return next((path for path, mark in self.path_marks.items() if mark in plugin), ON_HOST)

    def built_for(self, package: Path) -> dict[str, str]:
        """The framework versions that the installed package was compiled against, as far as it says."""
        return installed.stamp(package.name).get("frameworks", {})


def recipe_for(release: Release) -> Recipe:
    """The recipe for the frameworks of this environment."""
    versions = {package: installed.version(package) for package in FRAMEWORKS}
    frameworks = {package: version for package, version in versions.items() if version}
    return importlib.import_module(f"{__name__}.{release.name}").RECIPE(release, frameworks)

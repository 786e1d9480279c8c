"""Horovod: always with Gloo, and with MPI and NCCL where those are installed."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path

from grace_dl.upstream import UpstreamError, cuda, installed, toolchain
from grace_dl.upstream.recipes import FRAMEWORKS, OVER_NCCL, THROUGH_HOST, Recipe

_BUILD_OPTIONS = "WITH GPU CUDA NCCL ROCM DDL BUILD DEBUG CMAKE MPICXX ALLOW CPU_OPERATIONS"


class Horovod(Recipe):
    variables = (*(f"HOROVOD_{option}" for option in _BUILD_OPTIONS.split()), "CCL_ROOT", "MPI_")
    path_marks = {OVER_NCCL: b"ncclCommInitRank", THROUGH_HOST: b"StreamCreateWithPriority"}

    @property
    def _user_chose_gpu(self) -> bool:
        """Whether the user has chosen the GPU collectives, as with HOROVOD_GPU_OPERATIONS=MPI."""
        return any(name.startswith("HOROVOD_GPU") and value for name, value in os.environ.items())

    @property
    def _uses_cmake(self) -> bool:
        return self.release.version != "0.18.2"

    @property
    def finds_ccache(self) -> bool:  # type: ignore[override]
        return self._uses_cmake

    def gpu(self) -> cuda.Gpu:
        if self._uses_cmake:
            return super().gpu()
        return cuda.Gpu(lack=f"{self.release} takes them only from its own variables, such as HOROVOD_GPU_ALLREDUCE")

    def check(self) -> None:
        if self.wants_gpu is False and self._user_chose_gpu:
            raise UpstreamError("--cpu was given, but a HOROVOD_GPU variable asks for GPUs. Leave one of them out.")
        if self.release.version == "0.18.2" and sys.version_info[:2] != (3, 7):
            raise UpstreamError(
                f"{self.release} needs Python 3.7 with torch 1.4 or TensorFlow 1.15: `make env-legacy` sets that up. "
                "For this environment, run `grace-dl build horovod`."
            )

    def missing_requirements(self) -> list[str]:
        missing = super().missing_requirements()
        if not installed.folder("packaging"):
            missing.append("packaging")
        if [int(number) for number in re.findall(r"\d+", toolchain.banner("cmake", "--version"))] < [3, 13]:
            missing.append("cmake>=3.13")
        return missing

    def _mpi(self) -> str:
        """The flags of the MPI to build with, or "". Debian's mpicxx comes without the headers, and runs anyway."""
        if os.environ.get("HOROVOD_WITHOUT_MPI") or not toolchain.macro("MPI_VERSION", "mpicxx", "-include", "mpi.h"):
            return ""
        return toolchain.banner("mpicxx", "-show")

    def facts(self) -> dict[str, str]:
        return {"mpi": self._mpi()}

    def warnings(self) -> list[str]:
        if not toolchain.which("mpirun") or os.environ.get("HOROVOD_WITHOUT_MPI") or self._mpi():
            return []
        return [
            "mpirun is installed, but no mpicxx on the path finds mpi.h, so Horovod may be built without MPI. "
            "On Debian and Ubuntu: apt-get install libopenmpi-dev"
        ]

    def environment(self) -> dict[str, str]:
        variables = super().environment()
        if not os.environ.get("HOROVOD_WITHOUT_GLOO"):
            variables["HOROVOD_WITH_GLOO"] = "1"
        if self._mpi():
            # Otherwise a failure to link MPI gives a wheel without it.
            variables["HOROVOD_WITH_MPI"] = "1"
        # Unset or empty, it takes this processor's flags, and the wheel may then crash on another node.
        variables["HOROVOD_BUILD_ARCH_FLAGS"] = os.environ.get("HOROVOD_BUILD_ARCH_FLAGS") or " "
        gpu = self.gpu()
        toolkit = gpu.toolkit.home if gpu.toolkit else os.environ.get("HOROVOD_CUDA_HOME", os.environ.get("CUDA_HOME"))
        if toolkit:
            # Horovod reads the one and torch the other, and they must find the same toolkit.
            variables["HOROVOD_CUDA_HOME"] = variables["CUDA_HOME"] = str(toolkit)
        if gpu.nccl and not self._user_chose_gpu:
            variables["HOROVOD_GPU_OPERATIONS"] = "NCCL"
        if not (gpu.toolkit or self._user_chose_gpu):
            variables["HOROVOD_WITHOUT_CUDA"] = "1"
        if not self._uses_cmake:
            variables["CFLAGS"] = f"-g0 {os.environ.get('CFLAGS', '')}".strip()
        return variables

    def built_for(self, package: Path) -> dict[str, str]:
        try:
            # Horovod's own record, which a build from the user's own tree has too.
            own = json.loads((package / "metadata.json").read_text())
        except (OSError, ValueError):
            own = {}
        recorded = {name: own[alias.lower()] for name, alias in FRAMEWORKS.items() if alias.lower() in own}
        return super().built_for(package) or recorded


RECIPE = Horovod

"""BytePS: for GPUs where CUDA, NCCL and a driver are installed, and otherwise for tensors in host memory."""

from __future__ import annotations

import ctypes.util
import os
import sys

from grace_dl.upstream import UpstreamError, cuda
from grace_dl.upstream.recipes import OVER_NCCL, Recipe


class BytePS(Recipe):
    variables = tuple(f"BYTEPS_{option}" for option in "WITH CUDA NCCL BUNDLED_ZMQ USE_MPI MPICXX".split())
    gpu_build_needs_driver = True
    path_marks = {OVER_NCCL: b"libcudart.so"}

    @property
    def _user_chose_gpu(self) -> bool:
        """Whether the user has told its setup.py where CUDA or NCCL is, which asks for them."""
        return any(os.environ.get(f"BYTEPS_{name}") for name in ("CUDA_HOME", "CUDA_INCLUDE", "CUDA_LIB", "NCCL_HOME"))

    def gpu(self) -> cuda.Gpu:
        found = super().gpu()
        if found.nccl and not (self.wants_gpu or self._user_chose_gpu or cuda.has_driver()):
            return cuda.Gpu(lack="this machine has no NVIDIA driver: add --gpu to build for GPU machines")
        return found if found.nccl else cuda.Gpu(lack=found.lack)

    def check(self) -> None:
        if not sys.platform.startswith("linux"):
            raise UpstreamError(f"{self.release} runs on Linux only. Use Horovod or torch.distributed here.")

    def facts(self) -> dict[str, str]:
        """What its setup.py looks for by itself."""
        return {name: ctypes.util.find_library(name) or "" for name in ("zmq", "numa", "rdmacm")}

    def environment(self) -> dict[str, str]:
        variables, toolkit = super().environment(), self.gpu().toolkit
        if toolkit:
            variables["BYTEPS_CUDA_HOME"] = variables["CUDA_HOME"] = str(toolkit.home)
        elif self.wants_gpu is False or not self._user_chose_gpu:
            variables["BYTEPS_WITHOUT_CUDA"] = "1"
        return variables


RECIPE = BytePS

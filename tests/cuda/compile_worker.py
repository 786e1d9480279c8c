"""Compiles and launches every kernel with Triton's own runtime, over a driver that only reports the launches."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver

import grace_dl.kernels.cuda.gpu  # noqa: F401
from grace_dl.kernels.cuda import launcher
from grace_dl.kernels.cuda.jit import KERNELS
from support.launch import serve

#: Instructions whose results can differ from the CPU's. ptxas may fuse those that name no rounding.
INEXACT = r"\b\w+(?:\.\w+)*\.(?:ftz|approx|full)\b[.\w]*|\bfma\.\w+\.f32|\b(?:add|sub|mul)\.f(?:32|64)"
C_TYPES = {"i32": ctypes.c_int32, "fp32": ctypes.c_float, "fp64": ctypes.c_double}
FOLDER = tempfile.TemporaryDirectory()


def load_stub():
    """The driver's functions that the stub leaves out just succeed."""
    source, library = (Path(__file__).parent / "stub_driver.c").read_text(), f"{FOLDER.name}/libcuda.so.1"
    callers = "".join(path.read_text() for path in Path(driver.__file__).parent.glob("driver.*"))
    called = set(re.findall(r"\b(cu[A-Z]\w+)\(", callers))
    source += "".join(f"int {name}() {{ return 0; }}\n" for name in called if f"{name}(" not in source)
    subprocess.run([*"cc -shared -fPIC -Wl,-soname,libcuda.so.1 -xc - -o".split(), library], input=source.encode())
    os.symlink(library, f"{FOLDER.name}/libcuda.so")  # For Triton 3.5.
    os.environ["TRITON_LIBCUDA_PATH"] = FOLDER.name
    return ctypes.CDLL(library)


def launched(kernel, place, scale):
    """What the driver should get, and what it got."""
    kinds = [C_TYPES.get(parameter.annotation_type, ctypes.c_int64) for parameter in kernel.params]
    given = [kind(scale * (index + 1)).value for index, kind in enumerate(kinds)]
    arrived = []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    def report(grid, arguments):
        arrived.extend([*grid[:3], *(kind.from_address(arguments[index]).value for index, kind in enumerate(kinds))])

    ctypes.c_void_p.in_dll(STUB, "on_launch").value = ctypes.cast(report, ctypes.c_void_p).value
    launcher.start(kernel, 3 * scale, given, place)
    return [3 * scale, 1, 1, *given], arrived


def facts_of(kernel, place):
    # Unless the kernel forbids it, Triton takes a 1 or a multiple of 16 for granted from then on.
    launches = [launched(kernel, place, scale) for scale in (1, 37)]
    (compiled,) = kernel.device_caches[place.index][0].values()
    binary = Path(FOLDER.name, "kernel.cubin")
    binary.write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return {
        "launches": launches,
        "target": re.search(r"\.target (\w+)", compiled.asm["ptx"])[1],
        "assumptions": [*compiled.src.constants, *filter(None, compiled.src.attrs.values())],
        "inexact": sorted(set(re.findall(INEXACT, compiled.asm["ptx"]))),
        "vectorised": set(re.findall(r"\b(ld|st)\.global\.v4\.", compiled.asm["ptx"])),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def compile_all(capability):
    """The GPU's number is its capability too."""
    active = driver.CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: capability, lambda device: 0
    active.get_device_capability = lambda device: divmod(capability, 10)
    triton.runtime.driver.set_active(active)
    with mock.patch("torch.cuda.current_device", active.get_current_device):
        return {kernel.__name__: facts_of(kernel, torch.device("cuda", capability)) for kernel in KERNELS}


STUB = load_stub()
serve({f"sm_{capability}": partial(compile_all, int(capability)) for capability in sys.argv[1:]}, 0)

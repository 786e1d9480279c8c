"""A cache of kernels that cannot be used costs their compilation and one warning."""

import sys

from support.launch import run

WORK = """
import numpy as np
from grace_dl.kernels import cpu
values, out = np.float32([1, -5]), np.empty(2, np.float32)
cpu.clip([values], 2.0, [out])
cpu.take([out], [np.int32([1, 0])], [values])
print(values.tolist())
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))"
NO_FOLDER = """
from numba.core import caching
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
"""


def warnings_of(cache, setup=""):
    done = run([sys.executable, "-c", setup + WORK], env={"NUMBA_CACHE_DIR": cache})
    assert "[-2.0, 1.0]" in done.stdout
    return [line for line in done.stdout.splitlines() if "UserWarning: grace_dl's kernels" in line]


def test_damaged_files_are_replaced(tmp_path):
    assert warnings_of(tmp_path) == []
    (index,), (code,) = tmp_path.rglob("*clip*.nbi"), tmp_path.rglob("*take*.nbc")
    index.write_bytes(b"")
    code.write_bytes(code.read_bytes()[:500])
    (warning,) = warnings_of(tmp_path)
    assert "cannot be read" in warning and "NUMBA_CACHE_DIR" in warning
    assert warnings_of(tmp_path) == []


def test_a_cache_that_cannot_grow(tmp_path):
    (warning,) = warnings_of(tmp_path, FULL_DISK)
    assert "cannot be saved" in warning


def test_no_folder_to_cache_in(tmp_path):
    (warning,) = warnings_of(tmp_path, NO_FOLDER)
    assert "no folder" in warning

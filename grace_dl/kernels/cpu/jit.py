"""How a loop over one tensor becomes a kernel, and the scalar helpers that all loops share.

Numba widens every integer operation to 64 bits. Casting straight back lets LLVM keep eight lanes, not four.
"""

from __future__ import annotations

import warnings
import zlib
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any, Callable, List

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

Array = Any
Arrays = List[np.ndarray]
Kernel = Callable[..., List[Any]]

#: Values in a block: its codes and floats stay in the first-level cache. A multiple of 32.
BLOCK = 2048
LARGEST = np.finfo(np.float32).max
ZERO = np.float32(0)
ONE = np.float32(1)
MAGNITUDE_BITS = 0x7FFFFFFF
SIGN_BIT = -0x80000000
NOTHING = np.empty(0, np.float32)
#: Numba compiles a helper anew for each literal that it is passed. It types the result as it does an `int`.
int64: Any = np.int64
#: The `offsets` of a single message.
ALONE = np.zeros(1, np.int64)

# Kernels allocate nothing, so they need not count references to their arrays.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True}
_FOLDER = Path(__file__).parent
_FILES = [_FOLDER.parent / "damage.py", _FOLDER.parent / "dtypes.py", *sorted(_FOLDER.glob("*.py"))]
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in _FILES))
_warned_of_cache: list[str] = []


class _QuickCache(FunctionCache):
    """Numba's own imports its whole compiler, and SciPy, before it loads anything: half of what we add to a start.

    It also lets a damaged file or a full disk end the job, where this one compiles the kernel again.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)
        except Exception as failure:  # Unpickling a damaged file can raise anything.
            _warn_of_cache(f"cannot be read from {self.cache_path} ({failure!r}), so they are compiled again")
            for path in Path(self.cache_path).glob(f"{self._impl.filename_base}.*nb[ic]"):
                with suppress(OSError):
                    path.unlink()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            self._save_overload(sig, data)
        except Exception as failure:
            _warn_of_cache(f"cannot be saved in {self.cache_path} ({failure!r}), so every job compiles them again")


def _warn_of_cache(problem: str) -> None:
    """Once in a process."""
    if not _warned_of_cache:
        _warned_of_cache.append(problem)
        warnings.warn(
            f"grace_dl's kernels {problem}. If this comes back, set NUMBA_CACHE_DIR to a writable folder with room.",
            stacklevel=1,
        )


def helper(function: Callable[..., Any]) -> Any:
    return numba.njit(**_HELPER_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """A helper for inner loops."""
    return numba.njit(forceinline=True, **_HELPER_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Default arguments are passed like any other, since Numba would compile a version for each one left out."""
    defaults, function.__defaults__, count = function.__defaults__ or (), None, function.__code__.co_argcount
    # Numba names its cache after the function and watches only that file, so it would miss a change in a helper.
    function.__qualname__ += f"_{_SOURCES:08x}"
    compiled: Any = numba.njit(**_OPTIONS)(function)
    try:
        compiled._cache = _QuickCache(function)
    except RuntimeError:
        _warn_of_cache("have no folder to be cached in, so every job compiles them again")

    def over_tensors(*arguments: Any) -> list[Any]:
        arguments += defaults[len(defaults) + len(arguments) - count :]
        return list(map(compiled, *[each if type(each) is list else repeat(each) for each in arguments]))

    over_tensors.__doc__ = function.__doc__
    return over_tensors


def offsets_of(argument: Any, offsets: np.ndarray) -> np.ndarray:
    """A decoder's argument that all tensors share is no part of a message, and so is the same for every rank."""
    return offsets if type(argument) is list else np.zeros_like(offsets)


@helper
def bits_of(value: float) -> Any:
    return np.float32(value).view(np.int32)


@helper
def float_of(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@helper
def magnitude_bits(value: float) -> Any:
    """Orders like the magnitude, with inf and then NaN above all finite values."""
    return np.int32(bits_of(value) & MAGNITUDE_BITS)


@helper
def clamp(value: Any, limit: Any) -> Any:
    """Lets a NaN through."""
    value = limit if value > limit else value
    return -limit if value < -limit else value


@helper
def saturate(value: Any) -> Any:
    return clamp(np.float32(value), LARGEST)

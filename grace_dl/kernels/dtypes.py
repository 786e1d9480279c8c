"""The element types of gradients and payloads."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

#: NumPy has no bfloat16, so its bits travel under a type that no arithmetic accepts by mistake.
BFLOAT16: np.dtype = np.dtype([("bfloat16", np.uint16)])
FLOAT16: np.dtype = np.dtype(np.float16)
FLOAT32: np.dtype = np.dtype(np.float32)
FLOAT64: np.dtype = np.dtype(np.float64)
INT32: np.dtype = np.dtype(np.int32)

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)
LARGEST = {FLOAT16: 65504.0, BFLOAT16: (2 - 2.0**-7) * 2.0**127, FLOAT32: (2 - 2.0**-23) * 2.0**127}
PRECISION = {FLOAT16: 11, BFLOAT16: 8, FLOAT32: 24}
#: Bins of up to this many bits are packed two to a code, so that one lookup in a small table decodes both.
WIDEST_PAIRED = 6


@lru_cache(maxsize=None)
def name_of(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def named(name: str) -> np.dtype:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)

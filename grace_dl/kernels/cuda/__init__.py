"""Triton kernels for PyTorch's CUDA tensors. Each pass over a bucket is one launch, which reads a table of its tensors.

The functions have the names and arguments of those in `kernels.cpu`, after a `Launcher`. `gpu.Gpu` binds them to one.
This module alone can be imported without Triton.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import numpy as np

_OLDEST_TRITON = (3, 5)


@lru_cache(maxsize=None)
def obstacle(place: Any) -> str:
    """Why the kernels cannot run on a torch device, or "" if they can."""
    try:
        import triton
    except ImportError as failure:
        return f"Triton cannot be imported ({failure}; `pip install triton` mends that)"
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        return "Triton {} is older than {}.{}".format(triton.__version__, *_OLDEST_TRITON)
    import torch

    try:
        _try_a_kernel(place)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as failure:  # Such as a GPU that is too old for it, or no C compiler for its launcher.
        return f"Triton cannot run a kernel on {place} ({type(failure).__name__}: {failure})"
    return ""


def _try_a_kernel(place: Any) -> None:
    from grace_dl.kernels.cuda.gpu import Gpu

    gpu = Gpu(place)
    gpu.copy([gpu.zeros((1,), np.int32)], [gpu.empty((1,), np.int32)])

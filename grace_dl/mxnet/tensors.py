"""MXNet tensors as arrays."""

from __future__ import annotations

import os
import warnings
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from grace_dl.errors import GraceError
from grace_dl.framework import Framework
from grace_dl.transports import upstreams
from grace_dl.transports.base import Transport
from grace_dl.transports.mxnet_memory import view


def _is_on_gpu(tensor: NDArray) -> bool:
    return bool(tensor.ctx.device_type == "gpu")


class MXNetTensors(Framework):
    name = "mxnet"

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, NDArray)

    def to_array(self, tensor: NDArray) -> np.ndarray:
        if not isinstance(tensor, NDArray):
            raise GraceError(f"This grace object takes MXNet tensors, not {type(tensor).__name__}.")
        if _is_on_gpu(tensor):
            warnings.warn(
                "With MXNet, grace_dl compresses on the CPU, so GPU tensors are copied there and back, which is "
                "slower.",
                stacklevel=1,
            )
        elif tensor.stype == "default":
            return view(tensor)
        copy = tensor.asnumpy()
        copy.flags.writeable = False
        return copy

    def to_tensor(self, array: np.ndarray, like: Any = None) -> NDArray:
        # MXNet's older semantics know neither a scalar nor an empty tensor.
        with mx.util.np_shape(True):
            tensor = mx.nd.empty(array.shape, mx.cpu(), array.dtype)
            view(tensor)[...] = array
        if like is not None:
            tensor = tensor.as_in_context(like.ctx)
        numpy_style = mx.util.is_np_array() if like is None else isinstance(like, mx.np.ndarray)
        return tensor.as_np_ndarray() if numpy_style else tensor

    def describe(self, tensor: NDArray) -> tuple[tuple[int, ...], np.dtype]:
        return tuple(tensor.shape), np.dtype(tensor.dtype)

    def write_back(self, array: np.ndarray, tensor: NDArray) -> NDArray:
        return tensor

    def threads(self) -> int:
        # Left to itself, MXNet takes half of the processors.
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, int(chosen) if chosen.isdigit() else (os.cpu_count() or 1) // 2)

    def check_upstream(self) -> None:
        upstreams.check_patched(self.name)

    def transport(self, upstream: str | None, **options: Any) -> Transport:
        if (upstream or upstreams.in_use(self.name)) == "byteps":
            from grace_dl.transports.byteps import BytePSTransport

            return BytePSTransport(self.name)
        from grace_dl.transports.horovod_mxnet import HorovodMXNetTransport

        return HorovodMXNetTransport(**options)

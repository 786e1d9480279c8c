"""PyTorch tensors as arrays."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np
import torch

from grace_dl.errors import GraceError
from grace_dl.framework import Framework, warn_of_copies
from grace_dl.kernels import cuda
from grace_dl.kernels.arrays import Array, DeviceArray, bytes_spanned, overlaps_itself
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import named
from grace_dl.kernels.torch_arrays import ARRAY_TYPES, device_array, host_array, tensor_of
from grace_dl.transports.base import Transport
from grace_dl.transports.upstreams import check_patched, in_use

# `device.type` is slow to read for every gradient, but PyTorch 1.4 has no other way.
_is_cpu = attrgetter("is_cpu") if hasattr(torch.Tensor, "is_cpu") else lambda tensor: tensor.device.type == "cpu"
_is_negated = getattr(torch.Tensor, "is_neg", lambda tensor: False)


def gpu_of(tensor: torch.Tensor) -> torch.device | None:
    return tensor.device if tensor.is_cuda else None


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and getattr(torch.cuda, "is_current_stream_capturing", bool)()


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def _check_layout(tensor: torch.Tensor) -> None:
    if getattr(tensor, "is_nested", False):
        raise GraceError("The tensor is a nested tensor. Send its parts.")
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        raise GraceError(f"The tensor has the layout {tensor.layout}. Call to_dense() first.")


def _explain(tensor: torch.Tensor) -> None:
    """Raises if it knows why a tensor's values could not be read."""
    _check_layout(tensor)
    if tensor.dtype not in ARRAY_TYPES:
        raise GraceError(
            f"The tensor holds {_dtype_name(tensor)}, but only floats of 16 to 64 bits are supported. Convert it first."
        )
    if tensor.device.type == "meta":
        raise GraceError("The tensor is on the meta device, where tensors have no values. Materialize it first.")
    if _is_negated(tensor):
        raise GraceError("The tensor is a negated view. Call resolve_neg() first.")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise GraceError(f"The tensor is a {type(tensor).__name__}, whose values cannot be read. Send a plain tensor.")


class TorchTensors(Framework):
    name = "torch"
    exchanges_updates = True

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def to_array(self, tensor: torch.Tensor) -> np.ndarray:
        if not isinstance(tensor, torch.Tensor):
            raise GraceError(f"This grace object takes torch tensors, not {type(tensor).__name__}.")
        try:
            plain = tensor.detach() if tensor.requires_grad else tensor
            sparse = plain.is_sparse
            plain = plain.to_dense() if sparse else plain
            array = host_array(plain if _is_cpu(plain) else plain.cpu())
        except (TypeError, RuntimeError, ValueError):
            _explain(tensor)
            raise
        if sparse or (not tensor.is_contiguous() and overlaps_itself(array.shape, tensor.stride())):
            array.flags.writeable = False
        return array

    def locate(self, tensor: torch.Tensor) -> Array:
        # A subclass, such as DTensor, may have no memory of its own, and a kernel would not notice.
        place = gpu_of(tensor) if type(tensor) in (torch.Tensor, torch.nn.Parameter) else None
        if place is not None and _is_capturing():
            raise GraceError(
                "A CUDA graph is being captured, and compression cannot be part of it: a replay would repeat what "
                "must change in each step, such as random positions. Capture the model alone, as "
                "torch.cuda.make_graphed_callables does before DDP wraps it."
            )
        obstacle = "" if place is None else cuda.obstacle(place)
        if place is not None and not obstacle and tensor.dtype in ARRAY_TYPES:
            if tensor.layout is not torch.strided or _is_negated(tensor) or tensor.is_nested:
                _explain(tensor)
            return device_array(tensor.to_dense() if tensor.is_sparse else tensor, place)
        array = self.to_array(tensor)
        if obstacle:
            warn_of_copies(obstacle)
        elif place is None and not _is_cpu(tensor):
            warn_of_copies(f"There are no kernels for a {type(tensor).__name__} on {tensor.device.type}")
        return array

    def extent(self, tensor: torch.Tensor, array: Array) -> tuple[int, int]:
        if tensor.is_sparse:
            return super().extent(tensor, array)
        start = tensor.data_ptr()
        return start, start + bytes_spanned(array)

    def device(self, place: torch.device) -> Device:
        from grace_dl.kernels.cuda.gpu import Gpu

        return Gpu(place)

    def wait(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()

    def to_tensor(self, array: Array, like: Any = None) -> torch.Tensor:
        tensor = tensor_of(array if type(array) is DeviceArray or array.flags.writeable else array.copy())
        return tensor if like is None else tensor.to(like.device)

    def describe(self, tensor: torch.Tensor) -> tuple[tuple[int, ...], np.dtype]:
        if self.is_tensor(tensor):
            _check_layout(tensor)
        return tuple(tensor.shape), named(_dtype_name(tensor))

    def write_back(self, array: Array, tensor: torch.Tensor) -> torch.Tensor:
        if type(array) is not DeviceArray and not _is_cpu(tensor):
            tensor.detach().copy_(self.to_tensor(array))
        return tensor

    def to_saved(self, array: np.ndarray) -> torch.Tensor:
        return self.to_tensor(array)

    def threads(self) -> int:
        return torch.get_num_threads()

    def follow(self, exchange: Any, optimizer: Any, named_parameters: Any) -> None:
        from grace_dl.torch.updates import Follower
        from grace_dl.torch.weights import TorchModel

        Follower(exchange, TorchModel(self, [optimizer], named_parameters))


class TorchOnUpstreams(TorchTensors):
    """PyTorch on Horovod or BytePS."""

    def check_upstream(self) -> None:
        check_patched(self.name)

    def transport(self, upstream: str | None, **options: Any) -> Transport:
        if (upstream or in_use(self.name, "For torch.distributed, use grace_dl.dist.")) == "byteps":
            from grace_dl.transports.byteps import BytePSTransport

            return BytePSTransport(self.name)
        from grace_dl.transports.horovod_torch import HorovodTorchTransport

        return HorovodTorchTransport(**options)

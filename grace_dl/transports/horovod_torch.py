"""Horovod's collectives, through its PyTorch plugin."""

from __future__ import annotations

from typing import Any, Callable

import horovod.torch as hvd
import numpy as np
import torch
from horovod.torch import mpi_ops

from grace_dl.errors import TransportError
from grace_dl.kernels.arrays import Array, place_of
from grace_dl.kernels.torch_arrays import device_array, tensor_of
from grace_dl.transports.base import Pending
from grace_dl.transports.horovod_base import HorovodTransport, refuse_join

#: Horovod 0.18.2 raises RuntimeError itself.
_UPSTREAM_ERROR: Any = getattr(mpi_ops, "HorovodInternalError", RuntimeError)


class HorovodError(TransportError, _UPSTREAM_ERROR):
    """Also Horovod's own error, which is what `hvd.elastic.run` recovers from."""


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        element = np.dtype(str(tensor.dtype).rpartition(".")[2]).str
        self.__array_interface__ = {"shape": (len(tensor),), "typestr": element, "data": (tensor.data_ptr(), False)}


class _Started(Pending):
    def __init__(self, name: str, sent: Array, start: Callable[[torch.Tensor], int]) -> None:
        self._name, self._place = name, place_of(sent)
        self._handle = self._call(start, tensor_of(sent))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (RuntimeError, ValueError) as failure:
            refuse_join(failure)
            raise HorovodError(f"Horovod failed in {self._name}: {failure}") from failure

    def done(self) -> bool:
        return self._call(hvd.poll, self._handle)

    def result(self) -> Array:
        output = self._call(hvd.synchronize, self._handle)
        output = output[0] if isinstance(output, tuple) else output
        if self._place is not None:
            return device_array(output, self._place)
        # Tensor.numpy() would forbid the resizing of a receiving buffer for ever.
        return np.asarray(_Memory(output))


class HorovodTorchTransport(HorovodTransport):
    # Horovod names an unnamed collective by how many others this rank has started before it.
    allows_threads = False

    has_alltoall = hasattr(hvd, "alltoall_async")

    def __init__(self, process_set: Any = None) -> None:
        super().__init__(hvd, process_set)
        self._in_set = {"process_set": self._process_set} if self._process_set else {}
        self._receiving: dict[tuple[str, Any], torch.Tensor] = {}

    def reaches(self, place: Any) -> bool:
        return bool(hvd.nccl_built())

    def sum(self, name: str, buffer: Array) -> Pending:
        adding = {"op": hvd.Sum, **self._in_set} if self._in_set else {"average": False}
        return _Started(name, buffer, lambda sent: hvd.allreduce_async_(sent, name=name, **adding))

    def gather(self, name: str, words: Array) -> Pending:
        self._require_room(len(words))
        # The public call allocates its output, and fresh pages cost as much as decoding them.
        key = name, place_of(words)
        if key not in self._receiving:
            self._receiving[key] = tensor_of(words).new_empty(len(words) * self.size)
        output = self._receiving[key]
        return _Started(name, words, lambda sent: mpi_ops._allgather_async(sent, output, name, **self._in_set))

    def broadcast(self, name: str, words: Array, root: int) -> Pending:
        source = self._global_rank(root)
        return _Started(name, words, lambda sent: hvd.broadcast_async_(sent, source, name, **self._in_set))

    def alltoall(self, name: str, words: Array) -> Pending:
        return _Started(name, words, lambda sent: hvd.alltoall_async(sent, name=name, **self._in_set))

"""Eager TensorFlow tensors as arrays."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import tensorflow as tf

from grace_dl.errors import GraceError, SettingsError
from grace_dl.framework import Framework
from grace_dl.kernels.dtypes import BFLOAT16, named
from grace_dl.tensorflow import buffers
from grace_dl.transports import upstreams
from grace_dl.transports.base import Transport

#: TensorFlow 1.15 has none, so there results are copied.
_DLPACK = getattr(tf.experimental, "dlpack", None) if hasattr(np.ndarray, "__dlpack__") else None


class TensorFlowTensors(Framework):
    name = "tensorflow"
    exchanges_updates = True

    def is_tensor(self, value: object) -> bool:
        return tf.is_tensor(value)

    def to_array(self, tensor: Any) -> np.ndarray:
        if not self.is_tensor(tensor):
            kind = type(tensor)
            raise GraceError(f"This grace object takes TensorFlow tensors, not {kind.__module__}.{kind.__name__}.")
        tensor = tf.convert_to_tensor(tensor)
        if not hasattr(tensor, "_numpy"):
            raise GraceError(
                f"{tensor.name} belongs to a graph, but only step and step_all of a grace object take such tensors. "
                "They call the compressor and the memory eagerly, so those must create their variables on first use."
            )
        # numpy() would copy. Other tensors may share this memory, so nothing is written to it.
        array = np.asarray(tensor._numpy())
        array = array.view(BFLOAT16) if tensor.dtype == tf.bfloat16 else array.view()
        array.flags.writeable = False
        return array

    def to_tensor(self, array: np.ndarray, like: Any = None) -> Any:
        if array.dtype == BFLOAT16:
            return tf.bitcast(self.to_tensor(array.view(np.int16)), tf.bfloat16)
        if _DLPACK and buffers.is_lent(array):
            return _DLPACK.from_dlpack(array.__dlpack__())
        return tf.convert_to_tensor(array)

    def to_restored(self, array: np.ndarray) -> Any:
        # It serves both the parts that assign to their state and those that replace it.
        return tf.Variable(self.to_tensor(array), trainable=False) if tf.executing_eagerly() else array

    def describe(self, tensor: Any) -> tuple[tuple[int, ...], np.dtype]:
        return tuple(tensor.shape.as_list()), named(tf.as_dtype(tensor.dtype).base_dtype.name)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return buffers.empty(shape, dtype)

    def threads(self) -> int:
        chosen = tf.config.threading.get_intra_op_parallelism_threads()
        return chosen or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0) or os.cpu_count() or 1

    def follow(self, exchange: Any, optimizer: Any, named_parameters: Any) -> None:
        if not hasattr(optimizer, "_local_step"):
            raise SettingsError(
                "In TensorFlow, the setting every needs a Keras 3 optimizer from DistributedOptimizer. Use one, or "
                "leave every out."
            )
        from grace_dl.tensorflow import updates

        updates.follow(self, exchange, optimizer)

    def check_upstream(self) -> None:
        upstreams.check_patched(self.name)

    def transport(self, upstream: str | None, **options: Any) -> Transport:
        self.check_upstream()
        if (upstream or upstreams.in_use(self.name)) == "byteps":
            from grace_dl.transports.byteps import BytePSTransport

            return BytePSTransport(self.name)
        from grace_dl.transports.horovod_tensorflow import HorovodTensorFlowTransport

        return HorovodTensorFlowTransport(**options)

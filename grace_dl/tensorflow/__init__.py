"""TensorFlow and Keras on Horovod or BytePS, with GRACE's module paths: `compressor`, `memory`, and so on."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from grace_dl.compat.builtin import BuiltinCompressor
from grace_dl.compat.front_end import FrontEnd
from grace_dl.methods.settings import read_setting
from grace_dl.tensorflow.steps import TensorFlowSteps
from grace_dl.tensorflow.tensors import TensorFlowTensors
from grace_dl.versions import warn_if_untested

warn_if_untested("tensorflow", tf.__version__)


def _init_powersgd(self: Any, momentum_factor: float = 0.0, world_size: int = 1, **settings: Any) -> None:
    if read_setting("momentum_factor", momentum_factor):
        warnings.warn("PowerSGDCompressor adds no momentum to its result. Set it in the optimizer.", stacklevel=2)
    BuiltinCompressor.__init__(self, world_size=world_size, **settings)
    self.momentum_factor = momentum_factor


_front_end = FrontEnd(__name__, TensorFlowTensors(), TensorFlowSteps, {"powersgd": _init_powersgd})
if TYPE_CHECKING:
    from grace_dl.tensorflow._types import Communicator, Compressor, Memory
    from grace_dl.tensorflow.helper import grace_from_params
else:
    Compressor, Memory, Communicator = _front_end.Compressor, _front_end.Memory, _front_end.Communicator
    grace_from_params = _front_end.grace_from_params

__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params"]

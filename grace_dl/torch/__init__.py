"""PyTorch on Horovod or BytePS, with GRACE's module paths: `compressor`, `memory`, `communicator` and `helper`."""

from typing import TYPE_CHECKING

import torch

from grace_dl.compat.front_end import FrontEnd, calls_of_grace_objects
from grace_dl.torch.tensors import TorchOnUpstreams
from grace_dl.torch.untraced import keep_from_dynamo
from grace_dl.versions import warn_if_untested

warn_if_untested("torch", torch.__version__)
keep_from_dynamo(calls_of_grace_objects())

_front_end = FrontEnd(__name__, TorchOnUpstreams())
if TYPE_CHECKING:
    from grace_dl.torch._types import Communicator, Compressor, Memory
    from grace_dl.torch.helper import grace_from_params
else:
    Compressor, Memory, Communicator = _front_end.Compressor, _front_end.Memory, _front_end.Communicator
    grace_from_params = _front_end.grace_from_params

__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params"]

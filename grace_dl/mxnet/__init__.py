"""MXNet on Horovod or BytePS, with the modules of the other front ends: `compressor`, `memory` and so on."""

from typing import TYPE_CHECKING

import mxnet

from grace_dl.compat.front_end import FrontEnd
from grace_dl.mxnet.tensors import MXNetTensors
from grace_dl.versions import warn_if_untested

warn_if_untested("mxnet", mxnet.__version__)

_front_end = FrontEnd(__name__, MXNetTensors())
if TYPE_CHECKING:
    from grace_dl.mxnet._types import Communicator, Compressor, Memory
    from grace_dl.mxnet.helper import grace_from_params
else:
    Compressor, Memory, Communicator = _front_end.Compressor, _front_end.Memory, _front_end.Communicator
    grace_from_params = _front_end.grace_from_params

__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params"]

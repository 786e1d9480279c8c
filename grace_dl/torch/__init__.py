"""PyTorch on Horovod or BytePS, with GRACE's module paths: `compressor`, `memory`, `communicator` and `helper`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Sequence

import torch
from torch import nn

from grace_dl.compat.front_end import FrontEnd, calls_of_grace_objects
from grace_dl.torch.forecast import Forecast, forecast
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


def will_it_pay(
    model: nn.Module,
    loss: Callable[[Any], torch.Tensor],
    optimizer: Any = None,
    specs: Sequence[str] | None = None,
) -> Forecast:
    """As `grace_dl.dist.will_it_pay`, on Horovod or BytePS. Call it before `DistributedOptimizer`."""
    return forecast(grace_from_params, model, loss, optimizer, specs)


__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params", "will_it_pay"]

"""PyTorch on torch.distributed, with GRACE's module paths: `compressor`, `memory`, `communicator` and `helper`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, TypeVar, overload

from torch import nn

from grace_dl.dist.registration import attach
from grace_dl.compat.front_end import FrontEnd
from grace_dl.torch.tensors import TorchOnUpstreams
from grace_dl.transports.base import Transport
from grace_dl.transports.torch_distributed import TorchDistributedTransport

_Grace = TypeVar("_Grace")


class _TorchOnItsOwn(TorchOnUpstreams):
    def check_upstream(self) -> None:
        """It needs none."""

    def transport(self, upstream: str | None, **options: Any) -> Transport:
        return super().transport(upstream, **options) if upstream else TorchDistributedTransport(**options)


_front_end = FrontEnd(__name__, _TorchOnItsOwn())
if TYPE_CHECKING:
    from grace_dl.dist._types import Communicator, Compressor, GraceObject, Memory
    from grace_dl.dist.helper import grace_from_params
else:
    Compressor, Memory, Communicator = _front_end.Compressor, _front_end.Memory, _front_end.Communicator
    grace_from_params = _front_end.grace_from_params


@overload
def register_hook(ddp_model: nn.Module, grace: str | Mapping[str, Any] | None) -> GraceObject: ...
@overload
def register_hook(ddp_model: nn.Module, grace: _Grace) -> _Grace: ...
def register_hook(ddp_model: nn.Module, grace: Any) -> Any:
    """Compresses a DistributedDataParallel model's gradients during backward. Returns the grace object.

    Args:
        ddp_model: The wrapped model, compiled or not. Call this on all ranks of its process group.
        grace: A grace object, or a string or dict that describes one. With None, "" or "off" the model is left alone.

    Raises:
        SettingsError: The spec cannot be read, or DDP is in a mode that takes no hook.

    Example:
        >>> from grace_dl.dist import register_hook
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 10))
        >>> grace = register_hook(model, "topk:0.01")
        >>> model(torch.ones(100)).sum().backward()
        >>> int(model.module.weight.grad.count_nonzero())
        10
    """
    is_spec = grace is None or isinstance(grace, (str, Mapping))
    return attach(ddp_model, grace_from_params(grace) if is_spec else grace)


__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params", "register_hook"]

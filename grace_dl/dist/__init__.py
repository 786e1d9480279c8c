"""PyTorch on torch.distributed, with GRACE's module paths: `compressor`, `memory`, `communicator` and `helper`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Mapping, TypeVar, overload

from torch import nn

from grace_dl.compat.front_end import FrontEnd
from grace_dl.dist.registration import attach, uncompiled
from grace_dl.dist.updates import attach_updates
from grace_dl.errors import SettingsError
from grace_dl.torch.tensors import TorchOnUpstreams
from grace_dl.torch.updates import end_updates_of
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


def enable(model: nn.Module, spec: Any = None, optimizer: Any = None, group: Any = None) -> GraceObject:
    """Turns compression on for a model, and returns the grace object. Call it on all ranks.

    Args:
        model: A DistributedDataParallel model, compiled or not. With `every`, a plain module will do.
        spec: A string or dict that describes a grace object, or such an object. With None, the environment variable
            GRACE_DL gives the string. Without that, or with "" or "off", nothing is compressed, and an earlier
            exchange of this model's updates is settled and ended.
        optimizer: For `every`: the optimizer, or a list of them, in which the last one's steps are counted.
        group: For `every`: the process group. The default is DDP's own, or else all ranks.

    Raises:
        SettingsError: The spec cannot be read, or does not go with this model or optimizer.

    Example:
        >>> from grace_dl.dist import enable
        >>> model = torch.nn.Linear(100, 10)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> grace = enable(model, "topk:0.01,bits=2,every=1", optimizer)
        >>> model(torch.ones(100)).sum().backward()
        >>> optimizer.step()
        >>> grace.stats()["steps"]
        1
    """
    spec = os.environ.get("GRACE_DL") if spec is None else spec
    grace: Any = grace_from_params(spec) if not spec or isinstance(spec, (str, Mapping)) else spec
    if getattr(grace, "exchanges_updates", False):
        attach_updates(model, grace, optimizer, group)
    elif getattr(grace, "is_off", False):
        end_updates_of(model)
    else:
        own_group = getattr(uncompiled(model), "process_group", None)
        if own_group is None or group not in (None, own_group):
            raise SettingsError(
                "Gradients are exchanged by DistributedDataParallel, on its own process group. Wrap the model in it "
                "and leave group out, or add every=1 to exchange updates."
            )
        attach(model, grace)
    return grace


__all__ = ["Communicator", "Compressor", "Memory", "enable", "grace_from_params", "register_hook"]

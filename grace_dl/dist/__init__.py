"""PyTorch on torch.distributed, with GRACE's module paths: `compressor`, `memory`, `communicator` and `helper`."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence, TypeVar, overload

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from grace_dl.compat.front_end import FrontEnd
from grace_dl.dist.registration import attach, uncompiled
from grace_dl.dist.sharded import attach_sharded, is_sharded
from grace_dl.dist.snapshots import Stateful
from grace_dl.dist.updates import attach_updates
from grace_dl.errors import SettingsError
from grace_dl.torch.forecast import Forecast, forecast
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

    def stateful(self, grace: Any) -> Stateful:
        return Stateful(grace)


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


def grace_for(spec: Any) -> Any:
    """For `enable` and the trainers: the grace object that a spec, or else GRACE_DL, stands for."""
    spec = os.environ.get("GRACE_DL") if spec is None else spec
    return grace_from_params(spec) if not spec or isinstance(spec, (str, Mapping)) else spec


def _warn_if_nothing_averages(model: nn.Module, group: Any) -> None:
    is_wrapped = any(isinstance(each, DistributedDataParallel) for each in model.modules())
    if not is_wrapped and torch.distributed.is_initialized() and torch.distributed.get_world_size(group) > 1:
        warnings.warn(
            "GRACE_DL names no method and the model is a plain module, so nothing is exchanged and each rank trains a "
            "model of its own. Wrap the model in DistributedDataParallel, or set GRACE_DL=none,every=1.",
            stacklevel=3,
        )


def enable(model: nn.Module, spec: Any = None, optimizer: Any = None, group: Any = None) -> GraceObject:
    """Turns compression on for a model, and returns the grace object. Call it on all ranks.

    Args:
        model: Under DistributedDataParallel or `fully_shard`, compiled or not. With `every`, a plain module will do.
        spec: A string or dict that describes a grace object, or such an object. With None, the environment variable
            GRACE_DL gives the string. Without that, or with "" or "off", nothing is compressed, and an earlier
            exchange of this model's updates is settled and ended.
        optimizer: For `every`: the optimizer, or a list of them, in which the last one's steps are counted.
        group: Under `fully_shard`: the replicas, across which it then compresses, or averages densely when off.
            For `every` on another model: the process group. The default is DDP's own, or else all ranks.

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
    grace = grace_for(spec)
    if is_sharded(model):
        attach_sharded(uncompiled(model), grace, optimizer, group)
    elif getattr(grace, "exchanges_updates", False):
        attach_updates(model, grace, optimizer, group)
    elif getattr(grace, "is_off", False):
        end_updates_of(model)
        if spec is None and optimizer is not None:
            _warn_if_nothing_averages(model, group)
    else:
        own_group = getattr(uncompiled(model), "process_group", None)
        if own_group is None or group not in (None, own_group):
            raise SettingsError(
                "enable() can compress gradients only under DistributedDataParallel, on its own process group, or "
                "under fully_shard. Wrap the model in DDP and leave group out, or add every=1 to exchange updates."
            )
        attach(model, grace)
    return grace


def will_it_pay(
    model: nn.Module,
    loss: Callable[[Any], torch.Tensor],
    optimizer: Any = None,
    specs: Sequence[str] | None = None,
    group: Any = None,
) -> Forecast:
    """Measures the link and a training step, and prints the step to expect with each spec. Call it on all ranks.

    It works on a copy, so the model, the optimizer and the random state stay as they are.

    Args:
        model: The module, under DistributedDataParallel or not.
        loss: Takes the copy, runs it on one batch, and returns the loss.
        optimizer: The torch optimizer. Without it, its time is left out, and so are specs with `every`.
        specs: Those to try, the gentlest first. The default is the four that docs/choosing.md leads with.
        group: The process group. The default is DDP's own, or else all ranks.

    Raises:
        SettingsError: A spec cannot be read, the model is sharded, or the loss is not of the copy.

    Example:
        >>> from grace_dl.dist import will_it_pay
        >>> model, batch = torch.nn.Linear(100, 10), torch.ones(8, 100)
        >>> found = will_it_pay(model, lambda copy: copy(batch).sum(), specs=["fp16"])  # doctest: +ELLIPSIS
        The link carries ...
        >>> list(found.seconds)
        ['off', 'fp16']
    """
    group = group or getattr(uncompiled(model), "process_group", None)
    return forecast(grace_from_params, model, loss, optimizer, specs, process_group=group)


__all__ = ["Communicator", "Compressor", "Memory", "enable", "grace_from_params", "register_hook", "will_it_pay"]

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
    """Compresses the gradients of a `DistributedDataParallel` model during the backward pass.

    Call it on all ranks of the model's process group. For `fully_shard`, or a spec with `every`, use `enable`.

    Args:
        ddp_model: The model wrapped in DDP, with or without `torch.compile`.
        grace: A spec such as "topk:0.01", a dict of settings, or a grace object. With None, "" or "off" the model is
            left unchanged.

    Returns:
        The grace object, for statistics and checkpoints.

    Raises:
        SettingsError: The spec is invalid or has `every`, the model is not wrapped in DDP or has a communication hook
            already, or DDP is in a mode that allows no hook.

    Examples:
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
    if isinstance(spec, torch.optim.Optimizer):
        raise SettingsError(
            f"The spec must be a string or a grace object, but it is the optimizer {type(spec).__name__}. "
            "Pass the spec before the optimizer, as in enable(model, spec, optimizer)."
        )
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
    """Turns compression on for a PyTorch model. Call it on all ranks, after wrapping or sharding the model.

    Args:
        model: A model under `DistributedDataParallel` or `fully_shard`, with or without `torch.compile`. If the spec
            has `every`, a plain module works too.
        spec: A spec such as "topk:0.01,bits=2,every=1", a dict of settings, or a grace object. With None, the spec is
            read from the environment variable `GRACE_DL`. If that is unset, or the spec is "" or "off", nothing is
            compressed, and an earlier exchange of this model's updates is settled and ended.
        optimizer: The model's optimizer, which a spec with `every` needs. For several, pass a list in the order in
            which they step. The last one's steps are counted.
        group: Under `fully_shard`, the process group of the replicas. Traffic between them is compressed, or averaged
            uncompressed when compression is off. For `every` on any other model, the ranks that exchange updates: by
            default DDP's process group, or else all ranks.

    Returns:
        The grace object, for statistics and checkpoints. When compression is off its calls are harmless, so your script
        needs no branch.

    Raises:
        SettingsError: The spec is invalid, or does not work with this model, optimizer or group.

    Examples:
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
    """Predicts whether compression will speed up your training, and which spec to use. Call it on all ranks.

    It measures the network and a training step, and rank 0 prints the expected step time for each spec. It works on a
    copy of the model, so your model, optimizer and random state do not change.

    Args:
        model: The model, with or without `DistributedDataParallel`. It must not be sharded yet.
        loss: A function that takes the copy of the model, runs it on one batch and returns the loss, without calling
            `backward()`.
        optimizer: The torch optimizer. Without it, the optimizer's time is not counted, and the default specs with
            `every` are left out.
        specs: The specs to try, in your order of preference. No compression is tried before them, and the first
            choice within 15% of the fastest is recommended. The default is "fp16", "topk:0.01,bits=2,every=1",
            "powersgd:4" and "topk:0.03,bits=2,every=10,overlap=true".
        group: The process group to measure. The default is DDP's, or else all ranks.

    Returns:
        The recommended spec and the expected times, the same on all ranks.

    Raises:
        SettingsError: A spec is invalid or uses `auto`, the model is sharded or cannot be copied, the optimizer is
            wrapped or is `LBFGS`, or `loss` does not use the copy that it is given.

    Examples:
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

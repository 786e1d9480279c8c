"""Turns on an exchange of updates for a plain module, or for a DistributedDataParallel that then sends nothing."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from grace_dl.compat.updates import Updates, exchange_of
from grace_dl.dist.registration import refuse_unserved_modes, uncompiled
from grace_dl.dist.side_group import group_for_updates
from grace_dl.errors import SettingsError
from grace_dl.torch.updates import Follower
from grace_dl.torch.weights import ModuleHook, TorchModel
from grace_dl.transports.torch_distributed import TorchDistributedTransport


class _Syncs(ModuleHook):
    """Puts each forward pass under `no_sync()`, whatever the script sets. A copy, made between two, averages."""

    def __init__(self, syncs: bool) -> None:
        self._syncs = syncs

    def __call__(self, ddp: Any, *_: Any) -> None:
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = self._syncs


def attach_updates(
    model: nn.Module, grace: Updates, optimizer: Any, group: Any, reshard: Callable[[], None] | None = None
) -> None:
    optimizers = list(optimizer) if isinstance(optimizer, (list, tuple)) else [] if optimizer is None else [optimizer]
    if not (optimizers and isinstance(model, nn.Module)):
        raise SettingsError(
            "The setting every needs both the module and its optimizer. Call enable(model, spec, optimizer)."
        )
    if not dist.is_initialized():
        raise SettingsError("torch.distributed has not been started. Call init_process_group() before enable().")
    model = uncompiled(model)
    wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    for ddp in wrappers:
        refuse_unserved_modes(ddp, "every")
        if getattr(ddp, "_delay_all_reduce_params", None):
            raise SettingsError(
                "The setting every cannot be combined with delay_all_reduce_named_params, which always averages "
                "gradients. Leave one of them out."
            )
    module = model.module if isinstance(model, DistributedDataParallel) else model
    followed = TorchModel(grace.framework, optimizers, module=module, reshard=reshard)
    group = group or (wrappers[0].process_group if wrappers else dist.group.WORLD)
    own_group = group_for_updates(group, optimizers[0].param_groups[0]["params"][0].device)
    transport = TorchDistributedTransport(own_group)
    transport.allows_threads = own_group is not group
    grace.bind(transport, framework="torch")
    Follower(exchange_of(grace), followed, partial(_refuse_join, wrappers))
    for ddp in wrappers:
        followed.handles += [ddp.register_forward_pre_hook(_Syncs(False)), ddp.register_forward_hook(_Syncs(True))]
        # A static graph averages its first gradients even under no_sync().
        ddp._static_graph_delay_allreduce_enqueued = True


def _refuse_join(wrappers: list[Any]) -> None:
    if any(ddp._join_config.enable for ddp in wrappers):
        raise SettingsError(
            "The setting every cannot be combined with DDP's join(), under which a rank that has run out of inputs no "
            "longer exchanges updates. Give all ranks the same number of steps."
        )

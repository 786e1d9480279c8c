"""Turns compression on for a model under `fully_shard`: for its reduce-scatter, or across its replicas.

Across replicas, a method treats each shard as a whole tensor. Top-k selects within the shard, a size in `skip` is the
shard's size, and `report()` and `stats()` describe this rank's shards. `auto` and `every=auto` choose separately for
each shard's replicas. Gradients are exchanged after the backward pass, so clipping sees their mean.
`set_requires_gradient_sync(False)` and `set_requires_all_reduce(False)` postpone the exchange. A factor from
`set_gradient_divide_factor` divides the sum over all ranks, as it does on PyTorch's own hybrid mesh. A hook of your own
in `set_all_reduce_hook` is refused.

In a compressed reduce-scatter, each rank sends every other rank the rows that belong to it. `powersgd`, `randomk`,
`dgc`, methods whose payload varies in size, and your own compressors exchange whole tensors instead, as under DDP. If a
parameter gets no gradient, its module is sent uncompressed in that step, with a warning. To avoid that, freeze the
parameter or call `set_reduce_scatter_unused_params(True)`. Only sharding by the first dimension is supported.
"""

from __future__ import annotations

import sys
import warnings
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from grace_dl.compat.communicator import Communicator, session_of
from grace_dl.compat.updates import Updates
from grace_dl.dist import snapshots
from grace_dl.dist.fsdp_hooks import ReduceScatter, Replicas, Unit
from grace_dl.dist.updates import attach_updates
from grace_dl.errors import SettingsError
from grace_dl.torch.updates import end_updates_of
from grace_dl.torch.weights import local_part
from grace_dl.transports.torch_distributed import TorchDistributedTransport

_HYBRID = 'fully_shard(module, mesh=mesh["shard"]), then enable(model, spec, group=mesh["replicate"].get_group())'


def _modules_of_kind(model: Any, kind: str) -> list[Any]:
    """A script that has not imported FSDP has none."""
    kinds = getattr(sys.modules.get("torch.distributed.fsdp"), kind, ())
    return [each for each in model.modules() if isinstance(each, kinds)] if isinstance(model, nn.Module) else []


def is_sharded(model: Any) -> bool:
    return bool(_modules_of_kind(model, "FSDPModule") or _modules_of_kind(model, "FullyShardedDataParallel"))


def attach_sharded(model: nn.Module, grace: Any, optimizer: Any, group: Any) -> None:
    if not isinstance(grace, Communicator):
        raise SettingsError(f"enable takes a grace object, or a string such as 'topk:0.01', not {grace!r}.")
    modules = _modules_of_kind(model, "FSDPModule")
    if grace.is_off and group is None:
        end_updates_of(model)
        _remove_hooks(_units_of(model, modules))
        return
    if _modules_of_kind(model, "FullyShardedDataParallel"):
        raise SettingsError(
            "FullyShardedDataParallel (FSDP1) cannot be compressed, since it hides the parameters in flat buffers. "
            "Use torch.distributed.fsdp.fully_shard (FSDP2)."
        )
    units = _units_of(model, modules)
    named: list[tuple[str, Any]] = [
        (name, each) for name, each in model.named_parameters() if local_part(each) is not each
    ]
    shards = _shard_group(named)
    if group is None:
        _require_plain_sharding(grace, named, shards)
    else:
        _require_replicas(group, shards)
        if any(unit.has_users_hook for unit in units):
            raise SettingsError(
                "The model has a hook from set_all_reduce_hook, and takes only one. Compression needs that hook, so "
                "remove yours."
            )
    if isinstance(grace, Updates):
        attach_updates(model, grace, optimizer, group, partial(_reshard, modules))
        _remove_hooks(units)
        for unit in units:
            unit.hook_up(group.size(), None)
    else:
        end_updates_of(model)
        _attach_hooks(grace, units, named, shards, group)
    dims = {name: each.placements[0].dim for name, each in named}
    snapshots.describe_shards(grace, *((shards, dims) if group else (None, {})))


def _reshard(modules: list[Any]) -> None:
    for module in modules:
        module.reshard()


def _units_of(model: nn.Module, modules: list[Any]) -> list[Unit]:
    _reshard(modules)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [unit for unit in (Unit(module, names) for module in modules) if unit.names]


def _remove_hooks(units: list[Unit]) -> None:
    for unit in units:
        unit.remove_hooks()


def _attach_hooks(grace: Communicator, units: list[Unit], named: list[Any], shards: Any, group: Any) -> None:
    grace.bind(TorchDistributedTransport(group or shards), framework="torch")
    session_of(grace).scatters = group is None
    # All at once, which gives reports and random keys the model's order.
    grace.register([(name, local_part(each) if group else each) for name, each in named if each.requires_grad])
    _remove_hooks(units)
    replicas = Replicas(grace, [name for name, _ in named])
    for unit in units:
        if group:
            unit.hook_up(group.size(), replicas.note)
        else:
            unit.module.set_custom_reduce_scatter(ReduceScatter(grace, unit))


def _shard_group(named: list[tuple[str, Any]]) -> Any:
    if not named:
        raise SettingsError("fully_shard has sharded no parameter of this model. Pass the model that holds them.")
    mesh = named[0][1].device_mesh
    for name, parameter in named:
        if parameter.device_mesh.ndim != 1:
            raise SettingsError(
                f"{name!r} is on a mesh of {parameter.device_mesh.ndim} dimensions, on which torch averages the "
                "replicas uncompressed before any hook runs. Shard on one dimension, and name the replicas: "
                f"{_HYBRID}."
            )
        if parameter.device_mesh != mesh or not parameter.placements[0].is_shard():
            raise SettingsError(f"{name!r} is not sharded on the mesh of {named[0][0]!r}. Give all layers one mesh.")
        if parameter.is_meta:
            raise SettingsError(
                f"{name!r} is on the meta device. Call enable() after the weights have been materialized, as by "
                "to_empty()."
            )
    return mesh.get_group()


def _require_plain_sharding(grace: Communicator, named: list[tuple[str, Any]], shards: Any) -> None:
    if grace.exchanges_updates:
        raise SettingsError(
            "The setting every needs replicas, which train independently between exchanges, but these ranks hold the "
            f"shards of one model. Leave every out, or name the replicas: {_HYBRID}."
        )
    for name, parameter in named:
        if parameter.placements[0].dim != 0:
            raise SettingsError(
                f"{name!r} is sharded by another dimension than its first, and then the reduce-scatter cannot be "
                "compressed. Leave shard_placement_fn out."
            )
    if shards.size() < dist.get_world_size():
        warnings.warn(
            f"The model is sharded among {shards.size()} of {dist.get_world_size()} ranks, and nothing averages its "
            f"gradients with the others'. If those hold replicas, name them: {_HYBRID}.",
            stacklevel=4,
        )


def _require_replicas(group: Any, shards: Any) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise SettingsError(f"group must be a process group, not a {type(group).__name__}: {_HYBRID}.")
    held: list[Any] = [None] * group.size()
    dist.all_gather_object(held, (shards.rank(), shards.size()), group)
    if len(set(held)) > 1:
        raise SettingsError(
            f"The ranks of group hold different shards of the model, so they are not replicas. Write {_HYBRID}."
        )

"""Saves what differs between the ranks, for checkpoints that hold only one copy of the model and the optimizer.

With gradients that is the grace object's state. With updates it is also each rank's weights, optimizer and loss scale.

`stateful()` and the trainers save one dict for each rank:

| key | contents |
|---|---|
| `format`, `grace` | 1, and that rank's `state_dict()` |
| `layout` | the rank's replica and shard, the number of each, and the dimension along which each tensor is sharded |
| `weights`, `optimizers`, `scaler` | the rank's own, with `every` and after the first step |

`stateful()` gathers these on every rank's host, uncompressed, before `async_save` returns. PowerSGD's warm start is
lost when the shards change.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any, Dict, NoReturn, Sequence

import numpy as np
import torch

from grace_dl.compat.communicator import Communicator, scaler_of, session_of, store_of
from grace_dl.compat.updates import Updates, exchange_of
from grace_dl.engine.channel import Channel
from grace_dl.engine.gather_state import gather_trees
from grace_dl.errors import CheckpointError
from grace_dl.state import checkpoint
from grace_dl.state.names import innermost
from grace_dl.state.resharding import Layout, Recut
from grace_dl.state.resizing import state_for
from grace_dl.torch.optimizer_state import read_state, write_state
from grace_dl.transports.torch_distributed import TorchDistributedTransport
from grace_dl.updates import saving
from grace_dl.updates.transfer import wait_for_senders

#: One rank's. It holds only what `torch.load(weights_only=True)` takes.
Snapshot = Dict[str, Any]

FORMAT = 1
#: For an object that works on shards: the process group of the other shards, and `Layout.dims`.
_shards: weakref.WeakKeyDictionary[Communicator, tuple[Any, dict[str, int]]] = weakref.WeakKeyDictionary()


def describe_shards(grace: Communicator, group: Any, dims: dict[str, int]) -> None:
    _shards[grace] = group, {innermost(name): dim for name, dim in dims.items()}


def layout_of(grace: Communicator) -> Layout:
    (group, dims), transport = _shards.get(grace, (None, {})), session_of(grace).channel.transport
    shard, shards = (group.rank(), group.size()) if group else (0, 1)
    return Layout(transport.rank, transport.size, shard, shards, dims)


def capture(grace: Communicator) -> Snapshot:
    """A copy on the host. It does not communicate."""
    own = {"format": FORMAT, "layout": list(layout_of(grace)), "grace": grace.state_dict()}
    if isinstance(grace, Updates) and grace.stats()["steps"]:
        exchange, scaler = exchange_of(grace), scaler_of(grace)
        members: Any = exchange.members
        # Frozen parameters are the same everywhere, and may be most of the model.
        buffers = [name for name, each in members.others.items() if not isinstance(each, torch.nn.Parameter)]
        weights = {name: np.array(exchange.own_weights(name)) for name in [*members.tensors, *buffers]}
        own["weights"] = checkpoint.map_leaves(weights, grace.framework.to_saved)
        own["optimizers"] = list(map(read_state, members.model.optimizers))
        own["scaler"] = scaler.state_dict() if hasattr(scaler, "state_dict") else {}
    return own


def gather(grace: Communicator) -> list[Snapshot]:
    """Called on all ranks: every rank's, or none if compression is off."""
    if grace.is_off:
        return []
    session, group = session_of(grace), _shards.get(grace, (None,))[0]
    found = [checkpoint.to_arrays(grace.framework, capture(grace), "The state")]
    wait_for_senders(session.channel)
    for channel in [session.channel, *([Channel(TorchDistributedTransport(group), session.devices)] if group else [])]:
        by_rank = gather_trees(channel, "snapshots", found.copy, "saving a checkpoint", session.timeout)
        found = [snapshot for each in by_rank for snapshot in each]
    return checkpoint.map_leaves(found, grace.framework.to_saved)


def layout_in(snapshot: Any) -> Layout:
    found = snapshot.get("format") if isinstance(snapshot, dict) else None
    if found != FORMAT:
        cure = "Upgrade grace_dl" if type(found) is int else "Load another checkpoint"
        raise CheckpointError(f"This is not a saved grace state of format {FORMAT}. {cure}.")
    return Layout(*snapshot["layout"])


def is_own(grace: Communicator, snapshot: Snapshot) -> bool:
    """Whether it is of this rank's place, in a job of this shape."""
    saved, now = layout_in(snapshot), layout_of(grace)
    return saved[:4] == now[:4] and saved.is_cut_like(now)


def restore(grace: Communicator, snapshots: Sequence[Snapshot]) -> None:
    """Takes all of a job's, or just this rank's own. It does not communicate."""
    if not snapshots:
        return
    if grace.is_off:
        grace.load_state_dict(snapshots[0]["grace"])
        return
    own, saved = next((each for each in snapshots if is_own(grace, each)), None), layout_in(snapshots[0])
    if own:
        _restore_own(grace, own)
    elif len(snapshots) == saved.replicas * saved.shards:
        _restore_mean(grace, snapshots, saved)
    else:
        warnings.warn(
            f"The checkpoint has the grace state of only {len(snapshots)} of its {saved.replicas} ranks, so what the "
            "others had not sent (their residuals) is lost. Save on all ranks, and bring their files into one folder.",
            stacklevel=2,
        )
        grace.load_state_dict(snapshots[0]["grace"])


def _weights_in(grace: Communicator, snapshot: Snapshot) -> dict[str, np.ndarray]:
    return checkpoint.to_arrays(grace.framework, snapshot["weights"], "The saved weights")


def _restore_own(grace: Communicator, own: Snapshot) -> None:
    grace.load_state_dict(own["grace"])
    if isinstance(grace, Updates) and "weights" in own:
        members: Any = exchange_of(grace).members
        members.write_saved(_weights_in(grace, own))
        for optimizer, state in zip(members.model.optimizers, own["optimizers"]):
            write_state(optimizer, state)
        if own["scaler"] and hasattr(scaler_of(grace), "load_state_dict"):
            scaler_of(grace).load_state_dict(own["scaler"])


def _restore_mean(grace: Communicator, snapshots: Sequence[Snapshot], saved: Layout) -> None:
    """Every replica takes the saved ones' mean, so the mean of what is unsent stays as it was."""
    now, store = layout_of(grace), store_of(grace)
    shards = [now.shard] if saved.is_cut_like(now) else range(saved.shards)
    by_shard = [[each for each in snapshots if layout_in(each).shard == shard] for shard in shards]
    checkpoints = [[checkpoint.unseal(store, each["grace"]) for each in replicas] for replicas in by_shard]
    recut = Recut(saved, now, [checkpoint.shapes_in(replicas[0]["ranks"][0]) for replicas in checkpoints])
    jobs = [{"world_size": len(replicas), "ranks": [each["ranks"][0] for each in replicas]} for replicas in checkpoints]
    own = {**recut.state([state_for(job, 0, 1) for job in jobs]), "rank": 0}
    merged = {**checkpoints[0][0], "world_size": 1, "ranks": [own]}
    weights: dict[str, np.ndarray] = {}
    if "weights" in snapshots[0]:
        held = [[_weights_in(grace, each) for each in replicas] for replicas in by_shard]
        merged[saving.KEY], own[saving.KEY], weights = saving.mean_of(checkpoints, held, recut)
    grace.load_state_dict({**merged, "checksum": checkpoint.checksum_of(merged)})
    if isinstance(grace, Updates) and weights:
        exchange_of(grace).members.write_saved(weights)


class Stateful:
    """For torch.distributed.checkpoint, which has a reader name its keys before it knows the saved number of ranks.

    So all ranks' snapshots are one value. It is a tuple, since lists and dicts would be taken apart.
    """

    def __init__(self, grace: Communicator) -> None:
        self._grace = grace

    def __reduce__(self) -> NoReturn:
        """That is how torch would save one that is nested, and it would never load it into the grace object."""
        raise CheckpointError(
            'stateful() must be a value of the outermost dict, as in {"grace": grace.stateful()}. Anywhere else, store '
            "its state_dict(), and call its load_state_dict() yourself."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": tuple(gather(self._grace))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore(self._grace, state["ranks"])

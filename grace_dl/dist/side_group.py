"""The process group on which DDP's hooks exchange gradients.

The first hook on a process group creates a second group with the same ranks, back end and timeout. All hooks on the
first group share it. A subgroup on MPI, or under `init_process_group(device_id=...)`, cannot create a group without the
job's other ranks. There the hook uses the model's own group, and the backward pass waits until the ranks have compared
their settings. Elsewhere it pauses for at most 50 ms per step, and sends later if the comparison is not done. On a link
whose round trip takes over 10 ms, it pauses only in the first five steps.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from grace_dl.transports.torch_distributed import time_limit

_by_model_group: weakref.WeakKeyDictionary[Any, SideGroup] = weakref.WeakKeyDictionary()
_for_updates: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


class SideGroup:
    """A second process group of a model's ranks. All models on the first one share it.

    Collectives are matched by their order. Here none of DDP's or the user's come between ours, so a rank may put a
    send off until the ranks' check has passed, as long as the sends keep their order.
    """

    def __init__(self, model_group: Any, device: torch.device) -> None:
        self.group = _duplicate(model_group, device, "grace_dl") or model_group
        self.is_exclusive = self.group is not model_group
        #: Ranks that share two groups have made them in the same order, and must wait on them in that order.
        self.number = next(_numbers)
        #: The buckets whose sends have been put off, each with its hook and its backward pass.
        self.waiting: deque[tuple[Any, Any, Any]] = deque()


def side_group_of(model_group: Any, device: torch.device) -> SideGroup:
    """All ranks of the model's group must call it, and no others need to."""
    if model_group not in _by_model_group:
        _by_model_group[model_group] = SideGroup(model_group, device)
    return _by_model_group[model_group]


def group_for_updates(model_group: Any, device: torch.device) -> Any:
    """A further one, on which a thread can start a round of updates. The model's own, where none can be made."""
    if model_group not in _for_updates:
        _for_updates[model_group] = _duplicate(model_group, device, "grace_dl updates")
    return _for_updates[model_group] or model_group


def _duplicate(group: Any, device: torch.device, label: str) -> Any:
    """None where that would take ranks from outside the group."""
    ranks = [dist.get_global_rank(group, rank) for rank in range(group.size())]
    backend, world = dist.get_backend(group), dist.group.WORLD
    timeout = time_limit(group, device)
    if ranks == list(range(dist.get_world_size())):
        return dist.new_group(backend=backend, timeout=timeout)
    if backend == "mpi" or getattr(world, "bound_device_id", None):
        return None
    # new_group needs all ranks of the job, or members that have each made the same number of groups.
    store, name = c10d._get_default_store(), f"{label} {c10d._pg_names[group]}"
    make: Any = c10d._new_process_group_helper
    made = make(len(ranks), group.rank(), ranks, backend, store, group_name=name, timeout=timeout)
    duplicate = made[0] if isinstance(made, tuple) else made
    c10d._pg_group_ranks[duplicate] = {global_rank: rank for rank, global_rank in enumerate(ranks)}
    return duplicate

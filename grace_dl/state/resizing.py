"""What a rank takes from a saved state, in a job that may have another number of ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from grace_dl.kernels.dtypes import FLOATS
from grace_dl.kernels.host import as_float32, converted
from grace_dl.methods.schemes.sliced import slice_name, slice_of
from grace_dl.state.checkpoint_layout import UNIT
from grace_dl.state.store import SLICES, kind_of, split_path

Tree = Any
#: The state that holds gradients which have not been sent yet.
_UNSENT = ("memory.residuals", "memory.gradients")


def shared_state(own: Tree) -> Tree:
    """The tables that are the same on every rank."""
    return {path: kept for path, kept in own["state"].items() if kind_of(path).is_same_on_all_ranks}


def _prefixes(state: Tree) -> list[str]:
    """Those of the methods, the main one and those of layers, that have a table for alltoall's second residual."""
    return [prefix for prefix, rest in map(split_path, state) if rest == SLICES]


def is_of_another_rank(checkpoint: Tree, rank: int) -> bool:
    return len(checkpoint["ranks"]) < checkpoint["world_size"] and checkpoint["ranks"][0]["rank"] != rank


def what_is_missing(checkpoint: Tree, rank: int, world: int) -> str:
    """A warning if one rank's `state_dict()` cannot bring all that was unsent."""
    saved_by, old_world = checkpoint["ranks"][0]["rank"], checkpoint["world_size"]
    if is_of_another_rank(checkpoint, rank):
        lack = (
            f"Rank {rank} loaded the grace state of rank {saved_by}, so its own memory starts from zero: its "
            "residuals for error feedback are lost."
        )
    elif len(checkpoint["ranks"]) < old_world and world < old_world:
        lack = (
            f"Rank {rank} loaded the grace state of one of {old_world} ranks into a job of {world}, so what the "
            "ranks that are gone had not sent is dropped."
        )
    else:
        return ""
    return f"{lack} Save gather_state_dict() to keep every rank's state."


def state_for(checkpoint: Tree, rank: int, world: int) -> Tree:
    """What one rank takes from a checkpoint."""
    ranks = checkpoint["ranks"]
    if is_of_another_rank(checkpoint, rank):
        return {**ranks[0], "state": shared_state(ranks[0])}
    if len(ranks) < checkpoint["world_size"]:
        return resized(ranks[0], checkpoint["world_size"], rank, world)
    if len(ranks) == world:
        return ranks[rank]
    shared = shared_state(ranks[0])
    paths = [path for path in ranks[0]["state"] if path not in shared and split_path(path)[1] != SLICES]
    state = {**shared, **{path: _mean([each["state"].get(path, {}) for each in ranks]) for path in paths}}
    for prefix in _prefixes(ranks[0]["state"]):
        state[prefix + SLICES] = {}
        for name, tensor in ranks[0]["tensors"].items():
            slices = [each["state"].get(prefix + SLICES, {}).get(name) for each in ranks]
            if all(residual is None for residual in slices):
                continue
            second = np.zeros(int(np.prod(tensor["shape"])), np.float32)
            for owner, residual in enumerate(slices):
                second[slice_of(second.size, owner, len(ranks))] = 0 if residual is None else residual
            whole = state.get(f"{prefix}memory.residuals", {}).get(name)
            if isinstance(whole, np.ndarray) and whole.size == second.size:
                whole += second.reshape(whole.shape)
            else:
                state[prefix + SLICES][name] = second[slice_of(second.size, rank, world)]
    return {**ranks[0], "state": state}


def _mean(trees: list[Tree]) -> Tree:
    first = trees[0]
    if any(type(tree) is not type(first) for tree in trees):
        return first
    if isinstance(first, dict):
        return {key: _mean([tree[key] for tree in trees if key in tree]) for key in first}
    if isinstance(first, np.ndarray) and all(tree.dtype in FLOATS and tree.shape == first.shape for tree in trees):
        total = sum(as_float32(tree).astype(np.float64) for tree in trees)
        return converted(np.array(total / len(trees), np.float32), first.dtype)
    return first


def resized(own: Tree, old_world: int, rank: int, world: int) -> Tree:
    """A worker's state in a job of another shape, such that what it has not sent still arrives in full."""
    if (own["rank"], old_world) == (rank, world):
        return own
    # The slice that this worker reduced is now another's.
    state = {
        path: {name: value for name, value in kept.items() if not name.endswith("[reduced]")}
        for path, kept in own["state"].items()
    }
    for prefix in _prefixes(state):
        residuals = state.get(f"{prefix}memory.residuals", {})
        for name, second in state.pop(prefix + SLICES).items():
            of_slice = slice_name(name, own["rank"], old_world)
            if isinstance(residuals.get(name), np.ndarray):
                whole = residuals[name] = np.array(residuals[name])
                whole.ravel()[slice_of(whole.size, own["rank"], old_world)] += old_world * second
            elif getattr(residuals.get(of_slice), "shape", None) == second.shape:
                residuals[of_slice] = residuals[of_slice] + old_world * own.get(prefix + UNIT, 1) * second
    if world > old_world:
        # New workers bring zeros to the mean.
        for path in [path for path in state if split_path(path)[1] in _UNSENT]:
            state[path] = {name: _grown(kept, world / old_world) for name, kept in state[path].items()}
    return {**own, "state": state}


def _grown(kept: Any, factor: float) -> Any:
    is_floats = isinstance(kept, np.ndarray) and kept.dtype.kind == "f"
    return np.asarray(kept * factor, kept.dtype) if is_floats else kept

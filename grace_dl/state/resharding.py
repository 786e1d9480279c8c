"""Fits the state of a sharded model's ranks to another number of shards."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np

from grace_dl.errors import CheckpointError
from grace_dl.kernels.arrays import size_of
from grace_dl.state.checkpoint import Tree
from grace_dl.state.names import Shapes, innermost
from grace_dl.state.store import SLICES, kind_of, split_path


class Layout(NamedTuple):
    """A rank's place in a job. Where the state is of whole tensors there is one shard, and all ranks are replicas."""

    replica: int
    replicas: int
    shard: int
    shards: int
    #: The dimension by which each sharded tensor is cut, under its innermost name.
    dims: dict[str, int]

    def is_cut_like(self, other: Layout) -> bool:
        return self.shards == other.shards and (self.shards == 1 or self.dims == other.dims)


class Recut:
    """Joins what the saved shards hold of each tensor, and cuts this rank's part out of it."""

    def __init__(self, old: Layout, new: Layout, shapes: Sequence[Shapes]) -> None:
        self._old, self._new, self._shapes = old, new, shapes

    def array(self, name: str, pieces: Sequence[np.ndarray]) -> np.ndarray:
        if self._old.is_cut_like(self._new):
            return pieces[0]
        old_dim, dim = (each.dims.get(innermost(name)) for each in (self._old, self._new))
        whole = pieces[0] if old_dim is None else np.concatenate(pieces, old_dim)
        if dim is None:
            return whole
        # As torch.chunk does it.
        rows = -(-whole.shape[dim] // self._new.shards)
        return np.split(whole, rows * np.arange(1, self._new.shards), dim)[self._new.shard].copy()

    def table(self, tables: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Of arrays with as many values as their tensors. A shard that has none holds zeros."""
        found = {}
        for name, like in {name: array for table in tables for name, array in table.items()}.items():
            shapes = [each.get(name, like.shape) for each in self._shapes]
            pieces = [
                each[name] if name in each else np.zeros(shape, like.dtype) for each, shape in zip(tables, shapes)
            ]
            found[name] = self.array(name, list(map(np.reshape, pieces, shapes)))
        return found

    def state(self, by_shard: Sequence[Tree]) -> Tree:
        """Takes one rank's part of a checkpoint for each shard."""
        first = by_shard[0]
        if self._old.is_cut_like(self._new):
            return first
        tensors = {}
        for name, tensor in first["tensors"].items():
            stand_ins = [np.empty(shapes[name], bool) for shapes in self._shapes]
            tensors[name] = {**tensor, "shape": list(self.array(name, stand_ins).shape)}
        state = {path: self._kept(path, [own["state"].get(path, {}) for own in by_shard]) for path in first["state"]}
        return {**first, "tensors": tensors, "state": state}

    def _kept(self, path: str, tables: list[Tree]) -> Tree:
        if kind_of(path).is_same_on_all_ranks:
            # PowerSGD's warm start is of a shard, and finds itself again within a few steps.
            return {}
        arrays = [{name: each for name, each in table.items() if isinstance(each, np.ndarray)} for table in tables]
        for table, shapes in zip(arrays, self._shapes):
            for name in (name for name, array in table.items() if array.size != size_of(shapes[name])):
                raise CheckpointError(
                    f"{path}[{name!r}] is not of its tensor's size, so it cannot be cut into other shards. Resume on "
                    f"{self._old.shards} shards, or without the grace state."
                )
        is_flat = split_path(path)[1] == SLICES
        return {**tables[0], **{name: each.ravel() if is_flat else each for name, each in self.table(arrays).items()}}

"""What a checkpoint must hold. A right checksum shows only that it is as it was written, not who wrote it."""

from __future__ import annotations

from typing import Any, Collection, Mapping

import numpy as np

from grace_dl.errors import CheckpointError
from grace_dl.kernels.dtypes import FLOAT32
from grace_dl.methods.job import Spec
from grace_dl.methods.schemes.sliced import slice_of
from grace_dl.methods.settings import SETTINGS
from grace_dl.state.ledger import MOST_RANKS, MOST_TENSORS, MOST_VALUES
from grace_dl.state.store import SLICES, Kind, kind_of, split_path

#: A rank's key for the `lr` of efsignsgd's residuals. That of a layer has its prefix. Older checkpoints lack it.
UNIT = "residual_unit"
#: Counters are packed as int64, and must have room to go on.
_LARGEST_COUNT = 2**62
_MOST_DIMENSIONS = 64


def _require(holds: Any, where: str, what: str) -> None:
    if not holds:
        raise CheckpointError(f"The checkpoint is damaged: {where} must be {what}. Load another.")


def _dict(value: Any, where: str, keys: Collection[str] = ()) -> None:
    _require(isinstance(value, dict) and all(type(key) is str for key in value), where, "a dict with strings as keys")
    for key in keys:
        _require(key in value, where, f"a dict with the key {key!r}")


def _count(value: Any, where: str, low: int = 0, high: int = _LARGEST_COUNT) -> None:
    _require(type(value) is int and low <= value <= high, where, f"a whole number from {low} to {high}")


def _size(shape: list[int]) -> int:
    return Spec("", tuple(shape), FLOAT32, 0).size


def slice_length(shape: list[int], rank: int, world: int) -> int:
    owned = slice_of(_size(shape), rank, world)
    return int(owned.stop - owned.start)


def check_header(checkpoint: Any) -> None:
    _dict(checkpoint, "its top", ("compressor", "memory", "world_size", "ranks"))
    for role in ("compressor", "memory"):
        _require(type(checkpoint[role]) is str, role, "a string")
    _dict(checkpoint.get("layers", {}), "layers")
    world, ranks = checkpoint["world_size"], checkpoint["ranks"]
    _count(world, "world_size", 1, MOST_RANKS)
    _require(isinstance(ranks, list) and len(ranks) in (1, world), "ranks", f"a list of one state, or of all {world}")


def check_ranks(checkpoint: Any, builtin: Mapping[str, bool]) -> None:
    """`builtin` has the paths of the built-in parts' state, each with whether it is known to be of whole tensors."""
    world, ranks = checkpoint["world_size"], checkpoint["ranks"]
    shapes: dict[str, list[int]] = {}
    for index, own in enumerate(ranks):
        where = f"ranks[{index}]"
        _dict(own, where, ("rank", "dense_bytes", "sent_bytes", "tensors", "state", "parts"))
        _count(own["rank"], f"{where}.rank", *((index, index) if len(ranks) == world else (0, world - 1)))
        for counter in ("dense_bytes", "sent_bytes"):
            _count(own[counter], f"{where}.{counter}", high=2**127)
        for key in (key for key in own if key.endswith(UNIT)):
            _require(type(own[key]) is float and SETTINGS["lr"].allows(own[key]), f"{where}.{key}", "a number above 0")
        _dict(own["parts"], f"{where}.parts")
        _check_tensors(own["tensors"], f"{where}.tensors", shapes)
        _dict(own["state"], f"{where}.state", [path for path, whole in builtin.items() if whole and _is_known(path)])
        for path, kept in own["state"].items():
            _dict(kept, f"{where}.state[{path!r}]")
            for name, array in kept.items():
                entry = f"{where}.state[{path!r}][{name!r}]"
                _require(name in own["tensors"], entry, "of a tensor that the checkpoint lists")
                if path in builtin:
                    _require(isinstance(array, np.ndarray) and array.dtype == FLOAT32, entry, "a float32 tensor")
                # A slice of alltoall has a name of its own, and no shape on record.
                if builtin.get(path) and name.rpartition("[")[0] not in own["tensors"]:
                    _check_length(array, entry, path, shapes[name], own["rank"], world)


def _is_known(path: str) -> bool:
    return split_path(path)[1] == SLICES or kind_of(path) != Kind()


def _check_tensors(tensors: Any, where: str, shapes: dict[str, list[int]]) -> None:
    _dict(tensors, where)
    _require(len(tensors) <= MOST_TENSORS, where, f"a dict of {MOST_TENSORS} tensors at most")
    for name, tensor in tensors.items():
        entry = f"{where}[{name!r}]"
        _dict(tensor, entry, ("shape", "place", "steps"))
        shape = tensor["shape"]
        _require(isinstance(shape, list) and len(shape) <= _MOST_DIMENSIONS, f"{entry}.shape", "a short list")
        for extent in shape:
            _count(extent, f"each of {entry}.shape")
        _require(_size(shape) <= MOST_VALUES, f"{entry}.shape", f"of {MOST_VALUES} values at most")
        _require(shapes.setdefault(name, shape) == shape, f"{entry}.shape", "the same on every rank")
        for counter in ("place", "steps"):
            _count(tensor[counter], f"{entry}.{counter}")
    _require(len({tensor["place"] for tensor in tensors.values()}) == len(tensors), where, "at different places")


def _check_length(array: np.ndarray, where: str, path: str, shape: list[int], rank: int, world: int) -> None:
    if split_path(path)[1] == SLICES:
        length = slice_length(shape, rank, world)
        _require(array.shape == (length,), where, f"of shape ({length},), not {array.shape}")
    elif kind_of(path).is_same_on_all_ranks:
        # The rank is a setting, which may have changed.
        columns = _size(shape[1:])
        _require(array.ndim == 2 and columns in array.shape, where, f"of shape (rank, {columns}), not {array.shape}")
    elif kind_of(path).has_tensors_size:
        _require(array.size == _size(shape), where, f"of shape {tuple(shape)}, not {array.shape}")

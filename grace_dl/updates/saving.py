"""The part of a checkpoint that an exchange of updates adds: one entry for what all ranks share, and one for each."""

from __future__ import annotations

from typing import Any, Callable, Dict, Mapping, Sequence

import numpy as np

from grace_dl.errors import CheckpointError
from grace_dl.kernels.arrays import on_host, size_of
from grace_dl.kernels.dtypes import FLOAT32, FLOAT64, HALVES
from grace_dl.kernels.host import as_float32, converted
from grace_dl.methods.settings import SETTINGS
from grace_dl.state.checkpoint import Tree, shapes_in
from grace_dl.state.names import SavedNames, Shapes
from grace_dl.state.resharding import Recut
from grace_dl.updates.alignment import checksum_of
from grace_dl.updates.rule import Rule
from grace_dl.updates.state import Update, UpdateState, widened

KEY = "updates"
Arrays = Dict[str, np.ndarray]


def _packed(flat: np.ndarray) -> Tree:
    positions = np.flatnonzero(flat).astype(np.int32)
    return {"positions": positions, "values": flat[positions]} if 2 * len(positions) < len(flat) else flat


def _copies(table: Mapping[str, Any]) -> Tree:
    return {name: np.array(on_host(array), order="C") for name, array in table.items()}


def common_part(state: UpdateState, updates: Mapping[str, Update]) -> Tree:
    return {
        "steps": state.steps,
        "choice": state.choice and list(state.choice),
        "shared": _copies(state.shared),
        "momentum": _copies(state.momentum),
        "in_flight": {
            name: {"mean": _packed(each.mean), "rule": list(each.rule[:3])} for name, each in updates.items()
        },
    }


def own_part(state: UpdateState, updates: Mapping[str, Update], checksums: Mapping[str, int]) -> Tree:
    """It belongs to the weights with these checksums, which may be loaded on any rank."""
    return {
        "checksums": dict(checksums),
        "rounding": _copies(state.rounding),
        "sent": {name: _packed(each.sent) for name, each in updates.items()},
        "restarted": sorted(state.restarted),
        "announced": sorted(state.announced),
    }


def _require(holds: Any) -> None:
    if not holds:
        raise ValueError("a value is out of range, or a tensor has another shape or type than is on record")


def _count(value: Any) -> int:
    _require(type(value) is int and 0 <= value < 2**62)
    return int(value)


def _array(saved: Any, shape: tuple[int, ...], dtypes: tuple[np.dtype, ...] = (FLOAT32,)) -> np.ndarray:
    _require(isinstance(saved, np.ndarray) and saved.shape == shape and saved.dtype in dtypes)
    return saved


def _unpacked(saved: Any, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(saved, dict):
        return _array(saved, (size_of(shape),))
    flat = np.zeros(size_of(shape), np.float32)
    flat[saved["positions"]] = _array(saved["values"], saved["positions"].shape)
    return flat


def _rule(lr: float, momentum: float, keeps_sign: bool) -> Rule:
    _require(SETTINGS["outer_lr"].allows(lr) and SETTINGS["outer_momentum"].allows(momentum))
    return Rule(float(lr), float(momentum), bool(keeps_sign))


def mean_of(
    checkpoints: Sequence[Sequence[Tree]], weights: Sequence[Sequence[Arrays]], recut: Recut
) -> tuple[Tree, Tree, Arrays]:
    """The common part, the own part and the weights of a rank that stands for the mean of the saved replicas.

    Both arguments are by shard, then by replica.
    """
    saved = [list(map(Saved, replicas)) for replicas in checkpoints]
    exact = recut.table([_mean(list(map(Saved._unrounded, *pair))) for pair in zip(saved, weights)])
    held = {name: _like(values, weights[0][0][name]) for name, values in exact.items()}
    means = recut.table([{name: mean for name, (mean, _) in replicas[0]._means.items()} for replicas in saved])
    sent = recut.table([_mean([each._ranks[0]["sent"] for each in replicas]) for replicas in saved])
    rules = {name: rule for replicas in saved for name, (_, rule) in replicas[0]._means.items()}
    first = saved[0][0]
    state = UpdateState(
        first.steps,
        first.choice,
        shared=recut.table([replicas[0]._shared for replicas in saved]),
        momentum=recut.table([replicas[0]._momentum for replicas in saved]),
        rounding={
            name: np.asarray(exact[name] - as_float32(each), FLOAT32)
            for name, each in held.items()
            if each.dtype in HALVES
        },
    )
    updates = {
        name: Update(mean.ravel(), sent[name].astype(FLOAT32).ravel(), rules[name])
        for name, mean in means.items()
        if mean.size
    }
    checksums = {name: checksum_of(held[name]) for name in {*updates, *state.rounding}}
    return common_part(state, updates), own_part(state, updates, checksums), held


def _mean(tables: Sequence[Arrays]) -> Arrays:
    return {name: np.asarray(np.mean([each[name] for each in tables], 0, FLOAT64)) for name in tables[0]}


class Saved:
    """A checkpoint's state of updates, read in full as it is loaded, and fitted to the weights at the next step."""

    def __init__(self, checkpoint: Tree) -> None:
        self.checkpoint, self._shapes = checkpoint, shapes_in(checkpoint["ranks"][0])
        try:
            self._read(checkpoint[KEY], self._shapes)
            self._ranks = [self._read_rank(each[KEY], self._shapes) for each in checkpoint["ranks"]]
        except (LookupError, TypeError, ValueError, AttributeError) as damage:
            raise CheckpointError(
                f"The checkpoint's state of updates is damaged ({type(damage).__name__}: {damage}). Load another."
            ) from None

    def _read(self, common: Tree, shapes: Shapes) -> None:
        self.steps = _count(common["steps"])
        self.choice: tuple[int, str, int] | None = None
        if common["choice"] is not None:
            every, reason, steps = common["choice"]
            self.choice = max(_count(every), 1), str(reason), _count(steps)
        self._shared = {name: _array(each, shapes[name], (FLOAT32, FLOAT64)) for name, each in common["shared"].items()}
        self._momentum = {name: _array(each, shapes[name]) for name, each in common["momentum"].items()}
        in_flight = common["in_flight"].items()
        self._means = {name: (_unpacked(each["mean"], shapes[name]), _rule(*each["rule"])) for name, each in in_flight}

    def _read_rank(self, own: Tree, shapes: Shapes) -> Tree:
        return {
            "checksums": {name: _count(each) for name, each in own["checksums"].items()},
            "rounding": {name: _array(each, shapes[name]) for name, each in own["rounding"].items()},
            "sent": {name: _unpacked(each, shapes[name]) for name, each in own["sent"].items()},
            **{key: set(own[key]) for key in ("restarted", "announced")},
        }

    def _unrounded(self, weights: Arrays) -> Arrays:
        """Of the exchanged ones among the weights of the one rank that has saved it."""
        rounding = self._ranks[0]["rounding"]
        return {name: widened(weights[name]) + rounding.get(name, 0) for name in self._shared}

    def shared(self, shapes: Shapes) -> dict[str, np.ndarray]:
        """Under the names that the model has now."""
        return {name: self._shared[old] for old, name in self._names(shapes).items()}

    def _names(self, shapes: Shapes) -> dict[str, str]:
        new_names = SavedNames(self._shapes).new_names(shapes)
        pairs = ((old, new_names.get(old, old)) for old in self._shared)
        return {old: name for old, name in pairs if shapes.get(name) == self._shapes[old]}

    def restored(self, shapes: Shapes, read: Callable[[str], np.ndarray], rank: int) -> UpdateState:
        """It takes what belongs to the weights that the model holds, whichever rank saved those."""
        state, names = UpdateState(self.steps, self.choice), self._names(shapes)
        ranks = self._ranks[rank:] + self._ranks[:rank]
        checksums = {old: checksum_of(read(name)) for old, name in names.items()}
        # Not all need match: a forward pass has changed the running statistics by now.
        matches = [len(each["checksums"].items() & checksums.items()) for each in ranks]
        own = ranks[matches.index(max(matches))] if 3 * max(matches) > len(ranks[0]["checksums"]) else None
        for old, name in names.items():
            shared, weights = self._shared[old], read(name)
            is_shared = not own and checksums[old] == checksum_of(_like(shared, weights))
            state.shared[name] = shared.copy()
            if old in self._momentum:
                state.momentum[name] = self._momentum[old].copy()
            if own and old in own["rounding"]:
                state.rounding[name] = own["rounding"][old].copy()
            elif is_shared and weights.dtype in HALVES:
                state.rounding[name] = np.asarray(as_float32(shared) - as_float32(weights))
            if old in self._means:
                mean, rule = self._means[old]
                # Of unknown weights, the best guess is that their rank sent what the others did.
                sent = own["sent"].get(old, mean) if own else np.zeros_like(mean) if is_shared else mean
                state.waiting[name] = Update(mean.copy(), sent.copy(), rule)
            for key in ("restarted", "announced"):
                if old in ranks[0][key]:
                    getattr(state, key).add(name)
        return state


def _like(shared: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return shared if shared.dtype == weights.dtype else converted(as_float32(shared), weights.dtype)

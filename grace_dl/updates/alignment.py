"""Brings the ranks to the same values: at the start, and after one of them has loaded weights."""

from __future__ import annotations

import zlib
from typing import Any, Callable, Mapping

import numpy as np

from grace_dl.engine.agreement import gather_values
from grace_dl.engine.channel import Channel
from grace_dl.engine.gather_state import gather_trees
from grace_dl.framework import Tensor
from grace_dl.kernels.arrays import on_host
from grace_dl.updates.members import Members
from grace_dl.updates.state import UpdateState, write

#: Transports keep their receiving buffers, so a tensor travels in pieces.
_MOST_BYTES_AT_ONCE = 1 << 22
_WHAT = "bringing the ranks to the same weights"


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).ravel().view(np.uint8)


def checksum_of(array: np.ndarray) -> int:
    return zlib.crc32(_bytes_of(array).data)


class Alignment:
    """All ranks make each call. Only tensors that differ between them travel, which on a slow link saves minutes."""

    def __init__(self, channel: Channel, name: str, timeout: float, members: Members) -> None:
        self._channel, self._name, self._timeout = channel, name, timeout
        self._members, self._model = members, members.model

    def gather(self, value: Any) -> list[Any]:
        return gather_values(self._channel, f"{self._name}.values", value, _WHAT, self._timeout)

    def gather_trees(self, make_tree: Callable[[], Any], what: str) -> list[Any]:
        return gather_trees(self._channel, f"{self._name}.state", make_tree, what, self._timeout)

    def _broadcast(self, array: np.ndarray, root: int) -> np.ndarray:
        own, channel = _bytes_of(array), self._channel
        result = np.empty_like(own)
        for start in range(0, len(own), _MOST_BYTES_AT_ONCE):
            piece = own[start : start + _MOST_BYTES_AT_ONCE]
            words = np.pad(piece, (0, -len(piece) % 4)).view(np.int32)
            arrived = channel.start(_WHAT, channel.broadcast(self._name, words, root)).complete(self._timeout)
            result[start : start + len(piece)] = arrived.view(np.uint8)[: len(piece)]
        return result.view(array.dtype).reshape(array.shape)

    def copy_tensors(self, tensors: Mapping[str, Tensor], root: int, takes: bool = True) -> None:
        """A rank that `takes` gets the root's values. A tensor that not all ranks have in one shape is left alone."""
        model, own = self._model, {}
        for name, tensor in tensors.items():
            array = model.read(tensor, on_host=True)
            own[name] = [f"{array.dtype} {array.shape}", checksum_of(array)]
        by_rank = self.gather(own)
        for name in by_rank[0]:
            forms, checksums = map(set, zip(*(each.get(name, (None, None)) for each in by_rank)))
            if len(forms) == 1 and len(checksums) > 1:
                values = self._broadcast(model.read(tensors[name], on_host=True), root)
                if takes:
                    write(model, tensors[name], values)

    def realign(self, state: UpdateState) -> bool:
        """Makes the shared weights those of the first rank on which they have started anew, or else those of rank 0.

        Says whether the last round is outdated for some tensors, since a rank made it from other shared weights.
        """
        checksums = {name: checksum_of(on_host(shared)) for name, shared in state.shared.items()}
        by_rank = self.gather([checksums, sorted(state.announced), sorted(state.restarted)])
        outdated = {name for _, _, restarted in by_rank for name in restarted}
        loaded = [{*announced, *restarted} for _, announced, restarted in by_rank]
        for name in by_rank[0][0]:
            roots = [rank for rank, names in enumerate(loaded) if name in names]
            if roots:
                state.momentum.pop(name, None)
            found = {each[0].get(name) for each in by_rank}
            if len(found) > 1 and None not in found:
                outdated.add(name)
                shared = self._broadcast(on_host(state.shared[name]), min(roots, default=0))
                self._move(state, name, shared, keeps_drift=not roots or self._channel.transport.rank in roots)
        state.announced = set()
        state.waiting = {name: update for name, update in state.waiting.items() if name not in outdated}
        return bool(outdated)

    def _move(self, state: UpdateState, name: str, shared: np.ndarray, keeps_drift: bool) -> None:
        """The weights move along, unless the script has already sent them there. Statistics are averaged anyway."""
        tensor, old, state.shared[name] = self._members.tensors[name], on_host(state.shared[name]), shared
        weights = state.weights_of(self._model, name, tensor)
        if name not in self._members.statistics and np.abs(weights - old).sum() < np.abs(weights - shared).sum():
            state.set_weights(
                self._model, name, tensor, np.asarray(shared + (weights - old)) if keeps_drift else shared
            )

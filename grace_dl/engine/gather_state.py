"""Brings every rank's state to every rank."""

from __future__ import annotations

import json
from typing import Callable

import numpy as np

from grace_dl.engine.channel import Channel, Steps
from grace_dl.engine.lengths import announced, announcement
from grace_dl.errors import CheckpointError
from grace_dl.methods.rounds import Gather
from grace_dl.state.checkpoint import Tree, map_leaves
from grace_dl.transports.payloads import pack, unpack

#: Transports keep their receiving buffers, so a state travels in pieces.
_FEWEST_WORDS_AT_ONCE, _MOST_WORDS_AT_ONCE = 1 << 12, 1 << 20
_ARRAY = "grace_dl.array"
#: JSON would turn the keys of a dict such as {0: ...} into strings.
_ITEMS = "grace_dl.items"


def _with_keys_kept(tree: Tree) -> Tree:
    if isinstance(tree, list):
        return [_with_keys_kept(value) for value in tree]
    if not isinstance(tree, dict):
        return tree
    kept = {key: _with_keys_kept(value) for key, value in tree.items()}
    return kept if all(isinstance(key, str) for key in kept) else {_ITEMS: list(kept.items())}


def tree_to_words(tree: Tree) -> np.ndarray:
    arrays: list[np.ndarray] = []

    def stand_in(array: np.ndarray) -> Tree:
        arrays.append(array)
        return {_ARRAY: len(arrays) - 1}

    outline = json.dumps(_with_keys_kept(map_leaves(tree, stand_in))).encode()
    return pack([[*arrays, np.frombuffer(outline, np.uint8)]])


def _standing_alone(view: np.ndarray) -> np.ndarray:
    """An empty view has its neighbour's address, which torch.save refuses."""
    return np.require(view, requirements=["A", "W"]) if view.size else view.copy()


def tree_from_words(words: np.ndarray) -> Tree:
    """Its arrays may be views of the words."""
    arrays = unpack(words, 1)[0] or []

    def restored(found: Tree) -> Tree:
        if _ARRAY in found:
            return _standing_alone(arrays[found[_ARRAY]])
        return dict(found[_ITEMS]) if _ITEMS in found else found

    try:
        return json.loads(arrays[-1].tobytes(), object_hook=restored)
    except (ValueError, LookupError, TypeError, RecursionError) as damage:
        raise CheckpointError(
            "The grace state is damaged: its header cannot be read. Save it again, or load another checkpoint."
        ) from damage


def gather_trees(channel: Channel, name: str, make_tree: Callable[[], Tree], what: str, timeout: float) -> list[Tree]:
    channel = channel.uncounted()
    return channel.start(what, _gather(channel, name, make_tree())).complete(timeout)


def _gather(channel: Channel, name: str, tree: Tree) -> Steps:
    """If the caller keeps no reference to its tree, this needs room for all ranks' trees, and less than one more."""
    if channel.transport.size == 1:
        return [tree]
    words = tree_to_words(tree)
    del tree
    lengths = announced((yield from channel.carry(f"{name}.length", Gather(announcement(len(words))))))
    own, longest = channel.transport.rank, max(lengths)
    messages = [words if rank == own else np.empty(length, np.int32) for rank, length in enumerate(lengths)]
    at_once = min(max(longest // (8 * len(lengths)), _FEWEST_WORDS_AT_ONCE), _MOST_WORDS_AT_ONCE)
    for start in range(0, longest, at_once):
        piece = words[start : start + at_once]
        padded = np.pad(piece, (0, min(at_once, longest - start) - len(piece)))
        for message, arrived in zip(messages, (yield from channel.carry(name, Gather(padded)))):
            room = message[start : start + at_once]
            room[:] = arrived[: len(room)]
    return [tree_from_words(message) for message in messages]

"""The format of `state_dict()`: dicts, lists, numbers, strings and tensors, under a checksum.

This is format 1. Loading it runs no code, and every later release reads it.

| key | contents |
|---|---|
| `format`, `written_by` | 1, and the release that wrote it |
| `compressor`, `memory` | their names in the catalogue, or the name of a user's class |
| `layers` | optional: the same two names for each pattern |
| `world_size` | the number of ranks when it was saved |
| `ranks` | one entry, or one for each rank |
| `updates` | only with `every`, where `memory` is `'weights' of every` |
| `off` | optional: `True` if compression was off |
| `checksum` | a CRC-32 of everything else |

An entry of `ranks` has `rank`, `dense_bytes`, `sent_bytes`, `tensors` (each name's `shape`, `place` and `steps`),
`state` and `parts`. `state` holds arrays such as `memory.residuals` by name, in float32 and without any loss scale.
`parts` holds the `state_dict()` of each of a user's classes. The optional `residual_unit` is the `lr` in whose units
`efsignsgd` keeps its residuals. A checkpoint without it must be resumed with the `lr` that wrote it. For a layer, the
keys in `state` and `parts`, and `residual_unit`, start with `layers[PATTERN].`

`updates` has `steps` and `choice`, and by name `shared`, `momentum` and `in_flight` (a `mean` and its `rule`). Each
entry of `ranks` then has an `updates` too. It holds what the rank has `sent` in that round, the `rounding` of its
half-precision weights, the `checksums` of the weights that those belong to, and the names that were `restarted` or
`announced` after a load. A sparse `mean` or `sent` has `positions` and `values`.
"""

from __future__ import annotations

import json
import re
import zlib
from operator import attrgetter
from typing import Any, Callable, Mapping

import numpy as np

from grace_dl import __version__
from grace_dl.errors import CheckpointError, GraceError
from grace_dl.framework import Framework
from grace_dl.kernels.arrays import on_host
from grace_dl.kernels.dtypes import FLOATS, name_of
from grace_dl.kernels.host import as_float32
from grace_dl.methods.catalogue import CODECS, MEMORIES
from grace_dl.state.checkpoint_layout import UNIT, check_header, check_ranks, slice_length
from grace_dl.state.names import SavedNames, renamed
from grace_dl.state.store import SLICES, StateStore, kind_of, prefix_of, split_path
from grace_dl.state.unsent import change_unit

FORMAT = 1
_SLICE_NAME = re.compile(r"(.*)\[\d+/(\d{1,7})\]", re.DOTALL)
#: A checkpoint, or a part of one, with arrays in place of tensors.
Tree = Any


def map_leaves(tree: Tree, convert: Callable[[Any], Any]) -> Tree:
    """Converts all that is not a container, a number, a string or None."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(value, convert) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [map_leaves(value, convert) for value in tree]
    return tree if tree is None or type(tree) in (bool, int, float, str) else convert(tree)


def to_arrays(framework: Framework, tree: Any, where: str) -> Tree:
    def convert(leaf: Any) -> Any:
        leaf = on_host(leaf)
        if isinstance(leaf, np.generic):
            return leaf.item()
        if not (isinstance(leaf, np.ndarray) or framework.is_tensor(leaf)):
            raise CheckpointError(
                f"{where} holds a {type(leaf).__name__}, but a checkpoint can hold only tensors, numbers, strings, "
                "and lists and dicts of them."
            )
        try:
            return np.array(leaf if isinstance(leaf, np.ndarray) else framework.to_array(leaf), order="C")
        except GraceError as cause:
            raise CheckpointError(f"{where} cannot be read. {cause}") from None

    return map_leaves(tree, convert)


def checksum_of(checkpoint: Tree) -> int:
    def summary(array: np.ndarray) -> Any:
        return [name_of(array.dtype), list(array.shape), zlib.crc32(array.ravel().view(np.uint8).data)]

    contents = {key: value for key, value in checkpoint.items() if key != "checksum"}
    try:
        return zlib.crc32(json.dumps(map_leaves(contents, summary), sort_keys=True).encode())
    except (TypeError, ValueError) as error:
        raise CheckpointError(
            f"A checkpoint cannot hold this ({error}). Tensors must be of numbers, and a dict's keys all strings or "
            "all numbers."
        ) from error


def parts_with_state(store: StateStore) -> dict[str, Any]:
    """By path, those that have a `state_dict` of their own."""
    parts = store.with_layers(attrgetter("parts")).items()
    return {path: part for path, part in parts if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")}


def labels_of(store: StateStore) -> dict[str, str]:
    return {"compressor": store.method.compressor, "memory": store.method.memory}


def capture(store: StateStore) -> Tree:
    """A copy of this rank's state."""
    ledger, framework = store.ledger, store.framework
    state = {
        path: to_arrays(framework, {name: table[name] for name in ledger.shapes if name in table}, path)
        for path, table in store.tables().items()
    }
    # A slice from a job of another size would start afresh at the next step too.
    for path in [path for path in state if split_path(path)[1] == SLICES]:
        state[path] = {
            name: residual
            for name, residual in state[path].items()
            if residual.shape == (slice_length(list(ledger.shapes[name]), ledger.rank, ledger.world),)
        }
    return {
        "rank": ledger.rank,
        "dense_bytes": ledger.dense_bytes,
        "sent_bytes": ledger.sent_bytes,
        "tensors": {
            name: {"shape": list(shape), "place": ledger.numbers[name], "steps": ledger.steps[name]}
            for name, shape in ledger.shapes.items()
        },
        "state": state,
        **store.with_layers(lambda each: {UNIT: each.unit} if each.unit else {}),
        "parts": {
            path: to_arrays(framework, part.state_dict(), f"{path}.state_dict()")
            for path, part in parts_with_state(store).items()
        },
    }


def seal(store: StateStore, ranks: list[Tree], **header: Any) -> dict[str, Any]:
    layers = {pattern: labels_of(each) for pattern, each in store.layers.items()}
    checkpoint = {
        "format": FORMAT,
        "written_by": __version__,
        **labels_of(store),
        **({"layers": layers} if layers else {}),
        "world_size": store.ledger.world,
        "ranks": ranks,
        **header,
    }
    return map_leaves({**checkpoint, "checksum": checksum_of(checkpoint)}, store.framework.to_saved)


def empty(store: StateStore) -> dict[str, Any]:
    """What is saved while compression is off."""
    state: Tree = {path: {} for path in store.with_layers(attrgetter("builtin_tables"))}
    own = {"rank": 0, "dense_bytes": 0, "sent_bytes": 0, "tensors": {}, "state": state, "parts": {}}
    return seal(store, [own], world_size=1, off=True)


def verified(framework: Framework, saved: Any) -> Tree:
    """A copy of a checkpoint, once it is sure to be whole."""
    if not isinstance(saved, Mapping) or type(saved.get("format")) is not int or saved["format"] < 1:
        raise CheckpointError("This is not a grace checkpoint. Pass what state_dict() or gather_state_dict() returned.")
    if saved["format"] != FORMAT:
        raise CheckpointError(
            f"The checkpoint has format {saved['format']}, from grace_dl {saved.get('written_by')}, but grace_dl "
            f"{__version__} reads format {FORMAT}. Upgrade grace_dl."
        )
    try:
        checkpoint = to_arrays(framework, saved, "The checkpoint")
        checksum = checksum_of(checkpoint)
    except (TypeError, RuntimeError) as error:  # Containers that hold themselves, for one.
        raise CheckpointError(
            f"The checkpoint cannot be read: {error}. Pass what state_dict() or gather_state_dict() returned."
        ) from error
    if type(checkpoint.get("checksum")) is not int or checkpoint["checksum"] != checksum:
        raise CheckpointError("The checkpoint does not match its checksum: it was cut short or edited. Load another.")
    check_header(checkpoint)
    return checkpoint


def first_with_unsent_gradient(checkpoint: Tree) -> str | None:
    check_ranks(checkpoint, {})
    for own in checkpoint["ranks"]:
        for path in (path for path in own["state"] if kind_of(path).is_unsent):
            for name, kept in own["state"][path].items():
                if isinstance(kept, np.ndarray) and kept.dtype in FLOATS and as_float32(kept).any():
                    return name
    return None


def other_method(store: StateStore, checkpoint: Tree) -> str:
    """How a checkpoint's methods differ from the store's, or "". The store may have more layers than it."""
    for role, label in labels_of(store).items():
        if checkpoint.get(role) != label:
            return f"the {role} {checkpoint.get(role)}, but this object has {label}"
    for pattern, saved in checkpoint.get("layers", {}).items():
        own = labels_of(store.layers[pattern]) if pattern in store.layers else None
        if saved != own:
            return f"an object with {saved} in layers[{pattern!r}], but this one has {own or 'no such pattern'}"
    return ""


def unseal(store: StateStore, saved: Any) -> Tree:
    """A copy of a checkpoint, once it is sure to be whole and of this method."""
    checkpoint = verified(store.framework, saved)
    if checkpoint.get("off") is True:
        return empty(store)
    other = other_method(store, checkpoint)
    if other:
        raise CheckpointError(
            f"The checkpoint is from {other}. Build the grace object with the spec of the saved run, or start without "
            "the checkpoint."
        )

    def is_of_whole_tensors(each: StateStore) -> dict[str, bool]:
        # A user's class may hand the built-in parts within it tensors of any size.
        whole = ["communicator", *(role for role, label in labels_of(each).items() if label in {**CODECS, **MEMORIES})]
        is_saved = each is store or each.method.layer in checkpoint.get("layers", ())
        return {path: is_saved and path.rpartition(".")[0] in whole for path in each.builtin_tables}

    check_ranks(checkpoint, store.with_layers(is_of_whole_tensors))
    return checkpoint


def check_model(checkpoint: Tree, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Either side may lack tensors, as layers get frozen and unfrozen. If both do, it is another model."""
    saved = shapes_in(checkpoint["ranks"][0])
    for name, shape in shapes.items():
        if saved.get(name, shape) != shape:
            raise CheckpointError(
                f"The checkpoint is of another model: {name!r} is {saved[name]} there, {shape} here. Load this "
                "model's checkpoint."
            )
    theirs = [name for name in saved if name not in shapes and name.rpartition("[")[0] not in shapes]
    ours = [name for name in shapes if name not in saved and name.rpartition("[")[0] not in saved]
    if theirs and ours:
        raise CheckpointError(
            f"The checkpoint is of another model: it has {theirs[0]!r}, and this one has {ours[0]!r}. Load this "
            "model's checkpoint."
        )


def shapes_in(own: Tree) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor["shape"]) for name, tensor in own["tensors"].items()}


def _with_keys_renamed(tree: Tree, new_names: Mapping[str, str]) -> Tree:
    if isinstance(tree, Mapping):
        return {renamed(key, new_names): _with_keys_renamed(value, new_names) for key, value in tree.items()}
    return [_with_keys_renamed(value, new_names) for value in tree] if isinstance(tree, list) else tree


def with_new_names(checkpoint: Tree, new_names: Mapping[str, str]) -> Tree:
    def by_new_name(table: Tree) -> Tree:
        return {renamed(name, new_names): value for name, value in table.items()}

    def of_rank(own: Tree) -> Tree:
        state = {path: by_new_name(kept) for path, kept in own["state"].items()}
        parts = {path: _with_keys_renamed(saved, new_names) for path, saved in own["parts"].items()}
        return {**own, "tensors": by_new_name(own["tensors"]), "state": state, "parts": parts}

    return {**checkpoint, "ranks": list(map(of_rank, checkpoint["ranks"]))} if new_names else checkpoint


def rename(store: StateStore, new_names: Mapping[str, str]) -> None:
    """Gives tensors other names in the state that has been loaded."""
    for table in store.tables().values():
        store.ledger.move_entries(table, new_names)
    store.ledger.rename(new_names)
    for part in parts_with_state(store).values():
        if not type(part).__module__.startswith("grace_dl."):
            part.load_state_dict(_with_keys_renamed(part.state_dict(), new_names))


def _load_parts(store: StateStore, states: dict[str, Any], tensors: Callable[[Tree], Any]) -> None:
    """If one of the users' parts refuses its state, all get back what they had."""
    parts = {path: part for path, part in parts_with_state(store).items() if path in states}
    before = {path: to_arrays(store.framework, part.state_dict(), path) for path, part in parts.items()}
    try:
        for path, part in parts.items():
            part.load_state_dict(states[path])
    except BaseException:
        for path, part in parts.items():
            part.load_state_dict(tensors(before[path]))
        raise


def apply(store: StateStore, own: Tree) -> None:
    """Replaces this rank's state. Tensors that the checkpoint lacks start afresh, and are numbered after its own."""
    ledger, builtin = store.ledger, store.with_layers(attrgetter("builtin_tables"))

    def tensors(tree: Tree) -> Any:
        return map_leaves(tree, lambda array: store.framework.to_restored(array.copy()))

    try:
        of_users = {path: tensors(kept) for path, kept in own["state"].items() if path not in builtin}
        _load_parts(store, tensors(own["parts"]), tensors)
    except Exception as error:
        raise CheckpointError(
            f"The checkpoint does not fit your compressor or memory ({type(error).__name__}: {error}). Load another."
        ) from error
    store.forget(ledger.shapes)
    for path, table in store.tables().items():
        table.update(map_leaves(own["state"].get(path, {}), np.copy) if path in builtin else of_users.get(path, {}))
    for each in store.all():
        saved_unit = own.get(prefix_of(each.method.layer) + UNIT, each.unit)
        if each.unit and saved_unit != each.unit:
            change_unit(each, each.unit / saved_unit)
    known, saved = ledger.model(), own["tensors"]
    slices = [found for found in map(_SLICE_NAME.fullmatch, map(str, saved)) if found and found[1] in saved]
    ledger.sliced_among = {int(found[2]) for found in slices}
    ledger.unclaimed = SavedNames({name: shape for name, shape in shapes_in(own).items() if name not in known})
    ledger.awaited = set(saved) if ledger.met.keys().isdisjoint(saved) else set()
    ledger.shapes = {**known, **shapes_in(own)}
    ledger.steps = {name: saved[name]["steps"] if name in saved else 0 for name in ledger.shapes}
    in_order = [*sorted(saved, key=lambda name: saved[name]["place"]), *(name for name in known if name not in saved)]
    ledger.numbers = {name: number for number, name in enumerate(in_order)}
    ledger.dense_bytes, ledger.sent_bytes = own["dense_bytes"], own["sent_bytes"]

"""Loads a checkpoint. It is checked against the model and the number of ranks as soon as those are known.

| saved by | loaded on | result |
|---|---|---|
| `gather_state_dict()` | the same number of ranks | each rank gets its own state |
| `gather_state_dict()` | another number of ranks | every rank gets the mean of the residuals |
| `state_dict()` | the rank that saved it | the rank gets its state |
| `state_dict()` | the same rank of a smaller job | the same, with a warning that the other ranks' state is dropped |
| `state_dict()` | another rank | the counters and PowerSGD's `Q`, zero residuals, and a warning |

A checkpoint from another model is noticed at the first step if it was loaded before the optimizer existed. Ranks that
loaded checkpoints of different steps also get their error then. A script that only calls `step()` never lists its whole
model. There, a name with another shape is noticed at once, a renamed tensor starts with a zero residual and a warning,
and a checkpoint with none of the script's names is refused at the second step, before any of it is used.

A state that was saved with compression off loads into any object, as an empty state. An object that is off discards the
state that it loads, and warns if that held residuals.
"""

from __future__ import annotations

import warnings
from typing import Callable

from grace_dl.state import checkpoint
from grace_dl.state.ledger import Ledger
from grace_dl.state.names import SavedNames, Shapes
from grace_dl.state.resizing import state_for, what_is_missing
from grace_dl.state.store import StateStore
from grace_dl.state.unsent import merge_second_residuals
from grace_dl.transports.base import Transport


def load(store: StateStore, loaded: checkpoint.Tree, transport: Transport | None) -> None:
    """Takes what `checkpoint.unseal` gave. If it raises, nothing has changed."""
    ledger = store.ledger
    model, saved_names = ledger.model(), SavedNames(checkpoint.shapes_in(loaded["ranks"][0]))
    loaded = checkpoint.with_new_names(loaded, saved_names.new_names(model))
    checkpoint.check_model(loaded, model)
    job = (transport.rank, transport.size) if transport else (loaded["ranks"][0]["rank"], loaded["world_size"])
    ledger.rank, ledger.world = job
    checkpoint.apply(store, state_for(loaded, *job))
    ledger.loaded = loaded, job


def claim(ledger: Ledger, shapes: Shapes, read_store: Callable[[], StateStore], is_whole_model: bool = False) -> None:
    """Tensors that are new to this object take over what a checkpoint has under their names with other wrappers."""
    new = {name: shape for name, shape in shapes.items() if name not in ledger.met} if ledger.unclaimed else {}
    new_names = {old: name for old, name in ledger.unclaimed.new_names(new).items() if old not in ledger.met}
    if ledger.loaded:
        loaded = checkpoint.with_new_names(ledger.loaded[0], new_names)
        if is_whole_model:
            checkpoint.check_model(loaded, shapes)
        ledger.loaded = loaded, ledger.loaded[1]
    old_names = {name: old for old, name in new_names.items()}
    ledger.unclaimed.remove({old_names.get(name, name): shape for name, shape in new.items()})
    if new_names:
        checkpoint.rename(read_store(), new_names)


def fit_to_job(store: StateStore, rank: int, world: int) -> None:
    """Called before each step, which is when the rank and the number of ranks are known for sure."""
    ledger, job = store.ledger, (rank, world)
    if (ledger.rank, ledger.world) != job and not ledger.loaded:
        # The slices are now other ranks'.
        for each in store.all():
            merge_second_residuals(each, list(ledger.shapes))
    ledger.rank, ledger.world = job
    if ledger.loaded:
        (loaded, applied_for), ledger.loaded = ledger.loaded, None
        if applied_for != job:
            checkpoint.apply(store, state_for(loaded, *job))
        missing = what_is_missing(loaded, *job)
        if missing and any(each.method.keeps_state for each in store.all()):
            warnings.warn(missing, stacklevel=2)

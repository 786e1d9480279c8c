"""The grace state in a trainer's checkpoint. In a folder each rank has a file, so that saving sends nothing.

| the checkpoint | how training resumes |
|---|---|
| has the same number of ranks | bit for bit, wherever the trainer alone does |
| has another number of ranks | from the ranks' mean, with rank 0's optimizer |
| was made without grace_dl | as at a first step |
| is of another method, or its model was overwritten later | the same, with a warning that the residuals are dropped |
| is loaded with compression off | as with the trainer alone, and the residuals are dropped |

A rank that finds only other ranks' files warns, and starts with zero residuals. Transformers' `save_only_model` leaves
the ranks' states out. So does a Lightning checkpoint of the weights alone, or one that is saved after an exception.
"""

from __future__ import annotations

import pickle
import warnings
from pathlib import Path
from typing import Any, Sequence

import torch

from grace_dl.compat.communicator import store_of
from grace_dl.compat.updates import exchange_of
from grace_dl.dist import snapshots
from grace_dl.dist.snapshots import Snapshot
from grace_dl.errors import CheckpointError
from grace_dl.state.checkpoint import other_method
from grace_dl.updates import saving

STEM = "grace_state"


def _own_file(grace: Any, folder: Any, stem: str) -> Path:
    layout = snapshots.layout_of(grace)
    return Path(folder, f"{stem}_{layout.replica}_of_{layout.replicas}.pt")


def _files(folder: Any, stem: str) -> list[Path]:
    return sorted(Path(folder).glob(f"{stem}_*_of_*.pt"))


def save(grace: Any, folder: Any, stem: str = STEM) -> None:
    own = _own_file(grace, folder, stem)
    own.parent.mkdir(parents=True, exist_ok=True)
    for other in _files(folder, stem):
        # An earlier job of another size has used this folder.
        if other.name.rpartition("_")[2] != own.name.rpartition("_")[2]:
            other.unlink(missing_ok=True)
    unfinished = own.with_suffix(".unfinished")
    torch.save(snapshots.capture(grace), unfinished)
    unfinished.replace(own)


def load(grace: Any, folder: Any, stem: str = STEM) -> None:
    """After the trainer has loaded its model and optimizer."""
    own = _own_file(grace, folder, stem)
    resume(grace, list(map(_read, [own] if own.exists() else _files(folder, stem))))


def _read(file: Path) -> Snapshot:
    try:
        return dict(torch.load(file, weights_only=True))
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as damage:
        raise CheckpointError(
            f"{file} cannot be read ({damage}). Resume from another checkpoint, or delete this file and those of the "
            "other ranks to resume without the compression state."
        ) from damage


def resume(grace: Any, saved: Sequence[Snapshot]) -> None:
    """A trainer's checkpoint is whole without our part, so a part that does not belong is left out, with a warning."""
    obstacle = _obstacle(grace, saved[0]) if saved else ""
    if obstacle:
        warnings.warn(
            f"The checkpoint's grace state is {obstacle}. It is not loaded, so what it had not sent is dropped, and "
            "training resumes without it.",
            stacklevel=2,
        )
    else:
        snapshots.restore(grace, saved)


def _obstacle(grace: Any, snapshot: Snapshot) -> str:
    snapshots.layout_in(snapshot)
    other = other_method(store_of(grace), snapshot["grace"])
    if other or "weights" not in snapshot:
        return other and f"from {other}"
    members, shared = exchange_of(grace).members, snapshot["grace"][saving.KEY]["shared"]
    trained = [(each, shared[name]) for name, each in members.source.parameters.items() if name in shared]
    matching = sum(torch.equal(each.cpu(), values.to(each.dtype)) for each, values in trained)
    # An adapter's checkpoint may leave out a few tensors that were trained.
    return "of other weights than its model, which was saved later" if 2 * matching < len(trained) else ""

"""The outer step's settings, and which methods suit it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from grace_dl.errors import SettingsError
from grace_dl.methods.memories import DgcFeedback, Residual
from grace_dl.methods.qsgd import QSGD
from grace_dl.methods.settings import Configured
from grace_dl.methods.terngrad import TernGrad
from grace_dl.state.store import StateStore


class Rule(NamedTuple):
    lr: float
    momentum: float = 0.0
    #: For running statistics: with overlap, a correction that comes late could take a variance below zero.
    keeps_sign: bool = False
    #: The multiples of its own payload that a rank takes out of its weights as the round is applied, and as it is sent.
    own: float = 1.0
    own_early: float = 0.0
    #: For top-k: a position's mean is held within so many times the largest entry there. Above 1 that changes nothing.
    limit: float = 2.0


AVERAGE, AVERAGE_STATISTICS = Rule(1.0), Rule(1.0, keeps_sign=True)


@dataclass(frozen=True)
class Schedule(Configured):
    """The settings of an exchange of updates, as the script gave them."""

    every: int | str
    outer_lr: float | None
    outer_momentum: float | None
    overlap: bool


def require_suited(store: StateStore) -> None:
    """What is not sent stays in the weights, so a payload must bring them closer to the shared ones."""
    method = store.method
    codec, feedback, cure = method.codec, method.feedback, "Use topk or efsignsgd"
    if (codec and codec.votes) or not getattr(store.compressor, "average", True):
        reason = "its result is a vote or a sum of its own, and not the ranks' mean update"
    elif isinstance(codec, TernGrad) or (isinstance(codec, QSGD) and codec.quantum_num**2 <= codec.bucket_size):
        reason = "its rounding noise can be larger than the update, and would grow from round to round"
        cure = "Use qsgd with a quantum_num above the square root of its bucket_size, or efsignsgd"
    elif isinstance(feedback, DgcFeedback):
        reason = "the dgc memory is a momentum for gradients, and here the optimizer keeps its own"
    elif not store.has_builtin_memory or (isinstance(feedback, Residual) and feedback.factors != (1, 1)):
        reason = "what is not sent stays in the weights, so there is no residual for a memory, beta or gamma to act on"
        cure = "Leave them out"
    elif method.route == "alltoall":
        reason = "alltoall compresses the mean a second time, and no rank's weights could keep that error"
        cure = "Use the communicator 'allgather'"
    else:
        return
    where = f" in layers[{method.layer!r}]" if method.layer else ""
    raise SettingsError(f"The setting every cannot be combined with {method.compressor}{where}: {reason}. {cure}.")

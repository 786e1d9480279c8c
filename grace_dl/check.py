"""A check that researchers can run on a method of their own. It needs no launcher."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np

from grace_dl.compat.bucketed import Bucketed
from grace_dl.compat.communicator import store_of
from grace_dl.compat.users_calls import averages
from grace_dl.errors import GraceError
from grace_dl.kernels.dtypes import FLOAT16, FLOAT32
from grace_dl.methods.memories import DgcFeedback
from grace_dl.methods.schemes.sliced import SLICE_RESIDUALS, slice_name, slice_of
from grace_dl.state.store import StateStore
from grace_dl.transports.in_process import Cluster

_TENSORS = {
    "convolution": ((16, 8, 3, 3), FLOAT32),
    "matrix": ((120, 129), FLOAT32),
    "bias": ((9,), FLOAT32),
    "scalar": ((), FLOAT32),
    "half": ((33, 20), FLOAT16),
}
_STEPS = 6
_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Report:
    """The result of `check_method`. Print it for a summary.

    Attributes:
        dense_bytes: The size of one rank's uncompressed gradients, over all steps.
        sent_bytes: The bytes that this rank sent, over all steps.
        error: The relative error of the results against the true means: 0 is exact, and 1 is as bad as all zeros.
        nothing_lost: Whether error feedback was checked, and found to lose nothing. See `lossless` in `check_method`.
    """

    dense_bytes: int
    sent_bytes: int
    error: float
    nothing_lost: bool

    def __str__(self) -> str:
        return (
            f"Shapes and types are kept, and the ranks agree{'; nothing is lost' * self.nothing_lost}. "
            f"It sends {self.sent_bytes:,} of {self.dense_bytes:,} bytes, with a relative error of {self.error:.3f}."
        )


class _Run(NamedTuple):
    grace: Bucketed
    #: By name, one row for each step.
    results: dict[str, np.ndarray]


def _gradient(rank: int, step: int, name: str) -> np.ndarray:
    shape, dtype = _TENSORS[name]
    return np.array(np.random.default_rng([rank, step, list(_TENSORS).index(name)]).standard_normal(shape), dtype)


def _run(grace: Any, cluster: Cluster, rank: int) -> _Run:
    if not isinstance(grace, Bucketed):
        raise GraceError(f"check_method needs a function that returns a built-in communicator, but got {grace!r}.")
    framework, results = grace.framework, {name: np.empty((_STEPS, *shape)) for name, (shape, _) in _TENSORS.items()}
    grace.timeout = _TIMEOUT_SECONDS
    grace.bind(cluster.transports[rank])
    for step in range(_STEPS):
        means = grace.step_all([(name, framework.to_tensor(_gradient(rank, step, name))) for name in _TENSORS])
        for (name, expected), mean in zip(_TENSORS.items(), map(framework.to_array, means)):
            if (mean.shape, mean.dtype) != expected:
                raise GraceError(
                    f"{name!r} came back as {mean.dtype} of shape {mean.shape}, not as it went in. decompress must "
                    "return a tensor of the gradient's shape and type."
                )
            results[name][step] = mean
    return _Run(grace, results)


def _held(grace: Bucketed, name: str, rank: int, ranks: int) -> np.ndarray:
    """What a rank has yet to send, in the result's units: what its memories would add to a gradient of zeros."""
    framework, shape = grace.framework, _TENSORS[name][0]
    size = int(np.prod(shape))
    held = np.zeros(size)
    for store in store_of(grace).all():
        parts, is_users = {name: np.zeros(shape, np.float32)}, store.method.users_scheme is not None
        if store.method.route == "alltoall" and is_users:
            zeros = np.zeros(size, np.float32)
            parts = {slice_name(name, each, ranks): zeros[slice_of(size, each, ranks)] for each in range(ranks)}
        kept = [
            store.memory.compensate(framework.to_tensor(zeros), part) for part, zeros in parts.items() if zeros.size
        ]
        held += store.gain * np.concatenate([framework.to_array(each).ravel() for each in kept])
        second = store.by_kind[SLICE_RESIDUALS].get(name)
        if second is not None:
            held[slice_of(size, rank, ranks)] += ranks * second * (1.0 if is_users else store.gain)
    return held.reshape(shape)


def _promises_to_lose_nothing(store: StateStore) -> bool:
    feedback = store.method.feedback
    keeps_residual = feedback is None or (bool(feedback.keeps) and not isinstance(feedback, DgcFeedback))
    return keeps_residual and getattr(feedback, "factors", (1, 1))[0] == 1 and averages(store)


def check_method(make_grace: Callable[[], Any] | str, ranks: int = 3, lossless: bool | None = None) -> Report:
    """Tests a compression method by running a few steps in this process, with one thread for each rank.

    It checks that the results are finite, keep the gradients' shapes and types, and are the same on all ranks, and that
    error feedback loses nothing.

    Args:
        make_grace: A function that builds one rank's grace object. Or a spec, which is built for PyTorch.
        ranks: The number of ranks to simulate.
        lossless: Whether to check that the results so far, plus the residuals, add up to the gradients so far. By
            default this is checked unless the method is a majority vote, or its memory is `NoneMemory`, `DgcMemory` or
            one that decays.

    Returns:
        The bytes sent and the relative error.

    Raises:
        GraceError: A check failed. The message says which.

    Examples:
        >>> from grace_dl.check import check_method
        >>> check_method("topk:0.1").nothing_lost
        True
    """
    if isinstance(make_grace, str):
        from grace_dl.dist import grace_from_params

        make_grace = partial(grace_from_params, make_grace)
    cluster = Cluster(ranks)
    runs = cluster.run(lambda rank: _run(make_grace(), cluster, rank))
    grace, results = runs[0]
    lossless = all(map(_promises_to_lose_nothing, store_of(grace).all())) if lossless is None else lossless
    squared_error = squared_length = 0.0
    for name, (_, dtype) in _TENSORS.items():
        if not np.isfinite(results[name]).all():
            raise GraceError(
                f"The result for {name!r} is not finite, although every gradient was. Look for a division by zero or "
                "an overflow in compress and decompress."
            )
        for rank, run in enumerate(runs):
            if not np.array_equal(run.results[name], results[name]):
                raise GraceError(
                    f"Ranks 0 and {rank} got different results for {name!r}. What depends on a rank's own gradient "
                    "must go in the payload, not in ctx or on the compressor."
                )
        means = np.mean(
            [[_gradient(rank, step, name) for step in range(_STEPS)] for rank in range(ranks)], 0, np.float64
        )
        squared_error += np.sum((results[name] - means) ** 2)
        squared_length += np.sum(means**2)
        if lossless:
            held = np.mean([_held(run.grace, name, rank, ranks) for rank, run in enumerate(runs)], 0)
            lost = np.abs(means.sum(0) - results[name].sum(0) - held).max()
            if lost > 50 * np.finfo(dtype).eps * max(_STEPS, np.abs(held).max()) / (10 if dtype == FLOAT16 else 1):
                raise GraceError(
                    f"Up to {lost:.3g} of the gradients of {name!r} is neither in the results nor in the memory. The "
                    "memory must keep the compensated tensor minus what the payload decompresses to."
                )
    stats = grace.stats()
    return Report(stats["dense_bytes"], stats["sent_bytes"], float(np.sqrt(squared_error / squared_length)), lossless)

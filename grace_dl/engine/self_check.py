"""Compares a method's GPU kernels with the CPU's before it trusts them with gradients.

Each user's Triton compiles them anew for each GPU, and a miscompiled kernel would give wrong gradients in silence.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Dict

import numpy as np

from grace_dl.engine.plan import Plan
from grace_dl.engine.policy import Policy
from grace_dl.kernels.arrays import Array, on_host
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOAT32, INT32
from grace_dl.kernels.host import HOST
from grace_dl.methods.job import Job, Spec, State
from grace_dl.methods.memories import Feedback
from grace_dl.methods.method import Method
from grace_dl.methods.rounds import Gather, GatherVarying, Round
from grace_dl.methods.table import StateTable
from grace_dl.methods.topk import Entries, TopK

#: Two of a kernel's blocks with a ragged end, and less than one.
_SPECS = [Spec("matrix", (67, 63), FLOAT32, 0), Spec("vector", (37,), FLOAT32, 1)]
#: As a share of the largest value. The devices add up a tensor in different orders.
_TOLERANCE = 1e-4
_ANY_CODEC = TopK(0.1)
_verdicts: dict[Any, str] = {}
#: Runs kernels on a device, and names what they have written.
Trial = Callable[[Device], Dict[str, Array]]


def fault_of(method: Method, place: Any, make_device: Callable[[Any], Device]) -> str:
    """Why a method must not work on a GPU, or "". Its kernels are tried once in each process."""
    if method.users_scheme:
        if method.users_scheme.needs_host_because:
            return method.users_scheme.needs_host_because
        # Of our kernels it takes only the memory's, which top-k takes too.
        method = Method(_ANY_CODEC, method.feedback or Feedback(), "allgather", _ANY_CODEC.name, method.memory)
    assert method.codec and method.feedback
    # A setting's value may change at every step, but only one that is switched on brings in other kernels.
    switched_on = [name for part in (method.codec, method.feedback) for name, value in part.settings().items() if value]
    key = place, type(method.codec), type(method.feedback), method.route, *switched_on
    subject = f"{method.compressor} with {method.memory} and {method.route}"
    return _verdict(key, subject, partial(_one_step, method), _TOLERANCE, partial(make_device, place))


def fault_of_updates(method: Method, place: Any, make_device: Callable[[Any], Device]) -> str:
    """As `fault_of`, for a method that compresses updates."""
    is_sparse = isinstance(method.codec, Entries)
    return fault_of(method, place, make_device) or fault_of_outer_step(is_sparse, place, make_device)


def fault_of_outer_step(is_sparse: bool, place: Any, make_device: Callable[[Any], Device]) -> str:
    """No difference is allowed here, since the shared weights must be the same on all ranks."""
    trials = [_dense_outer_step, _sparse_outer_step] if is_sparse else [_dense_outer_step]
    faults = (_verdict((place, trial), "every", trial, 0, partial(make_device, place)) for trial in trials)
    return next(filter(None, faults), "")


def _verdict(key: Any, subject: str, trial: Trial, tolerance: float, make_gpu: Callable[[], Any]) -> str:
    if key not in _verdicts:
        # A workspace of its own, which a faulty kernel may leave in any state.
        gpu = make_gpu()
        difference = _difference(trial, tolerance, gpu)
        _verdicts[key] = difference and (
            f"The GPU kernels of {subject} failed their check against the CPU's ({difference}; please report this "
            f"message, from {gpu.describe()})"
        )
    return _verdicts[key]


def _difference(trial: Trial, tolerance: float, gpu: Any) -> str:
    expected = trial(HOST)
    try:
        found = {name: on_host(array) for name, array in trial(gpu).items()}
    except gpu.out_of_memory:
        raise
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    allowed = tolerance * max(np.nan_to_num(np.abs(values)).max() for values in expected.values())
    for name, values in expected.items():
        if not np.allclose(found[name], values, rtol=0, atol=allowed, equal_nan=True):
            return f"an error of {np.abs(found[name] - values).max():.3g} in the {name}"
    return ""


def _one_step(method: Method, device: Device) -> dict[str, Array]:
    """The results, and the state that it leaves."""
    # An alltoall's messages differ by rank, so an echo cannot stand for another's.
    ranks, generator, found = 1 if method.route == "alltoall" else 2, np.random.default_rng(0), {}
    state: State = defaultdict(StateTable)
    for bucket in Plan(_SPECS, Policy(method), device, 0, ranks).buckets:
        ((_, _, specs, spans, scheme),) = bucket.sections
        arrays = [device.adopt(0.02 * generator.standard_normal(spec.shape, np.float32)) for spec in specs]
        rounds = scheme.exchange(Job(specs, spans, arrays, arrays, state, steps=[0] * len(arrays), world=ranks))
        outcome = None
        with suppress(StopIteration):
            while True:
                outcome = _echo(rounds.send(outcome), device, ranks)
        found.update({f"result for the {spec.name}": each for spec, each in zip(specs, arrays)})
    found.update({f"{kind} for the {name}": each for kind, kept in state.items() for name, each in kept.items()})
    return found


def _echo(request: Round, device: Device, ranks: int) -> Any:
    """The outcome of a round in which the others add nothing to a sum, and send what this rank does."""
    if isinstance(request, GatherVarying):
        return [device.joiner().join(request.pieces)] * ranks
    return [request.words] * ranks if isinstance(request, Gather) else request[0]


def _random_arrays(device: Device, count: int) -> list[list[Array]]:
    """So many lists of flat tensors. In a part of each, all hold zeros, so that an outer step moves nothing there."""
    generator = np.random.default_rng(0)

    def draw(size: int) -> Array:
        return device.adopt(generator.standard_normal(size, np.float32) * (np.arange(size) % 23 > 9))

    return [[draw(spec.size) for spec in _SPECS] for _ in range(count)]


def _named(**lists: list[Array]) -> dict[str, Array]:
    return {f"{kind} for the {spec.name}": each for kind, arrays in lists.items() for spec, each in zip(_SPECS, arrays)}


def _dense_outer_step(device: Device) -> dict[str, Array]:
    weights, shared, means, momentum, drift = _random_arrays(device, 5)
    peaks = [device.zeros((1,), FLOAT32) for _ in _SPECS]
    device.kernels.subtract(weights, shared, drift, peaks)
    device.kernels.add_momentum(means, momentum, 0.9)
    device.kernels.outer_step(means, drift, weights, shared, 0.7, True)
    return _named(drift=drift, peak=peaks, momentum=momentum, weights=weights, shared=shared)


def _sparse_outer_step(device: Device) -> dict[str, Array]:
    """As the second of two ranks."""
    shared, *weights = _random_arrays(device, 3)
    peaks, values, positions = [device.zeros((1,), FLOAT32) for _ in _SPECS], [], []
    for own in weights:
        values.append([device.zeros((spec.size // 4,), FLOAT32) for spec in _SPECS])
        positions.append([device.zeros((spec.size // 4,), INT32) for spec in _SPECS])
        device.kernels.select_largest_drift(own, shared, positions[-1], values[-1], peaks)
    device.kernels.outer_step_at(values, positions, 1, weights[1], shared, 1.4, 0.8, 0.7)
    return _named(entries=values[1], weights=weights[1], shared=shared)

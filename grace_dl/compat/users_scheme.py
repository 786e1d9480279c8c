"""The schemes for parts that a user wrote. Their payloads still travel as one message a bucket."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, Generator, Optional, Sequence

import numpy as np

from grace_dl.compat import users_calls as calls
from grace_dl.compat.users_calls import Compressed
from grace_dl.engine.agreement import digest_of
from grace_dl.engine.lengths import announced, announcement
from grace_dl.errors import GraceError, SettingsError
from grace_dl.kernels.arrays import Array, on_host
from grace_dl.kernels.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, name_of
from grace_dl.kernels.host import HOST, as_float32, fill_with_nan, store_floats
from grace_dl.methods.base import Scheme
from grace_dl.methods.job import Job, Spec, split
from grace_dl.methods.powersgd import PowerSGD
from grace_dl.methods.rounds import Gather, GatherVarying, Round, Rounds, Sum, Trade
from grace_dl.methods.schemes.sliced import SLICE_RESIDUALS, slice_of, sliced_names
from grace_dl.state.store import StateStore
from grace_dl.transports.payloads import Payload, header_of, pack, unpack

#: Takes a tensor's index and its result, which is None if a rank's gradient was not finite.
Deliver = Callable[[int, Optional[Array]], None]


def transfer(store: StateStore, compressed: Sequence[Compressed], finite: Sequence[bool], deliver: Deliver) -> Rounds:
    payloads = [calls.arrays_of(store, each) for each in compressed]
    # The factors of one rank's iteration cannot be added to another's.
    if store.method.route == "allreduce" and not isinstance(store.method.codec, PowerSGD):
        yield from _add_up(store, compressed, payloads, finite, deliver)
        return
    message = pack([payload if good else None for payload, good in zip(payloads, finite)])
    gathered = [unpack(words, len(payloads)) for words in (yield GatherVarying([message]))]
    for index, own in enumerate(compressed):
        deliver(index, _combined(store, [each[index] for each in gathered], own))


def _combined(store: StateStore, payloads: Sequence[Payload], own: Compressed) -> Array | None:
    finite = [payload for payload in payloads if payload is not None]
    return calls.combine(store, finite, own) if len(finite) == len(payloads) else None


def _add_up(
    store: StateStore,
    compressed: Sequence[Compressed],
    payloads: list[list[np.ndarray]],
    finite: Sequence[bool],
    deliver: Deliver,
) -> Rounds:
    culprit = type(store.compressor).__name__
    layout = np.frombuffer(digest_of(header_of(payloads)), np.int32)
    answers = np.array((yield Gather(np.concatenate([layout, np.array(finite, np.int32)]))))
    if (answers[:, : len(layout)] != layout).any():
        raise SettingsError(
            f"allreduce cannot carry {culprit}: its payloads differ in size between ranks. Use Allgather."
        )
    ranks = len(answers) if calls.averages(store) else 1
    # Floats are divided first, or a sum of halves could overflow. Integers can only be divided once decompressed.
    exact = [any(array.dtype not in FLOATS for array in payload) for payload in payloads]
    sums = [[_share(array, 1 if whole else ranks) for array in payload] for payload, whole in zip(payloads, exact)]
    for kind in sorted({name_of(array.dtype) for payload in sums for array in payload}):
        arrays = [array for payload in sums for array in payload if name_of(array.dtype) == kind and array.size]
        if arrays:
            total = yield Sum(np.concatenate([array.ravel() for array in arrays]))
            for array, part in zip(arrays, split(total, [array.size for array in arrays])):
                array.ravel()[:] = part
    for index, own in enumerate(compressed):
        if exact[index] and not _is_linear(store, payloads[index], own):
            raise SettingsError(f"allreduce cannot carry {culprit}: its payloads cannot be added up. Use Allgather.")
        if answers[:, len(layout) + index].all():
            deliver(
                index, calls.divided(store, calls.decompress(store, sums[index], own), ranks if exact[index] else 1)
            )
        else:
            deliver(index, None)


def _share(array: np.ndarray, ranks: int) -> np.ndarray:
    share = np.array(array, order="C")
    if array.dtype in HALVES:
        store_floats(as_float32(array).ravel() / np.float32(ranks), share)
    elif ranks > 1:
        share /= ranks
    return share


def _is_linear(store: StateStore, payload: list[np.ndarray], own: Compressed) -> bool:
    """Whether a payload added to itself stands for twice as much, as it does not if it holds positions or codes."""
    once = calls.decompress(store, payload, own)
    try:
        doubled = [as_float32(array) * 2 if array.dtype in HALVES else array + array for array in payload]
        twice = calls.decompress(store, [np.asarray(array) for array in doubled], own)
    except Exception:
        return False
    return bool(np.allclose(on_host(twice), 2 * on_host(once), rtol=0.02, equal_nan=True))


class UsersScheme(Scheme):
    """Exchanges a bucket through a user's compressor or memory, one tensor at a time."""

    def __init__(self, needs_host_because: str) -> None:
        self.needs_host_because = needs_host_because

    def exchange(self, job: Job) -> Rounds:
        store, finite = job.store, []
        if store.method.feedback:
            yield from store.method.feedback.agree(job)

        def gradient(index: int) -> Array:
            values, is_finite = calls.unscaled(store, job.sources[index], job.device, job.scale)
            finite.append(is_finite)
            if job.limits:
                limit = np.ravel(on_host(job.limits[index]))[0] / job.scale
                store.ledger.limits.update(dict.fromkeys(self._names(job.specs[index], job.world), limit))
            # Users' code is spared what it may not survive. The flag alone makes the result NaN.
            return values if is_finite else job.device.zeros(values.shape, values.dtype)

        def deliver(index: int, result: Array | None) -> None:
            if result is None:
                store.forget(self._names(job.specs[index], job.world))
            (_write_on_host if job.device is HOST else _write_on_gpu)(job, result, job.targets[index])

        yield from self._rounds(store, job, gradient, finite, deliver)

    def _names(self, spec: Spec, world: int) -> list[str]:
        """Those under which the parts meet a tensor."""
        return [spec.name]

    def _rounds(
        self, store: StateStore, job: Job, gradient: Callable[[int], Array], finite: list[bool], deliver: Deliver
    ) -> Rounds:
        compressed = [
            calls.compress_with_memory(store, gradient(index), spec.name, like, calls.measuring(job.gauge, spec.name))
            for index, (spec, like) in enumerate(zip(job.specs, job.originals))
        ]
        yield from transfer(store, compressed, finite, deliver)


def _write_on_host(job: Job, result: np.ndarray | None, target: np.ndarray) -> None:
    if result is None:
        fill_with_nan(target)
    elif target.dtype in HALVES:
        store_floats(as_float32(np.asarray(result * job.scale)).ravel(), target)
    else:
        np.multiply(result.reshape(target.shape), job.scale, out=target, casting="same_kind")


def _write_on_gpu(job: Job, result: Array | None, target: Array) -> None:
    framework, gpu = job.store.framework, job.device
    result, factor = (gpu.zeros(target.shape, FLOAT32), np.nan) if result is None else (result, job.scale)
    values = framework.operand(result)
    if factor != 1:
        values *= factor
    if result.dtype == target.dtype == FLOAT64:
        gpu.divide([result], 1, [target])
    else:
        single = result if result.dtype == FLOAT32 else framework.working_copy(result, gpu, keeps_float64=False)
        gpu.store([single.ravel()], [target])


class UsersSlices(UsersScheme):
    """`alltoall`: the parts meet each slice, and the reduced slice, as a tensor with a name of its own."""

    def _names(self, spec: Spec, world: int) -> list[str]:
        return [*sliced_names(spec.name, world), spec.name]

    def _rounds(
        self, store: StateStore, job: Job, gradient: Callable[[int], Array], finite: list[bool], deliver: Deliver
    ) -> Rounds:
        slices = [self._compress_slices(store, job, index, gradient(index)) for index in range(len(job.specs))]

        def payload(index: int, owner: int) -> Payload:
            own = slices[index][owner]
            return None if not finite[index] else calls.arrays_of(store, own) if own else []

        messages = [pack([payload(index, owner) for index in range(len(slices))]) for owner in range(job.world)]
        arrived = [unpack(row, len(slices)) for row in (yield from _trade(messages))]
        reduced = [
            self._reduce(store, job, index, [each[index] for each in arrived], own[job.rank])
            for index, own in enumerate(slices)
        ]
        shared = [unpack(words, len(slices)) for words in (yield GatherVarying([pack(reduced)]))]
        for index, owned in enumerate(slices):
            finals = [each[index] for each in shared]
            if any(final is None for final in finals):
                deliver(index, None)
            else:
                pieces = [calls.decompress(store, final or [], own) for final, own in zip(finals, owned) if own]
                deliver(index, np.concatenate(pieces))

    def _compress_slices(self, store: StateStore, job: Job, index: int, values: np.ndarray) -> list[Compressed | None]:
        names = self._names(job.specs[index], job.world)
        store.ledger.sliced_among.add(job.world)
        for name in names[:-1]:
            store.ledger.enter(name, (), FLOAT32)
            store.ledger.steps[name] = job.steps[index]
        pieces = [values.ravel()[slice_of(values.size, owner, job.world)] for owner in range(job.world)]
        like, measure = job.originals[index], calls.measuring(job.gauge, names[-1])
        return [
            calls.compress_with_memory(store, piece, name, like, measure) if piece.size else None
            for piece, name in zip(pieces, names)
        ]

    def _reduce(
        self, store: StateStore, job: Job, index: int, payloads: list[Payload], own: Compressed | None
    ) -> Payload:
        if own is None:
            return None if any(payload is None for payload in payloads) else []
        mean = _combined(store, payloads, own)
        if mean is None:
            return None
        spec, residuals = job.specs[index], job.state[SLICE_RESIDUALS]
        if spec.name in residuals and residuals[spec.name].shape == mean.shape:
            mean += residuals[spec.name]
        tensor = store.framework.to_tensor(mean.copy(), own.like)
        again = calls.compress(store, tensor, self._names(spec, job.world)[-2], mean.shape)
        payload = calls.arrays_of(store, again)
        sent = calls.decompress(store, payload, again)
        if not np.allclose(sent, calls.decompress(store, payload, own), rtol=0, atol=0, equal_nan=True):
            raise GraceError(
                f"alltoall cannot carry {type(store.compressor).__name__}: its ctx changes from call to call, and "
                "only the payload reaches the other ranks. Use Allgather."
            )
        if store.method.feedback is None or store.method.feedback.keeps:
            residuals[spec.name] = as_float32(mean - sent)
        return payload


def _trade(messages: list[np.ndarray]) -> Generator[Round, Any, np.ndarray]:
    longest = max(announced((yield Gather(announcement(max(map(len, messages)))))))
    return (yield Trade(np.stack([np.pad(message, (0, longest - len(message))) for message in messages])))


@lru_cache(maxsize=None)
def users_scheme(route: str, calls_a_builtin_compressor: bool) -> UsersScheme:
    """They keep nothing, so equal methods may share one."""
    if route == "alltoall":
        return UsersSlices("With alltoall, a compressor or memory with methods of your own runs on the CPU")
    mixed = "A built-in compressor runs on the CPU if you subclass it or pair it with a memory of your own"
    return UsersScheme(mixed if calls_a_builtin_compressor else "")

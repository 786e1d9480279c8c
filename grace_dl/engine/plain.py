"""The schemes for parts that a user wrote. Their payloads still travel as one message a bucket."""

from __future__ import annotations

from typing import Any, Callable, Generator, Optional, Sequence

import numpy as np

from grace_dl.engine import plain_calls as calls
from grace_dl.engine.agreement import digest_of
from grace_dl.engine.builtin import as_float32
from grace_dl.engine.lengths import announced, announcement
from grace_dl.engine.pairing import Pairing
from grace_dl.engine.payloads import Payload, header_of, pack, unpack
from grace_dl.engine.plain_calls import Compressed
from grace_dl.errors import GraceError, SettingsError
from grace_dl.kernels.dtypes import FLOAT32, FLOATS, HALVES, name_of
from grace_dl.kernels.host import fill_with_nan, store_floats
from grace_dl.methods.base import Scheme
from grace_dl.methods.job import Job, Spec, split
from grace_dl.methods.powersgd import PowerSGD
from grace_dl.methods.rounds import Gather, GatherVarying, Round, Rounds, Sum, Trade
from grace_dl.methods.schemes.sliced import SLICE_RESIDUALS, slice_name, slice_of

#: Takes a tensor's index and its result, which is None if a rank's gradient was not finite.
Deliver = Callable[[int, Optional[np.ndarray]], None]


def transfer(
    pairing: Pairing, route: str, compressed: Sequence[Compressed], finite: Sequence[bool], deliver: Deliver
) -> Rounds:
    payloads = [calls.arrays_of(pairing, each) for each in compressed]
    # The factors of one rank's iteration cannot be added to another's.
    if route == "allreduce" and not isinstance(pairing.codec, PowerSGD):
        yield from _add_up(pairing, compressed, payloads, finite, deliver)
        return
    message = pack([payload if good else None for payload, good in zip(payloads, finite)])
    gathered = [unpack(words, len(payloads)) for words in (yield GatherVarying([message]))]
    for index, own in enumerate(compressed):
        deliver(index, _combined(pairing, [each[index] for each in gathered], own))


def _combined(pairing: Pairing, payloads: Sequence[Payload], own: Compressed) -> np.ndarray | None:
    finite = [payload for payload in payloads if payload is not None]
    return calls.combine(pairing, finite, own) if len(finite) == len(payloads) else None


def _add_up(
    pairing: Pairing,
    compressed: Sequence[Compressed],
    payloads: list[list[np.ndarray]],
    finite: Sequence[bool],
    deliver: Deliver,
) -> Rounds:
    culprit = type(pairing.compressor).__name__
    layout = np.frombuffer(digest_of(header_of(payloads)), np.int32)
    answers = np.array((yield Gather(np.concatenate([layout, np.array(finite, np.int32)]))))
    if (answers[:, : len(layout)] != layout).any():
        raise SettingsError(
            f"allreduce cannot carry {culprit}: its payloads differ in size between ranks. Use Allgather."
        )
    ranks = len(answers) if calls.averages(pairing) else 1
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
        if exact[index] and not _is_linear(pairing, payloads[index], own):
            raise SettingsError(f"allreduce cannot carry {culprit}: its payloads cannot be added up. Use Allgather.")
        if answers[:, len(layout) + index].all():
            deliver(index, calls.decompress(pairing, sums[index], own) / (ranks if exact[index] else 1))
        else:
            deliver(index, None)


def _share(array: np.ndarray, ranks: int) -> np.ndarray:
    share = np.array(array, order="C")
    if array.dtype in HALVES:
        store_floats(as_float32(array).ravel() / np.float32(ranks), share)
    elif ranks > 1:
        share /= ranks
    return share


def _is_linear(pairing: Pairing, payload: list[np.ndarray], own: Compressed) -> bool:
    """Whether a payload added to itself stands for twice as much, as it does not if it holds positions or codes."""
    once = calls.decompress(pairing, payload, own)
    try:
        doubled = [as_float32(array) * 2 if array.dtype in HALVES else array + array for array in payload]
        twice = calls.decompress(pairing, [np.asarray(array) for array in doubled], own)
    except Exception:
        return False
    return bool(np.allclose(twice, 2 * once, rtol=0.02, equal_nan=True))


class Plain(Scheme):
    """`pairing` gives the step's own, as a plan outlives it."""

    def __init__(self, pairing: Callable[[], Pairing], route: str) -> None:
        self._pairing, self._route = pairing, route

    def exchange(self, job: Job) -> Rounds:
        pairing = self._pairing()
        if pairing.feedback:
            yield from pairing.feedback.agree(job)
        finite: list[bool] = []

        def gradient(index: int) -> np.ndarray:
            values = calls.working_copy(job.sources[index])
            values /= job.scale
            finite.append(bool(np.isfinite(values).all()))
            if job.limits:
                pairing.ledger.limits.update(
                    dict.fromkeys(self.names(job.specs[index], job.world), job.limits[index] / job.scale)
                )
            # Users' code is spared what it may not survive. The flag alone spoils the result.
            return values if finite[-1] else np.zeros_like(values)

        def deliver(index: int, result: np.ndarray | None) -> None:
            target = job.targets[index]
            if result is None:
                fill_with_nan(target)
                pairing.forget(self.names(job.specs[index], job.world))
            elif target.dtype in HALVES:
                store_floats(as_float32(np.asarray(result * job.scale)).ravel(), target)
            else:
                np.multiply(result.reshape(target.shape), job.scale, out=target, casting="same_kind")

        yield from self._rounds(pairing, job, gradient, finite, deliver)

    @staticmethod
    def names(spec: Spec, world: int) -> list[str]:
        """Those under which the parts meet a tensor."""
        return [spec.name]

    def _rounds(
        self, pairing: Pairing, job: Job, gradient: Callable[[int], np.ndarray], finite: list[bool], deliver: Deliver
    ) -> Rounds:
        compressed = [
            calls.compress_with_memory(pairing, gradient(index), spec.name, like)
            for index, (spec, like) in enumerate(zip(job.specs, job.originals))
        ]
        yield from transfer(pairing, self._route, compressed, finite, deliver)


class PlainSliced(Plain):
    """`alltoall`: the parts meet each slice, and the reduced slice, as a tensor with a name of its own."""

    @staticmethod
    def names(spec: Spec, world: int) -> list[str]:
        return [*(slice_name(spec.name, owner, world) for owner in range(world)), f"{spec.name}[reduced]", spec.name]

    def _rounds(
        self, pairing: Pairing, job: Job, gradient: Callable[[int], np.ndarray], finite: list[bool], deliver: Deliver
    ) -> Rounds:
        slices = [self._compress_slices(pairing, job, index, gradient(index)) for index in range(len(job.specs))]

        def payload(index: int, owner: int) -> Payload:
            own = slices[index][owner]
            return None if not finite[index] else calls.arrays_of(pairing, own) if own else []

        messages = [pack([payload(index, owner) for index in range(len(slices))]) for owner in range(job.world)]
        arrived = [unpack(row, len(slices)) for row in (yield from _trade(messages))]
        reduced = [
            self._reduce(pairing, job, index, [each[index] for each in arrived], own[job.rank])
            for index, own in enumerate(slices)
        ]
        shared = [unpack(words, len(slices)) for words in (yield GatherVarying([pack(reduced)]))]
        for index, owned in enumerate(slices):
            finals = [each[index] for each in shared]
            if any(final is None for final in finals):
                deliver(index, None)
            else:
                pieces = [calls.decompress(pairing, final or [], own) for final, own in zip(finals, owned) if own]
                deliver(index, np.concatenate(pieces))

    def _compress_slices(self, pairing: Pairing, job: Job, index: int, values: np.ndarray) -> list[Compressed | None]:
        names = self.names(job.specs[index], job.world)
        pairing.ledger.sliced_among.add(job.world)
        for name in names[:-1]:
            pairing.ledger.enter(name, (), FLOAT32)
            pairing.ledger.steps[name] = job.steps[index]
        pieces = [values.ravel()[slice_of(values.size, owner, job.world)] for owner in range(job.world)]
        like = job.originals[index]
        return [
            calls.compress_with_memory(pairing, piece, name, like) if piece.size else None
            for piece, name in zip(pieces, names)
        ]

    def _reduce(
        self, pairing: Pairing, job: Job, index: int, payloads: list[Payload], own: Compressed | None
    ) -> Payload:
        if own is None:
            return None if any(payload is None for payload in payloads) else []
        mean = _combined(pairing, payloads, own)
        if mean is None:
            return None
        spec, residuals = job.specs[index], job.state[SLICE_RESIDUALS]
        if spec.name in residuals and residuals[spec.name].shape == mean.shape:
            mean += residuals[spec.name]
        tensor = pairing.framework.to_tensor(mean.copy(), own.like)
        again = calls.compress(pairing, tensor, self.names(spec, job.world)[-2], mean.shape)
        payload = calls.arrays_of(pairing, again)
        sent = calls.decompress(pairing, payload, again)
        if not np.allclose(sent, calls.decompress(pairing, payload, own), rtol=0, atol=0, equal_nan=True):
            raise GraceError(
                f"alltoall cannot carry {type(pairing.compressor).__name__}: its ctx changes from call to call, and "
                "only the payload reaches the other ranks. Use Allgather."
            )
        if pairing.feedback is None or pairing.feedback.keeps:
            residuals[spec.name] = as_float32(mean - sent)
        return payload


def _trade(messages: list[np.ndarray]) -> Generator[Round, Any, np.ndarray]:
    longest = max(announced((yield Gather(announcement(max(map(len, messages)))))))
    return (yield Trade(np.stack([np.pad(message, (0, longest - len(message))) for message in messages])))

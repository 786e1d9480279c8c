"""How ranks make sure that they run the same exchange, and say how they differ if not."""

from __future__ import annotations

import json
from hashlib import blake2b
from string import digits
from typing import Any, Iterator, Sequence

import numpy as np

from grace_dl.engine.channel import Channel
from grace_dl.errors import DisagreementError, GraceError, TransportError
from grace_dl.kernels.dtypes import name_of
from grace_dl.methods.job import Spec
from grace_dl.methods.rounds import Gather, GatherVarying

_MOST_DIFFERENCES = 5
_DAMAGED = (
    "A rank's message cannot be read: it was damaged on the way, or that rank makes other calls than this one. Check "
    "that all ranks make the same calls in the same order, and restart the job."
)


def digest_of(value: Any) -> bytes:
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def describe_tensors(specs: Sequence[Spec]) -> list[list[Any]]:
    return [[spec.name, list(spec.shape), name_of(spec.dtype), spec.number] for spec in specs]


def gather_values(channel: Channel, name: str, value: Any, what: str, timeout: float) -> list[Any]:
    """Every rank's value, which JSON must be able to hold."""
    text = json.dumps(value).encode()
    words = np.frombuffer(text + b" " * (-len(text) % 4), np.int32).copy()
    gathered = channel.start(what, channel.carry(name, GatherVarying([words]))).complete(timeout)
    try:
        return [json.loads(each.tobytes()) for each in gathered]
    except (ValueError, RecursionError):
        raise TransportError(_DAMAGED) from None


class Check:
    """A gather of 16 bytes, ahead of every step: a payload of an unexpected size would abort or hang the transport.

    `digest` stands for all of the description but its counts of steps.
    """

    def __init__(self, channel: Channel, name: str, description: dict[str, Any], digest: bytes) -> None:
        self._channel, self._name, self._description = channel, name, description
        steps = np.array(description["steps"], np.int64).tobytes()
        words = np.frombuffer(blake2b(digest + steps, digest_size=16).digest(), np.int32)
        self._task = channel.start("the check that the ranks agree", channel.carry(name, Gather(words.copy())))
        self._agreed: bool | None = None

    def passed(self, timeout: float, wait: bool = True) -> bool:
        """False also if the answer has not come and is not to be waited for."""
        if self._agreed is None and (wait or self._task.can_advance()):
            self._agreed = len({digest.tobytes() for digest in self._task.complete(timeout)}) == 1
        return bool(self._agreed)

    def passes_within(self, seconds: float, timeout: float) -> bool:
        """Running out of `seconds` is no failure."""
        return self._task.can_advance(seconds) and self.passed(timeout)

    def require(self, timeout: float) -> list[Any]:
        """Raises if the ranks differ in more than their descriptions' "note". Returns the notes, or one for all."""
        if self.passed(timeout):
            return [self._description.get("note")]
        what = "finding out how the ranks differ"
        descriptions = gather_values(self._channel, f"{self._name}.details", self._description, what, timeout)
        notes = [each.pop("note") for each in descriptions if isinstance(each, dict) and "note" in each]
        if len(notes) < len(descriptions) or any(each != descriptions[0] for each in descriptions):
            raise DisagreementError(explain(descriptions))
        return notes


def complain(channel: Channel, name: str, specs: Sequence[Spec], complaint: GraceError, timeout: float) -> None:
    """Takes part in a step's check with no plan, so that the other ranks hear why instead of waiting."""
    description = {"settings": {}, "tensors": describe_tensors(specs), "steps": [], "complaint": str(complaint)}
    Check(channel, name, description, digest_of(description)).require(timeout)


def _by_rank(values: Sequence[Any]) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(str(rank))
    return ", ".join(f"{value} on rank{'s' * (len(each) > 1)} {', '.join(each)}" for value, each in ranks.items())


def _facts(description: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from description["settings"].items()
    tensors = description["tensors"]
    for name, shape, dtype, _ in tensors:
        yield f"the tensor {name!r}", f"{dtype} of shape {tuple(shape)}"
    for (name, _, _, number), steps in zip(tensors, description["steps"]):
        yield f"the number of steps that {name!r} has taken", steps
        yield f"the place of {name!r} among the tensors", number
    yield "the order of the tensors", digest_of([name for name, *_ in tensors]).hex()[:6]


def explain(descriptions: Sequence[dict[str, Any]]) -> str:
    """Names what differs between the ranks' descriptions, and what kept a rank from making a plan."""
    try:
        complaints = [each.get("complaint") for each in descriptions]
        facts = [dict(_facts(description)) for description in descriptions]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise TransportError(_DAMAGED) from None
    found = [f"rank {rank} says: {complaint}" for rank, complaint in enumerate(complaints) if complaint]
    calls = [each.get("the call") for each in facts]
    if None not in calls and len({str(call).rstrip(digits) for call in calls}) > 1:
        # The other differences follow from this one.
        return (
            f"The ranks disagree: the call is {_by_rank(calls)}. Every rank must take the same number of steps, make "
            "the same calls, and resume from the same checkpoint."
        )
    for subject in dict.fromkeys(subject for each in facts for subject in each):
        values = [each.get(subject, "absent") for each in facts]
        follows_from_another = "absent" in values and not subject.startswith("the tensor")
        if any(value != values[0] for value in values) and not follows_from_another:
            found.append(f"{subject} is {_by_rank(values)}")
    more = f"; and {len(found) - _MOST_DIFFERENCES} more" if len(found) > _MOST_DIFFERENCES else ""
    return (
        f"The ranks disagree: {'; '.join(found[:_MOST_DIFFERENCES])}{more}. "
        "Give every rank the same grace_dl, settings, model and checkpoint, and change them in the same step."
    )

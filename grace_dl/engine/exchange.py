"""One step of one group of tensors: the check that the ranks agree, then each bucket's rounds."""

from __future__ import annotations

from contextlib import suppress
from hashlib import blake2b
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from grace_dl.engine.agreement import digest_of, explain, from_words, to_words
from grace_dl.engine.giving_up import SharedTask
from grace_dl.engine.plan import Bucket, Plan
from grace_dl.engine.routes import Router, Task
from grace_dl.errors import DisagreementError, GraceError
from grace_dl.methods.job import Job
from grace_dl.methods.rounds import Gather, GatherVarying

_SECONDS_TO_DRAIN = 2.0


def gather_values(router: Router, name: str, value: Any, what: str, timeout: float) -> list[Any]:
    """Every rank's value, which JSON must be able to hold."""
    gathering = SharedTask(what, router.carry(name, GatherVarying([to_words(value)])), router.transport)
    return [from_words(words) for words in gathering.complete(timeout)]


class Check:
    """A gather of 16 bytes, ahead of every step: a payload of an unexpected size would abort or hang the transport."""

    def __init__(self, router: Router, name: str, description: dict[str, Any], digest: bytes | None = None) -> None:
        self._router, self._name, self._description = router, name, description
        steps = np.array(description["steps"], np.int64).tobytes()
        words = np.frombuffer(blake2b((digest or digest_of(description)) + steps, digest_size=16).digest(), np.int32)
        gathering = router.carry(name, Gather(words.copy()))
        self._task = SharedTask("the check that the ranks agree", gathering, router.transport)
        self._agreed: bool | None = None

    def passed(self, timeout: float, wait: bool = True) -> bool:
        """False also if the answer has not come and is not to be waited for."""
        if self._agreed is None and (wait or self._task.can_advance()):
            self._agreed = len({digest.tobytes() for digest in self._task.complete(timeout)}) == 1
        return bool(self._agreed)

    def passes_within(self, seconds: float, timeout: float) -> bool:
        """Running out of `seconds` is no failure."""
        return self._task.can_advance(seconds) and self.passed(timeout)

    def require(self, timeout: float) -> None:
        if not self.passed(timeout):
            what = "finding out how the ranks differ"
            descriptions = gather_values(self._router, f"{self._name}.details", self._description, what, timeout)
            raise DisagreementError(explain(descriptions))


class Exchange:
    """No state is touched until the check has passed, so ranks that disagree lose nothing."""

    def __init__(
        self,
        plan: Plan,
        router: Router,
        name: str,
        check: Check,
        make_job: Callable[[Bucket, Sequence[Any]], Job],
        timeout: float,
    ) -> None:
        self.plan, self.check = plan, check
        self._router, self._name, self._make_job, self._timeout = router, name, make_job, timeout
        self.entries: dict[int, Any] = {}
        self._awaited = [len(bucket.members) for bucket in plan.buckets]
        self._full: list[int] = []
        self._tasks: dict[int, Task] = {}
        self.touched_state = False

    def add(self, entries: Mapping[int, Any], per_bucket: Mapping[int, int] | None = None) -> bool:
        """Takes entries by their tensors' indices. Says whether full buckets are waiting to start."""
        if not self.entries.keys().isdisjoint(entries):
            name = self.plan.specs[min(self.entries.keys() & entries)].name
            raise GraceError(f"{name!r} was sent again before its result had been received.")
        self.entries.update(entries)
        for bucket, count in (per_bucket or self.plan.count_by_bucket(entries)).items():
            self._awaited[bucket] -= count
            if not self._awaited[bucket]:
                self._full.append(bucket)
        return bool(self._full)

    def start_what_is_ready(self) -> None:
        ordered = self._router.transport.ordered
        while self._full:
            index = len(self._tasks) if ordered else self._full[0]
            # Where collectives are matched by order, they must start at the same point of the program on every rank,
            # whatever else shares the transport. So there the check is waited for.
            if index not in self._full or not self.check.passed(self._timeout, wait=ordered):
                return
            self._full.remove(index)
            bucket = self.plan.buckets[index]
            job = self._make_job(bucket, list(map(self.entries.get, bucket.members)))
            self.touched_state = True
            steps = self._router.run(f"{self._name}.{index}", bucket.scheme.exchange(job), bucket.route)
            self._tasks[index] = SharedTask(f"the exchange of {bucket.specs[0].name!r}", steps, self._router.transport)

    def start_the_rest(self) -> list[Task]:
        """All its tasks, in an order that every rank shares."""
        self.check.require(self._timeout)
        self.start_what_is_ready()
        return [self._tasks[index] for index in sorted(self._tasks)]

    def require_complete(self) -> None:
        if len(self.entries) < len(self.plan.specs):
            missing = [spec.name for index, spec in enumerate(self.plan.specs) if index not in self.entries]
            raise GraceError(
                f"A result was asked for before {len(missing)} registered tensors had been sent, such as "
                f"{missing[0]!r}. Send every one in each step, zeros where it has no gradient."
            )

    def abandon(self) -> None:
        for task in self._tasks.values():
            with suppress(GraceError):
                task.abandon(_SECONDS_TO_DRAIN / len(self._tasks))


def complete(tasks: list[Task], timeout: float) -> None:
    """Advances them in turns, so that one's local work hides another's next round."""
    while tasks:
        tasks = [task for task in tasks if not task.finished]
        for task in tasks:
            task.advance(timeout)

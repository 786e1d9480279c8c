"""On a GPU, Python takes longer to prepare a bucket's launches than the kernels take. So it prepares them once."""

from __future__ import annotations

from itertools import repeat
from operator import attrgetter
from typing import Any

from grace_dl.errors import TransportError
from grace_dl.kernels.arrays import ABSENT
from grace_dl.kernels.dtypes import INT32
from grace_dl.methods.base import Scheme
from grace_dl.methods.job import Arrays, Job
from grace_dl.methods.rounds import Round, Rounds
from grace_dl.methods.schemes.message import WRONG_LENGTH

_whereabouts, _name = attrgetter("address", "shape", "dtype", "strides"), attrgetter("name")


class Replayed(Scheme):
    """Records a steady scheme's step once its arrays lie where they did a step before, and replays it while they do."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._last_inputs: Any = None
        self._recording: Any = None
        #: The recorded step's rounds, each with the arrays in which its outcome lay.
        self._rounds: list[tuple[Round, Arrays]] = []

    def sent_bytes(self) -> list[int] | None:
        return self.scheme.sent_bytes()

    def exchange(self, job: Job) -> Rounds:
        arrays = _borrowed(job)
        inputs = job.scale, job.rule, list(map(_whereabouts, arrays))
        if inputs != self._last_inputs or job.gauge:
            self._last_inputs, self._recording, self._rounds = inputs, None, []
            return self.scheme.exchange(job)
        return self._replay(job) if self._recording else self._record(job, arrays)

    def _record(self, job: Job, borrowed: Arrays) -> Rounds:
        gpu: Any = job.device
        recording, steps, rounds, outcome = gpu.new_recording(), self.scheme.exchange(job), [], None
        while True:
            try:
                with recording.next_stretch():
                    request = steps.send(outcome)
            except StopIteration:
                break
            outcome = yield request
            rounds.append((request, _as_list(outcome)))
        if recording.finish(borrowed):
            self._recording, self._rounds = recording, rounds

    def _replay(self, job: Job) -> Rounds:
        recording = self._recording
        recording.renew_keys(job.keys)
        recording.replay(0)
        for stretch, (request, expected) in enumerate(self._rounds, 1):
            arrived = _as_list((yield request))
            if arrived != expected:
                _move(job.device, arrived, expected)
            recording.replay(stretch)


def _borrowed(job: Job) -> Arrays:
    """The arrays that are not the scheme's own, and so may lie elsewhere in the next step."""
    arrays = job.sources + job.targets
    for store in job.state.values():
        arrays += map(dict.get, repeat(store), map(_name, job.specs), repeat(ABSENT))
    return arrays


def _as_list(outcome: Any) -> Arrays:
    return outcome if type(outcome) is list else [outcome]


def _move(gpu: Any, arrived: Arrays, expected: Arrays) -> None:
    """Some transports deliver into new memory at every step."""
    if [each.nbytes for each in arrived] != [each.nbytes for each in expected]:
        raise TransportError(WRONG_LENGTH)
    moved = [(new.view(INT32), old.view(INT32)) for new, old in zip(arrived, expected) if new.address != old.address]
    if moved:
        gpu.copy(*map(list, zip(*moved)))

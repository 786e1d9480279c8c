"""Exchanges a bucket's updates through a user's compressor, one tensor at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from grace_dl.compat import users_calls as calls
from grace_dl.kernels.host import as_float32
from grace_dl.methods.job import Arrays, Job
from grace_dl.methods.rounds import GatherVarying, Round
from grace_dl.transports.payloads import pack, unpack
from grace_dl.updates.schemes import UpdateScheme


class UsersUpdates(UpdateScheme):
    def encode(self, job: Job) -> Round:
        self._compressed = []
        for index, (spec, like) in enumerate(zip(job.specs, job.originals)):
            (drift,) = self.drift(job, slice(index, index + 1), [np.empty(1, np.float32)]).values
            tensor = job.store.framework.to_tensor(drift.reshape(spec.shape).copy(), like)
            self._compressed.append(calls.compress(job.store, tensor, spec.name, spec.shape))
            if job.gauge:
                own = self._compressed[-1]
                job.gauge.add(spec.name, drift, calls.decompress(job.store, calls.arrays_of(job.store, own), own))
        return GatherVarying([pack([calls.arrays_of(job.store, each) for each in self._compressed])])

    def take(self, job: Job, outcome: Any) -> None:
        self._by_tensor = list(zip(*(unpack(words, len(job.specs)) for words in outcome)))

    def decode(self, job: Job, span: slice) -> tuple[Arrays, Arrays]:
        tensors = list(zip(self._by_tensor[span], self._compressed[span]))
        means = [calls.combine(job.store, payloads, own) for payloads, own in tensors]
        sent = [calls.decompress(job.store, payloads[job.rank], own) for payloads, own in tensors]
        return [as_float32(each).ravel() for each in means], [as_float32(each).ravel() for each in sent]

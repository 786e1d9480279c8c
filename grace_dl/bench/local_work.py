"""Times one rank's own work: compensate, encode, update, and decode two payloads."""

from __future__ import annotations

import tracemalloc
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from grace_dl.bench.floor import Workload
from grace_dl.bench.turns import progress
from grace_dl.dist import grace_from_params
from grace_dl.transports.base import Done, Pending, Transport


class _Recording(Transport):
    """One of two ranks with no network. The other's messages are those that `heard` holds, or else its own."""

    name = "benchmark's transport"
    summable = Transport.summable | {"bfloat16"}
    rank, size = 0, 2

    def __init__(self, heard: dict[str, np.ndarray]) -> None:
        self._heard, self.scope = heard, object()
        self.said: dict[str, np.ndarray] = {}
        self._joined: dict[str, np.ndarray] = {}

    def sum(self, name: str, buffer: np.ndarray) -> Pending:
        return Done(buffer)

    def gather(self, name: str, words: np.ndarray) -> Pending:
        self.said[name] = words
        other = words if name.endswith("check.gather") else self._heard.get(name, words)
        length = len(words) + len(other)
        if len(self._joined.get(name, ())) < length:
            self._joined[name] = np.empty(length, np.int32)
        return Done(np.concatenate([words, other], out=self._joined[name][:length]))


def exchange_of(spec: str, transport: Transport, gradients: list[torch.Tensor]) -> tuple[Any, Callable[[], None]]:
    grace, named = grace_from_params(spec), [(str(index), gradient) for index, gradient in enumerate(gradients)]
    grace.bind(transport)
    grace.register(named)

    def step() -> None:
        for sent in [grace.send_step(gradient, name) for name, gradient in reversed(named)]:
            grace.receive_step(*sent)

    return grace, step


class Prepared(NamedTuple):
    grace: Any
    step: Callable[[], None]
    #: What stays allocated after the first step, and the most that was during it.
    held_bytes: int
    peak_bytes: int


def prepare(spec: str, workload: Workload) -> Prepared:
    other = _Recording({})
    workload.refill()
    exchange_of(spec, other, workload.gradients)[1]()
    workload.refill()
    tracemalloc.start()
    grace, step = exchange_of(spec, _Recording(other.said), workload.gradients)
    step()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Prepared(grace, step, held, peak)


def _measure(spec: str, workload: Workload, steps: int) -> dict[str, Any]:
    grace, step, held, _ = prepare(spec, workload)
    times, stats = workload.measure(step, steps), grace.stats()
    return {
        "method": spec,
        **times,
        "saving": stats["dense_bytes"] / stats["sent_bytes"],
        "held": held / workload.bytes,
    }


def measure(methods: list[str], steps: int, threads: int) -> list[dict[str, Any]]:
    torch.set_num_threads(threads)
    workload, rows = Workload(0), []
    for number, spec in enumerate(methods, 1):
        progress(f"[{number}/{len(methods)}] {spec}")
        rows.append(_measure(spec, workload, steps))
    return rows

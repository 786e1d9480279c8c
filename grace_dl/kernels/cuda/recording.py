"""Launches that were recorded in one step, to be started again in later ones with no Python for each tensor."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import chain
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from grace_dl.kernels.arrays import DeviceArray, split
from grace_dl.kernels.cuda import launcher
from grace_dl.kernels.cuda.tables import Keys, contents_of


class Recording:
    """It comes in stretches, between which the caller communicates. Its tables lie in a buffer of its own."""

    def __init__(self, gpu: launcher.Launcher) -> None:
        self._gpu = gpu
        self._logs: list[list[Any]] = []
        self._stretches: list[list[tuple[Any, int, list[Any]]]] = []
        self._key_requests: list[Any] = []

    @contextmanager
    def next_stretch(self) -> Iterator[None]:
        """Records what is launched meanwhile, which runs as usual."""
        self._logs.append([])
        self._gpu.log = self._logs[-1]
        try:
            yield
        finally:
            self._gpu.log = None

    def finish(self, borrowed: Sequence[DeviceArray]) -> bool:
        """False if it cannot be replayed, as when it allocated. It keeps all its memory alive but the borrowed."""
        logs, self._logs = self._logs, []
        launches = list(chain.from_iterable(logs))
        if None in launches:
            return False
        tables = [table for launch in launches for table in launch.tables.values()]
        keys = {table: table.request for table in tables if type(table) is Keys}
        contents = contents_of([*keys, *tables])
        lengths = [len(each) for each in contents.values()]
        try:
            self._tables = self._gpu.empty((sum(lengths),), np.int64)
        except torch.cuda.OutOfMemoryError:
            return False
        self._gpu.write(np.concatenate(list(contents.values())), self._tables)
        self._keys, self._key_requests = self._tables[: sum(map(len, keys))], list(keys.values())
        parts = dict(zip(contents, split(self._tables, lengths)))
        for launch in launches:
            for index, table in launch.tables.items():
                launch.values[index] = parts[table].address
        self._stretches = [[(each.kernel, each.programs, each.values) for each in log] for log in logs]
        not_ours = {id(array.owner) for array in borrowed}
        self._memory = {id(each.owner): each.owner for each in _arrays_of(launches) if id(each.owner) not in not_ours}
        return True

    def renew_keys(self, draw: Callable[..., Sequence[int]]) -> None:
        if self._key_requests:
            keys = [key for request in self._key_requests for key in draw(*request)]
            self._gpu.write(np.array(keys, np.int64), self._keys)

    def replay(self, stretch: int) -> None:
        self._gpu.follow_stream()
        for kernel, programs, values in self._stretches[stretch]:
            launcher.start(kernel, programs, values, self._gpu.place)


def _arrays_of(launches: Sequence[launcher.Launch]) -> Iterator[DeviceArray]:
    for argument in chain.from_iterable(launch.arguments for launch in launches):
        if type(argument) is list:
            yield from argument
        elif type(argument) is DeviceArray:
            yield argument

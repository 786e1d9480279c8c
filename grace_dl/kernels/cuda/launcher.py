"""Starts kernels on lists of arrays, and keeps the device memory that they need: tables, constants and scratch."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Hashable, NamedTuple, Sequence

import numpy as np
import torch

from grace_dl.kernels.arrays import DeviceArray, split
from grace_dl.kernels.cuda.jit import OPTIONS
from grace_dl.kernels.cuda.reductions import SLOTS
from grace_dl.kernels.cuda.streams import Streams
from grace_dl.kernels.cuda.tables import Fixed, Grid, contents_of, grid_over
from grace_dl.kernels.dtypes import INT32
from grace_dl.kernels.torch_arrays import TORCH_TYPES, device_array, tensor_of, upload

_TABLE_WORDS = 1 << 19
_MOST_TABLES = 1 << 13
_extent = attrgetter("extent")
_compiled: dict[tuple[int, torch.device], Any] = {}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    #: As `run` got them, and as the kernel did.
    arguments: tuple[Any, ...]
    values: list[Any]
    #: By the index of the argument that points to each.
    tables: dict[int, Hashable]


def start(kernel: Any, programs: int, arguments: list[Any], place: torch.device) -> None:
    """A kernel has one compiled form, so after the first launch Triton need not look for it by the arguments."""
    if place.index != torch.cuda.current_device():
        with torch.cuda.device(place):
            start(kernel, programs, arguments, place)
    elif (id(kernel), place) in _compiled:
        _compiled[id(kernel), place][programs, 1, 1](*arguments)
    else:
        _compiled[id(kernel), place] = kernel[(programs,)](*arguments, **OPTIONS)


class Launcher:
    """Serves one grace object, and so one thread at a time."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._streams = Streams(place) if place.type == "cuda" else None
        #: While it is a list, launches are added to it, and a None for whatever else is done on the device.
        self.log: list[Launch | None] | None = None
        self._scratch: dict[str, DeviceArray] = {}
        self._constants: dict[Hashable, DeviceArray] = {}
        self._tables: dict[Hashable, int] = {}
        self._arena, self._used = self.empty((_TABLE_WORDS,), np.int64), 0

    def follow_stream(self) -> None:
        if self._streams:
            self._streams.follow()

    def _before_other_work(self) -> None:
        self.follow_stream()
        if self.log is not None:
            self.log.append(None)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        self._before_other_work()
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            tensor = torch.empty(shape, dtype=TORCH_TYPES[np.dtype(dtype)], device=self.place)
        if self._streams:
            self._streams.protect(tensor)
        return device_array(tensor, self.place)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = self.empty(shape, dtype)
        tensor_of(array).zero_()
        return array

    def write(self, values: np.ndarray, out: DeviceArray) -> None:
        self._before_other_work()
        upload(values, out)

    def scratch(self, purpose: str, lengths: Sequence[int], dtype: Any = np.float32) -> list[DeviceArray]:
        """Uninitialised arrays, valid until the same purpose is asked for again."""
        words = -(-sum(lengths) * np.dtype(dtype).itemsize // 8)
        buffer = self._scratch.get(purpose)
        if buffer is None or buffer.size < words:
            # One that has to grow a second time gets room to spare.
            buffer = self._scratch[purpose] = self.empty((words if buffer is None else words + words // 8,), np.int64)
        return split(buffer.view(dtype), lengths)

    def slots(self, purpose: str, programs: int, dtype: Any) -> DeviceArray:
        return self.scratch(purpose, [SLOTS.value * programs], dtype)[0]

    def zeroed(self, purpose: str, length: int, dtype: Any) -> DeviceArray:
        """At least so many zeros. A launch that counts in them puts them back before it ends."""
        if purpose not in self._scratch or self._scratch[purpose].size < length:
            self._scratch[purpose] = self.zeros((length,), dtype)
        return self._scratch[purpose]

    def counters(self, tensors: int) -> DeviceArray:
        """Slots in which each tensor's programs count themselves."""
        return self.zeroed("counters", SLOTS.value * tensors, INT32)

    def partial_sums(self, grid: Grid) -> tuple[DeviceArray, DeviceArray]:
        """Float64 slots for each program, and the counters."""
        return self.slots("partials", grid.programs, np.float64), self.counters(grid.tensors)

    def room_to_scan(self, grid: Grid) -> list[DeviceArray]:
        """The first three arguments of `reductions.scan`."""
        return self.scratch(
            "scan", [SLOTS.value * rows for rows in (grid.programs, grid.programs, grid.tensors)], INT32
        )

    def constant(self, values: np.ndarray) -> DeviceArray:
        key = values.dtype, values.tobytes()
        if key not in self._constants:
            copy = self.empty(values.shape, values.dtype)
            self.write(values, copy)
            self._constants[key] = copy
        return self._constants[key]

    def each(self, argument: Any, count: int) -> list[DeviceArray]:
        """A list for an argument that may also be one host array, which all tensors share."""
        return argument if type(argument) is list else [self.constant(argument)] * count

    def over(self, kernel: Any, arrays: Sequence[DeviceArray] | Grid, *arguments: Any) -> None:
        """Runs a program for each block. The kernel's first argument is the grid's table."""
        grid = arrays if isinstance(arrays, Grid) else grid_over(arrays)
        self.run(kernel, grid.programs, grid, *arguments)

    def run(self, kernel: Any, programs: int, *arguments: Any) -> None:
        """A list of arrays, a tuple of integers and a `Fixed` each become a table, and one array its address."""
        if not programs:
            return
        self.follow_stream()
        values = list(arguments)
        tables: dict[int, Hashable] = {}
        for index, argument in enumerate(arguments):
            if type(argument) is list:
                tables[index] = tuple(map(_extent, argument))
            elif type(argument) is DeviceArray:
                values[index] = argument.address
            elif isinstance(argument, (tuple, Fixed)):
                tables[index] = argument
            elif isinstance(argument, (bool, np.bool_, np.integer)):
                values[index] = int(argument)
        for index, address in zip(tables, self._addresses(list(tables.values()))):
            values[index] = address
        start(kernel, programs, values, self.place)
        if self.log is not None:
            self.log.append(Launch(kernel, programs, arguments, values, tables))

    def _addresses(self, tables: list[Any]) -> list[Any]:
        """Tables stay on the device from step to step. When there is no more room, all are forgotten."""
        found = list(map(self._tables.get, tables))
        if None not in found:
            return found
        missing = contents_of([table for table, address in zip(tables, found) if address is None])
        if self._used + sum(map(len, missing.values())) > self._arena.size or len(self._tables) > _MOST_TABLES:
            # Kernels that still read the old ones are ahead of the upload in the stream.
            self._tables, self._used, missing = {}, 0, contents_of(tables)
            if sum(map(len, missing.values())) > self._arena.size:
                self._arena = self.empty((4 * sum(map(len, missing.values())),), np.int64)
        joined = np.concatenate(list(missing.values()))
        upload(joined, self._arena[self._used : self._used + len(joined)])
        for table, contents in missing.items():
            self._tables[table] = self._arena.address + 8 * self._used
            self._used += len(contents)
        return [self._tables[table] for table in tables]

"""One bucket's tensors for one step, as a method sees them."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Sequence

import numpy as np

from grace_dl.errors import CheckpointError
from grace_dl.kernels.arrays import Array, size_of
from grace_dl.kernels.arrays import split as split
from grace_dl.kernels.device import Device
from grace_dl.kernels.host import HOST
from grace_dl.methods.gauge import Gauge

Arrays = List[Array]
#: Kind of state, then tensor name.
State = Dict[str, Dict[str, Array]]


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    #: In the order in which the grace object has met its tensors. It keys the tensor's random numbers.
    number: int
    #: Where its plan works on it.
    device: Device = HOST

    @property
    def size(self) -> int:
        return size_of(self.shape)


def runs(sizes: Sequence[int], limit: float) -> list[slice]:
    """Cuts a sequence into runs whose sizes add up to the limit at most, unless one alone is larger."""
    found, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            found.append(slice(start, index))
            start, total = index, 0
        total += size
    return [*found, slice(start, len(sizes))] if sizes else []


@lru_cache(maxsize=1024)
def even_runs(sizes: tuple[int, ...], count: int) -> list[slice]:
    """Cuts a sequence into so many runs at most, whose sums are as near each other as cuts between items allow."""
    ends = np.cumsum(sizes)
    cuts = sorted({0, *(int(abs(ends - ends[-1] * part / count).argmin()) + 1 for part in range(1, count + 1))})
    return list(map(slice, cuts, cuts[1:]))


def spans_of(specs: Sequence[Spec]) -> list[slice]:
    return runs([spec.size for spec in specs], specs[0].device.span_values)


def _staged(device: Device, arrays: Arrays) -> tuple[Arrays, Arrays, Arrays]:
    """Flat float32 views. Then the arrays that have none, and the scratch memory that stands in for them."""
    indices = device.needs_staging(arrays)
    if not indices:
        return [array.ravel() for array in arrays], [], []
    staged = [arrays[index] for index in indices]
    stand_ins = device.kernels.scratch("gradient", [array.size for array in staged])
    by_index = dict(zip(indices, stand_ins))
    return [by_index[i] if i in by_index else array.ravel() for i, array in enumerate(arrays)], staged, stand_ins


@dataclass
class Job:
    specs: Sequence[Spec]
    spans: Sequence[slice]
    #: The gradients, and where their results go. The two may be the same arrays.
    sources: Arrays
    targets: Arrays
    state: State
    #: How many steps each tensor has taken before this one.
    steps: Sequence[int]
    seed: int = 0
    rank: int = 0
    world: int = 1
    #: The loss scale. Methods work on gradients divided by it, and multiply their results by it.
    scale: float = 1.0
    #: For parts that users wrote: the framework's own tensors, and the `StateStore` that holds the parts.
    originals: Sequence[Any] = ()
    store: Any = None
    #: Where the sources and targets are weights: the `Rule` of the outer step.
    rule: Any = None
    map: Callable[..., Iterable[Any]] = map
    #: If `report()` wants this exchange measured.
    gauge: Gauge | None = None
    #: Bounds on each tensor's values, where a memory has agreed on some.
    limits: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.kernels = self.device.kernels

    @property
    def device(self) -> Device:
        return self.specs[0].device

    def each_span(self, work: Callable[[slice], Any]) -> list[Any]:
        return list(self.map(work, self.spans))

    def read(self, span: slice) -> Arrays:
        """The gradients as flat float32, where they lie if they are that already. Not to be written."""
        values, staged, stand_ins = _staged(self.device, self.sources[span])
        if staged:
            self.device.load(staged, stand_ins)
        if self.limits:
            clipped = self.scratch("clipped", values)
            self.kernels.clip(values, self.limits[span], clipped)
            return clipped
        return values

    def write(self, decode: Callable[[slice, Arrays], None]) -> None:
        """Has `decode` fill flat float32 arrays for each span, which become the results."""

        def write_span(span: slice) -> None:
            outputs, staged, stand_ins = _staged(self.device, self.targets[span])
            decode(span, outputs)
            if staged:
                self.device.store(stand_ins, staged)

        self.each_span(write_span)

    def scratch(self, purpose: str, like: Arrays) -> Arrays:
        return self.kernels.scratch(purpose, [len(each) for each in like])

    def kept(self, kind: str, span: slice, shapes: Sequence[tuple[int, ...]] | None = None) -> Arrays:
        """Flat views of one kind of state, which starts as zeros of the tensors' shapes or of the given ones."""
        store, specs, found = self.state[kind], self.specs[span], []
        for spec, shape in zip(specs, shapes or [spec.shape for spec in specs]):
            array = store.get(spec.name)
            if array is None or (shapes and array.shape != shape):
                array = store[spec.name] = spec.device.zeros(shape, np.float32)
            elif array.shape != shape and array.size != spec.size:
                raise CheckpointError(
                    f"The {kind} of {spec.name!r} have shape {array.shape}, but the tensor has {shape}. Load a "
                    "checkpoint of this model, or build a new grace object."
                )
            found.append(array.ravel())
        return found

    def keys(self, span: slice, shared: bool = False, part: int = 0) -> Sequence[int]:
        """Each tensor's key for the random generator. A `shared` key is the same on every rank."""
        rank = -1 if shared else self.rank
        counters = zip(self.specs[span], self.steps[span])
        packed = [struct.pack("<Qqqqq", self.seed, step, spec.number, rank, part) for spec, step in counters]
        keys = [int.from_bytes(blake2b(each, digest_size=8).digest(), "little") >> 1 for each in packed]
        return self.device.keys(keys, (span, shared, part))

    def mark_non_finite(self, *peaks: Array) -> None:
        """Makes NaN the result, and resets the state, of each tensor whose entry in any of `peaks` is not finite."""
        self.device.mark_non_finite(peaks, self.targets, [spec.name for spec in self.specs], list(self.state.values()))

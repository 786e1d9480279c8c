"""The largest magnitudes of each tensor.

With `bits`, a value is sent as its sign and the nearest of its tensor's levels. At 2 bits, the two levels are the means
of the sent magnitudes below and above their mean. From 4 bits on, the levels run from the smallest magnitude to the
largest, and lie closer together near the smallest. A zero is always sent as zero. The rounding error stays in the
residual, so the `dgc` memory, which would drop it, is refused below 32 bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Optional, Sequence

from grace_dl.kernels.dtypes import FLOAT32, INT32
from grace_dl.methods.base import Batch, Fields, Scheme, SparseCodec, share_of
from grace_dl.methods.job import Arrays, Job, Spec
from grace_dl.methods.memories import Feedback
from grace_dl.methods.schemes.gathered import Gathered
from grace_dl.methods.settings import only_if_given, without_effect

#: So that they and a value fit one word.
_MOST_LOW_BITS = 16


@dataclass(frozen=True)
class Entries(SparseCodec):
    """A payload of values and their positions."""

    size = "64 bits an entry"
    takes_feed = True
    field_types = (FLOAT32, INT32)

    @property
    def checks_lengths(self) -> bool:
        return True

    def scheme(self, memory: Feedback, specs: Sequence[Spec]) -> Scheme | None:
        clears = memory.is_fused_on(specs[0].device) and not self.rounds_values
        return _ClearingOnTheWay(self, memory, specs) if clears else None

    def entries_of(self, payloads: Sequence[Fields], batch: Batch) -> Sequence[Fields]:
        """Each payload's values and positions. They are valid until the next call."""
        return payloads

    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        out.kernels.scatter(*self.entries_of([fields], out)[0], out.values, weight, add)

    def decode_sum(self, payloads: Sequence[Fields], out: Batch, weight: float) -> None:
        out.kernels.scatter_rising(*zip(*self.entries_of(payloads, out)), out.values, weight)

    def positions(self, fields: Fields, batch: Batch) -> Fields:
        return self.entries_of([fields], batch)[0][1:]


class _ClearingOnTheWay(Gathered):
    """An entry that is sent whole leaves a residual of zero, which the kernel that chooses it can write."""

    def __init__(self, codec: Entries, memory: Feedback, specs: Sequence[Spec]) -> None:
        super().__init__(codec, memory, specs)
        self.takes_one_pass = not codec.varying

    def _encode(self, job: Job, span: slice) -> None:
        if job.gauge:
            return super()._encode(job, span)
        batch = self._memory.feed(Batch(job, span, job.read(span), self._draft.peaks[span]))
        self._draft.encode(batch._replace(feed=(*batch.feed, True)))


@dataclass(frozen=True)
class Largest(Entries):
    takes_drift = True

    compress_ratio: float

    def count(self, size: int) -> int:
        return share_of(size, self.compress_ratio)

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (self.count(size),) * 2

    def encode(self, batch: Batch, fields: Fields) -> None:
        values, positions = fields
        if batch.shared:
            batch.kernels.select_largest_drift(batch.values, batch.shared, positions, values, batch.peaks)
        else:
            batch.kernels.select_largest(batch.values, positions, values, *batch.feed)


@dataclass(frozen=True)
class TopK(Largest):
    """With `bits`, its payload has the format of `kernels.cpu.narrow_entries`."""

    name = "topk"
    class_name = "TopKCompressor"
    paper = "Aji and Heafield 2017; Stich et al. 2018"
    sends = "the `max(1, floor(n * ratio))` largest magnitudes; of equals, the first"
    size = "64 bits an entry; with `bits`, that many and 8.6 more at a ratio of 0.01"
    example = "topk:0.01"
    variants = ("topk:0.01,bits=2",)

    kernel: str = without_effect("torch")
    bits: Optional[int] = only_if_given()

    @property
    def checks_lengths(self) -> bool:
        return not self.bits

    @property
    def rounds_values(self) -> bool:
        return self.bits not in (None, 32)

    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        if not (self.bits and size):
            return super().lengths(shape, size)
        (count,), (low_bits,) = _counts_and_low_bits((size,), self)
        bitmap, entries = count + (size - 1 >> low_bits), count * (low_bits + self.bits % 32)
        return 2 if self.rounds_values else count, -(-bitmap // 32) + -(-entries // 32)

    def encode(self, batch: Batch, fields: Fields) -> None:
        if not self.bits:
            return super().encode(batch, fields)
        entries, low_bits = self._room(batch, fields[0], 1)
        super().encode(batch, entries)
        batch.kernels.pack_entries(*entries, low_bits, self.bits, *fields)

    def entries_of(self, payloads: Sequence[Fields], batch: Batch) -> Sequence[Fields]:
        if not self.bits:
            return payloads
        floats, words = ([each for arrays in field for each in arrays] for field in zip(*payloads))
        (values, positions), low_bits = self._room(batch, floats, len(payloads))
        batch.kernels.unpack_entries(floats, words, low_bits, self.bits, values, positions)
        count = len(batch.values)
        return [[values[at : at + count], positions[at : at + count]] for at in range(0, len(values), count)]

    def _room(self, batch: Batch, floats: Arrays, payloads: int) -> tuple[Fields, list[int]]:
        """Where the values and positions of so many payloads lie when they are not packed, and each one's low bits."""
        counts, low_bits = _counts_and_low_bits(tuple(map(len, batch.values)), self)
        values = batch.kernels.scratch("entries' values", counts * payloads) if self.rounds_values else floats
        return [values, batch.kernels.scratch("entries' positions", counts * payloads, INT32)], low_bits * payloads


@lru_cache(maxsize=1024)
def _counts_and_low_bits(sizes: tuple[int, ...], codec: Largest) -> tuple[list[int], list[int]]:
    """The low bits of a position are about as many as those of the mean gap between two."""
    counts = list(map(codec.count, sizes))
    gaps = [size // count if count else 1 for size, count in zip(sizes, counts)]
    return counts, [min(gap.bit_length() - 1, _MOST_LOW_BITS) for gap in gaps]

"""What a compression method is. Most are a `Codec`: a payload layout, `encode` and `decode`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, List, NamedTuple, Sequence

import numpy as np

from grace_dl.kernels.arrays import on_host
from grace_dl.kernels.cpu.jit import ALONE, NOTHING
from grace_dl.methods.job import Arrays, Job, Spec
from grace_dl.methods.rounds import Rounds
from grace_dl.methods.settings import SETTINGS, Configured, keys_of

if TYPE_CHECKING:
    from grace_dl.methods.memories import Feedback

#: For each field of a payload, each tensor's array.
Fields = List[Arrays]
#: These follow from the job and from the memory.
_NOT_IN_A_SPEC = ("world_size", "use_memory")


class Batch(NamedTuple):
    """Flat float32 tensors that are encoded, or decoded into, in one call."""

    job: Job
    span: slice
    values: Arrays
    #: Each tensor's largest magnitude, as an array of one. Only when encoding.
    peaks: Sequence[np.ndarray] = ()
    #: Tells apart one tensor's encodings within a step, such as those of the slices that `alltoall` cuts.
    part: int = 0
    #: For a codec that `decodes_together`: how many bytes each rank's payload lies from the one that is passed.
    offsets: np.ndarray = ALONE
    #: For a codec that `takes_feed`: the peaks, gradients, beta and gamma, if compensating is left to its first kernel.
    feed: tuple[Any, ...] = ()
    #: For a codec that `takes_drift`: the shared weights. It encodes the values minus these, and sets the peaks.
    shared: Sequence[np.ndarray] = ()

    @property
    def kernels(self) -> Any:
        return self.job.kernels

    def keys(self, shared: bool = False) -> Sequence[int]:
        return self.job.keys(self.span, shared, self.part)

    def compensate_now(self) -> bool:
        """Adds the feed's gradients to the values, in a pass of its own. False if it has none."""
        peaks, gradients, beta, gamma = self.feed
        if gradients is NOTHING:
            return False
        self.kernels.compensate(gradients, self.values, beta, gamma, peaks)
        return True


class Scheme(ABC):
    """How one bucket is exchanged. It lives as long as the plan, and so do its buffers."""

    #: Which kernels it starts, and on what, follows from where the job's arrays lie, and never from their values.
    is_steady = False
    #: It passes over memory once between two rounds, and so gains nothing from spans that the cache holds.
    takes_one_pass = False
    #: Why it cannot work on a GPU, if it cannot.
    needs_host_because = ""

    @abstractmethod
    def exchange(self, job: Job) -> Rounds:
        """Fills the job's targets."""

    def sent_bytes(self) -> list[int] | None:
        """Those of each tensor in the last exchange, if it knows them."""
        return None


@dataclass(frozen=True)
class Codec(Configured, ABC):
    """A method. Its dataclass fields are its settings, in the order of its public class's arguments."""

    name: ClassVar[str]
    class_name: ClassVar[str]
    paper: ClassVar[str] = ""
    sends: ClassVar[str]
    size: ClassVar[str]
    #: The spec string at which the docs and benchmarks show it, if not its bare name.
    example: ClassVar[str] = ""
    #: Specs at which it takes other kernels than at `example`, and which are therefore checked and timed too.
    variants: ClassVar[tuple[str, ...]] = ()
    default_memory: ClassVar[str] = "none"
    #: Its payloads can be added up as they are.
    summable: ClassVar[bool] = False
    #: `lengths` are upper bounds, and `encode` returns the real ones.
    varying: ClassVar[bool] = False
    #: The result is the sign of the ranks' sum.
    votes: ClassVar[bool] = False
    #: `encode` hands the batch's `feed` to the first kernel that reads the values or their peaks.
    takes_feed: ClassVar[bool] = False
    #: `encode` can subtract the batch's `shared` weights on its way.
    takes_drift: ClassVar[bool] = False
    #: `decode` adds up all the payloads at the batch's `offsets`, in one pass over the result.
    decodes_together: ClassVar[bool] = False
    #: The kinds of state that it keeps itself.
    keeps: ClassVar[tuple[str, ...]] = ()
    #: The element type of each field of its payload. Those of a gathered payload take four bytes.
    field_types: ClassVar[tuple[np.dtype, ...]]

    @property
    def spec(self) -> str:
        """The spec string that builds it."""
        values = [(key, getattr(self, name)) for name, key in keys_of(self).items() if key not in _NOT_IN_A_SPEC]
        others = [f"{key}={value}" for key, value in values[1:] if value != SETTINGS[key].default]
        return ",".join([self.name + "".join(f":{value}" for _, value in values[:1]), *others])

    @property
    def checks_lengths(self) -> bool:
        """Whether `decode` is safe with fields of other lengths than `lengths` gives."""
        return self.varying

    @abstractmethod
    def lengths(self, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        """The length of each field for one tensor."""

    @abstractmethod
    def encode(self, batch: Batch, fields: Fields) -> Sequence[Sequence[int]] | None:
        """Fills the fields. Non-finite values may give any payload, but must not lead outside an array."""

    @abstractmethod
    def decode(self, fields: Fields, out: Batch, weight: float, add: bool) -> None:
        """Writes, or adds, `weight` times what one rank's payload stands for."""

    def decode_sum(self, payloads: Sequence[Fields], out: Batch, weight: float) -> None:
        """Writes `weight` times the sum of what the ranks' payloads stand for, added in rank order."""
        for rank, fields in enumerate(payloads):
            self.decode(fields, out, weight, rank > 0)

    def measure(self, fields: Fields, batch: Batch, weight: float = 1.0) -> None:
        """Shows the job's gauge, if it has one, what was encoded and `weight` times what its payload stands for."""
        job = batch.job
        if job.gauge:
            decoded = [job.device.empty((len(each),), np.float32) for each in batch.values]
            self.decode(fields, Batch(job, batch.span, decoded, part=batch.part), weight, False)
            for index, (spec, values) in enumerate(zip(job.specs[batch.span], map(on_host, batch.values))):
                minus = on_host(batch.shared[index]) if batch.shared else 0
                job.gauge.add(spec.name, values - minus, decoded[index])

    def prepare(self, batch: Batch) -> Arrays:
        """What to encode in place of the compensated gradients. Updates the peaks if that is something else."""
        return batch.values

    def prepare_feed(self, batch: Batch) -> Batch:
        """As `prepare`, for a batch whose last pass over memory is left to `encode`."""
        return batch

    def compresses(self, spec: Spec) -> bool:
        """False for a tensor that goes dense instead."""
        return True

    def scheme(self, memory: Feedback, specs: Sequence[Spec]) -> Scheme | None:
        """A scheme of its own, for a method that is more than one sum or gather."""
        return None


@dataclass(frozen=True)
class SparseCodec(Codec):
    """A method that sends some entries and not others."""

    default_memory = "residual"

    @property
    def rounds_values(self) -> bool:
        """Whether a setting has it send less of an entry than there is."""
        return False

    @abstractmethod
    def positions(self, fields: Fields, batch: Batch) -> Fields:
        """The entries that a payload holds, as one or more lists of each tensor's positions."""


def packed_words(size: int, width: int) -> int:
    """The int32 words that so many codes of a width take."""
    return -(-size // 4) if width == 8 else -(-size // 32) * width


def share_of(size: int, ratio: float) -> int:
    return min(size, max(1, int(size * ratio)))

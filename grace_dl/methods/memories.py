"""The memories: what a rank carries from one step to the next, so that what was not sent is not lost.

Every method works with `none` and `residual`. The `efsignsgd` and `powersgd` memories belong to their own methods. The
`dgc` memory needs a method that sends only some entries, and does not work with `alltoall`. Its `gradient_clipping`
clamps each value to the ranks' root-mean-square norm of that tensor.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Optional

import numpy as np

from grace_dl.kernels.cpu.jit import NOTHING
from grace_dl.kernels.device import Device
from grace_dl.methods.base import Batch, Codec, Fields, SparseCodec
from grace_dl.methods.job import Arrays, Job, split
from grace_dl.methods.rounds import Rounds, Sum
from grace_dl.methods.settings import Configured, without_effect

Cut = Callable[[Arrays], Arrays]


def _to_feed(batch: Batch, values: Arrays, gradients: Any = NOTHING, beta: float = 1.0, gamma: float = 1.0) -> Batch:
    return Batch(batch.job, batch.span, values, batch.peaks, feed=(batch.peaks, gradients, beta, gamma))


@dataclass(frozen=True)
class Feedback(Configured):
    """A memory. This one keeps nothing."""

    name: ClassVar[str] = "none"
    class_name: ClassVar[str] = "NoneMemory"
    summary: ClassVar[str] = "keeps nothing"
    #: The kinds of state that it keeps. The last is what gets compressed.
    keeps: ClassVar[tuple[str, ...]] = ()

    @property
    def gain(self) -> float:
        """What turns the mean of the decoded payloads into the result."""
        return 1.0

    def is_fused_on(self, device: Device) -> bool:
        """Whether it is one residual, which that device's kernels can update in the pass that adds the gradient."""
        return False

    def agree(self, job: Job) -> Rounds:
        """What the ranks must settle before they can compensate."""
        yield from ()

    def compensate(self, gradients: Batch) -> Arrays:
        """The tensors to compress, in units of the unscaled loss. Sets the batch's peaks to theirs."""
        batch = self.feed(gradients)
        if not batch.compensate_now():
            batch.kernels.find_peak(batch.values, batch.peaks)
        return batch.values

    def feed(self, gradients: Batch) -> Batch:
        """As `compensate`, with its last pass over memory left to do."""
        values = gradients.values
        if gradients.job.scale != 1:
            values = gradients.job.scratch("unscaled", values)
            gradients.kernels.add_scaled(gradients.values, values, 1 / gradients.job.scale, False)
        return _to_feed(gradients, values)

    def update(self, codec: Codec, sent: Fields, batch: Batch, cut: Cut = list, weight: float = 1.0) -> None:
        """Forgets what was sent: `weight` times the payload of the part of each tensor that `cut` takes."""


@dataclass(frozen=True)
class KeptResidual(Feedback):
    keeps = ("residuals",)

    @property
    def factors(self) -> tuple[float, float]:
        """Those of the residual and of the gradient."""
        return 1.0, 1.0

    def is_fused_on(self, device: Device) -> bool:
        return device.takes_feeds

    def feed(self, gradients: Batch) -> Batch:
        job, (beta, gamma) = gradients.job, self.factors
        return _to_feed(gradients, job.kept("residuals", gradients.span), gradients.values, beta, gamma / job.scale)

    def update(self, codec: Codec, sent: Fields, batch: Batch, cut: Cut = list, weight: float = 1.0) -> None:
        codec.decode(sent, batch._replace(values=cut(batch.job.kept("residuals", batch.span))), -weight, True)


@dataclass(frozen=True)
class Residual(KeptResidual):
    name = "residual"
    class_name = "ResidualMemory"
    summary = "compresses `beta * r + gamma * g`, and keeps what was not sent as `r`"

    beta: float = 1.0
    gamma: float = 1.0

    @property
    def factors(self) -> tuple[float, float]:
        return self.beta, self.gamma


@dataclass(frozen=True)
class EFSignFeedback(KeptResidual):
    name = "efsignsgd"
    class_name = "EFSignSGDMemory"
    summary = "a residual of `r + lr * g`; the result is divided by `lr`"

    lr: float

    @property
    def factors(self) -> tuple[float, float]:
        return 1.0, self.lr

    @property
    def gain(self) -> float:
        return 1 / self.lr


@dataclass(frozen=True)
class PowerSGDFeedback(KeptResidual):
    name = "powersgd"
    class_name = "PowerSGDMemory"
    summary = "a residual, which also keeps PowerSGD's warm start"

    compress_rank: int = 1


@dataclass(frozen=True)
class DgcFeedback(Feedback):
    name = "dgc"
    class_name = "DgcMemory"
    summary = "accumulates momentum, then velocity, and clears both where entries were sent"
    # GRACE's names for the momentum and the velocity.
    keeps = ("residuals", "gradients")

    momentum: float
    gradient_clipping: bool
    world_size: Optional[int] = without_effect(None)

    def agree(self, job: Job) -> Rounds:
        if self.gradient_clipping:
            squares = job.device.room(f"squares from {job.specs[0].name}", len(job.specs), np.float64)
            slots = split(squares, [1] * len(squares))
            job.each_span(lambda span: job.kernels.square_norm(job.read(span), slots[span]))
            job.limits = job.device.root_means((yield Sum(squares)), job.world)

    def feed(self, gradients: Batch) -> Batch:
        job, span, values, peaks = gradients[:4]
        momenta, velocities = job.kept("residuals", span), job.kept("gradients", span)
        job.kernels.compensate(values, momenta, self.momentum, 1 / job.scale, peaks)
        return _to_feed(gradients, velocities, momenta, 1.0, 1.0)

    def update(self, codec: Codec, sent: Fields, batch: Batch, cut: Cut = list, weight: float = 1.0) -> None:
        assert isinstance(codec, SparseCodec)
        for positions in codec.positions(sent, batch):
            for kind in self.keeps:
                batch.kernels.clear_at(positions, cut(batch.job.kept(kind, batch.span)))

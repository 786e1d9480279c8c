"""Which tensors travel together, and by which scheme."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterable, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from grace_dl import __version__
from grace_dl.engine.agreement import digest_of
from grace_dl.engine.handover import Unread
from grace_dl.engine.residence import Residence
from grace_dl.engine.skip import Skip
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOAT32, FLOAT64, name_of
from grace_dl.kernels.host import HOST
from grace_dl.methods.base import Codec, Scheme
from grace_dl.methods.casts import Dense, dense_codec
from grace_dl.methods.job import Spec, runs, spans_of
from grace_dl.methods.memories import Feedback, Residual
from grace_dl.methods.schemes.gathered import Gathered
from grace_dl.methods.schemes.replayed import Replayed
from grace_dl.methods.schemes.sliced import Sliced
from grace_dl.methods.schemes.summed import Summed, SummedExactly, SummedInPlace

#: The type and memory with which a tensor goes uncompressed, or None if it does not.
Lane = Optional[Tuple[np.dtype, Feedback]]
_AS_IT_IS = FLOAT32, Feedback()
#: Copying so many values into a bucket and back costs more than a collective of their own.
_SUMMED_ALONE = 1 << 19


@dataclass(frozen=True)
class Recipe:
    """All that a plan follows from, apart from its tensors. It is read anew each step, as settings may change."""

    compressor: str
    memory: str
    #: None where the part is a user's own. A subclass of a built-in part has the built-in's.
    codec: Codec | None
    feedback: Feedback | None
    #: No part has a method of the user's, so the fused kernels serve.
    fused: bool
    communicator: str
    skip: Skip
    warmup_steps: int
    warming_up: bool
    bucket_mb: float
    seed: int
    rank: int
    world: int

    def describe(self) -> dict[str, Any]:
        """What all ranks must have in common."""
        shared = ("compressor", "memory", "communicator", "warmup_steps", "bucket_mb", "seed")
        return {
            "the grace_dl version": __version__,
            **{name: getattr(self, name) for name in shared},
            "skip": [self.skip.below, *map(str, self.skip.patterns)],
            **(self.codec.settings() if self.codec else {}),
            **(
                {f"the memory's {name}": value for name, value in self.feedback.settings().items()}
                if self.feedback
                else {}
            ),
        }


class Bucket(NamedTuple):
    #: Its tensors' indices in the group.
    members: list[int]
    specs: list[Spec]
    spans: list[slice]
    scheme: Scheme
    #: The communicator that carries its rounds.
    route: str


class Plan:
    def __init__(self, recipe: Recipe, specs: Sequence[Spec], plain: Scheme, device: Device = HOST) -> None:
        self.recipe, self.device = recipe, device
        self.specs = [spec._replace(device=device) for spec in specs]
        self.residence = Residence(device, [spec.name for spec in specs], bool(recipe.codec and recipe.codec.varying))
        self.description = {"settings": recipe.describe(), "tensors": describe_tensors(specs)}
        self.dense_bytes = sum(spec.size * spec.dtype.itemsize for spec in specs)
        self.digest = digest_of(self.description)
        lanes = {index: self._dense_lane(spec) for index, spec in enumerate(self.specs) if spec.size}
        self.buckets, self.unread = self._buckets(lanes, plain), self._unread(lanes)
        # Backward reaches the last parameters first, so this is the order in which buckets tend to fill.
        self.buckets.sort(key=lambda bucket: -bucket.members[0])
        self.bucket_of = {member: index for index, bucket in enumerate(self.buckets) for member in bucket.members}

    def count_by_bucket(self, indices: Iterable[int]) -> dict[int, int]:
        """How many of these tensors each bucket holds. An empty tensor is in none."""
        counts: dict[int, int] = {}
        for bucket in map(self.bucket_of.get, indices):
            if bucket is not None:
                counts[bucket] = counts.get(bucket, 0) + 1
        return counts

    def _unread(self, lane_of: dict[int, Lane]) -> Unread:
        recipe, lanes = self.recipe, [(self.specs[index].name, lane) for index, lane in lane_of.items()]
        remembers = not recipe.fused or bool(recipe.feedback and recipe.feedback.keeps)
        sliced = recipe.communicator == "alltoall" and remembers
        return Unread(
            frozenset(name for name, lane in lanes if not (lane[1].keeps if lane else remembers)),
            frozenset(name for name, lane in lanes if lane or not sliced),
        )

    def _buckets(self, lane_of: dict[int, Lane], plain: Scheme) -> list[Bucket]:
        lanes: dict[Lane, list[int]] = {}
        for index in sorted(lane_of, reverse=True):
            lanes.setdefault(lane_of[index], []).append(index)
        buckets = []
        for lane, indices in lanes.items():
            for members in self._cut(indices, lane):
                specs = [self.specs[index] for index in members]
                if lane is not None:
                    scheme = _dense_scheme(*lane, specs)
                else:
                    scheme = self._fused_scheme(specs) if self.recipe.fused else plain
                if scheme.is_steady and self.device is not HOST:
                    scheme = Replayed(scheme)
                chosen = lane is None or type(self.recipe.codec) is Dense
                route = self.recipe.communicator if chosen else "allreduce"
                buckets.append(Bucket(members, specs, spans_of(specs), scheme, route))
        return buckets

    def _cut(self, indices: list[int], lane: Lane) -> list[list[int]]:
        """The members of a lane's buckets."""
        sizes = {index: self.specs[index].size for index in indices}
        alone = {index for index in indices if _is_summed_alone(lane, self.specs[index])}
        rest, limit = [index for index in indices if index not in alone], self.recipe.bucket_mb * 2**20 / 4
        cuts = [rest[run] for run in runs([sizes[index] for index in rest], limit)]
        for earlier, later in zip(cuts, cuts[1:]):
            # A layer's bias is ready no sooner than its weight, so it would only hold up the bucket before.
            room = sizes[later[0]] // 100
            while len(earlier) > 1 and sizes[earlier[-1]] < room:
                room -= sizes[earlier[-1]]
                later.insert(0, earlier.pop())
        return [[index] for index in alone] + [members[::-1] for members in cuts]

    def _dense_lane(self, spec: Spec) -> Lane:
        recipe = self.recipe
        if recipe.warming_up or recipe.skip.covers(spec):
            return spec.dtype, Feedback()
        if recipe.fused and recipe.codec and (type(recipe.codec) is Dense or not recipe.codec.compresses(spec)):
            # A residual would stay zero, but its gamma still scales the gradient.
            scales = isinstance(recipe.feedback, Residual) and recipe.feedback.gamma != 1
            return spec.dtype, recipe.feedback if scales and recipe.feedback else Feedback()
        return None

    def _fused_scheme(self, specs: Sequence[Spec]) -> Scheme:
        recipe, codec, feedback = self.recipe, self.recipe.codec, self.recipe.feedback
        assert codec and feedback
        if recipe.communicator == "alltoall":
            return Sliced(codec, feedback, specs, recipe.rank, recipe.world)
        return codec.scheme(feedback, specs) or (Summed if codec.summable else Gathered)(codec, feedback, specs)


def _is_summed_alone(lane: Lane, spec: Spec) -> bool:
    return lane == _AS_IT_IS and spec.size >= _SUMMED_ALONE


def _dense_scheme(dtype: np.dtype, feedback: Feedback, specs: Sequence[Spec]) -> Scheme:
    if dtype == FLOAT64 and not feedback.keeps:
        return SummedExactly(specs)
    in_place = _is_summed_alone((dtype, feedback), specs[0])
    return (SummedInPlace if in_place else Summed)(dense_codec(dtype), feedback, specs)


def describe_tensors(specs: Sequence[Spec]) -> list[list[Any]]:
    return [[spec.name, list(spec.shape), name_of(spec.dtype), spec.place] for spec in specs]

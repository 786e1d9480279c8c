"""Which tensors travel together, and by which schemes."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Sequence

from grace_dl.engine.agreement import describe_tensors, digest_of
from grace_dl.engine.policy import Policy
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOAT32, FLOAT64
from grace_dl.kernels.host import HOST
from grace_dl.methods.base import Scheme
from grace_dl.methods.gauge import Gauge
from grace_dl.methods.job import Arrays, Spec, even_runs, runs, spans_of
from grace_dl.methods.method import Method
from grace_dl.methods.schemes.gathered import Gathered
from grace_dl.methods.schemes.replayed import Replayed
from grace_dl.methods.schemes.scattered import scattering
from grace_dl.methods.schemes.shared import SharedRounds
from grace_dl.methods.schemes.sliced import Sliced
from grace_dl.methods.schemes.summed import Summed, SummedExactly, SummedInPlace
from grace_dl.state.ledger import Ledger
from grace_dl.state.unsent import Unread

#: Copying so many values into a bucket and back costs more than a collective of their own.
_SUMMED_ALONE = 1 << 19


class Section(NamedTuple):
    """The tensors of a bucket that have one method."""

    method: Method
    #: Their indices in the plan.
    members: list[int]
    specs: list[Spec]
    spans: list[slice]
    scheme: Scheme

    def spans_for(self, sources: Arrays, threads: int) -> list[slice]:
        """One for each thread where that costs nothing, since Python is slow after a pass has emptied the caches."""
        if not self.scheme.takes_one_pass or len(self.spans) == 1 or HOST.needs_staging(sources):
            return self.spans
        return even_runs(tuple(each.size for each in sources), min(threads, len(self.spans)))

    def gauge(self, ledger: Ledger) -> Gauge | None:
        """For its next job. What goes dense has no error to measure."""
        gauge = ledger.gauge.start(self.specs)
        return gauge if self.method.dense_type is None else None


class Bucket(NamedTuple):
    members: list[int]
    sections: list[Section]
    shared_rounds: SharedRounds


class Plan:
    """It lasts as long as its `inputs` do, and so do the buffers of its schemes."""

    def __init__(
        self,
        specs: Sequence[Spec],
        policy: Policy,
        device: Device,
        rank: int,
        world: int,
        make_scheme: Callable[[Method, Sequence[Spec], int, int], Scheme] | None = None,
    ) -> None:
        self._make_scheme = make_scheme or (_scattering_scheme if policy.scatters else _gradients_scheme)
        self.inputs, self.device = (policy, device, rank, world), device
        self.specs = [spec._replace(device=device) for spec in specs]
        self.names = [spec.name for spec in specs]
        self.description = {"settings": policy.describe(), "tensors": describe_tensors(specs)}
        self.digest = digest_of(self.description)
        self.dense_bytes = sum(spec.size * spec.dtype.itemsize for spec in specs)
        #: By index. An empty tensor has none, and is in no bucket.
        self.methods = {index: policy.method_for(spec) for index, spec in enumerate(self.specs) if spec.size}
        by_name = {self.names[index]: method for index, method in self.methods.items()}
        self.unread = {method.layer: _unread(by_name, method.layer, policy.scatters) for method in policy.methods}
        self.has_varying_sizes = any(method.codec and method.codec.varying for method in policy.methods)
        #: The state, and the use of a loss scale, with which the last step succeeded.
        self.settled: tuple[bool, list[Any]] | None = None
        lanes: dict[Hashable, list[int]] = {}
        for index in sorted(self.methods, reverse=True):
            lanes.setdefault(_lane_of(self.methods[index]), []).append(index)
        cuts = [members for indices in lanes.values() for members in self._cut(indices, policy.bucket_mb)]
        # Backward reaches the last parameters first, so this is the order in which buckets tend to fill.
        self.buckets = [self._bucket(members, rank, world) for members in sorted(cuts, reverse=True)]
        self.bucket_of = {member: index for index, bucket in enumerate(self.buckets) for member in bucket.members}

    def count_by_bucket(self, indices: Iterable[int]) -> dict[int, int]:
        return Counter(self.bucket_of[index] for index in indices if index in self.bucket_of)

    def _cut(self, indices: list[int], bucket_mb: float) -> list[list[int]]:
        """The members of a lane's buckets."""
        sizes = {index: self.specs[index].size for index in indices}
        alone = {index for index in indices if is_summed_alone(self.methods[index], self.specs[index])}
        rest = [index for index in indices if index not in alone]
        cuts = [rest[run] for run in runs([sizes[index] for index in rest], bucket_mb * 2**20 / 4)]
        for earlier, later in zip(cuts, cuts[1:]):
            # A layer's bias is ready no sooner than its weight, so it would only hold up the bucket before.
            room = sizes[later[0]] // 100
            while len(earlier) > 1 and sizes[earlier[-1]] < room:
                room -= sizes[earlier[-1]]
                later.insert(0, earlier.pop())
        return [[index] for index in alone] + [members[::-1] for members in cuts]

    def _bucket(self, members: list[int], rank: int, world: int) -> Bucket:
        by_layer: dict[str, list[int]] = {}
        for index in members:
            by_layer.setdefault(self.methods[index].layer, []).append(index)
        sections = []
        for indices in by_layer.values():
            method, specs = self.methods[indices[0]], [self.specs[index] for index in indices]
            scheme = self._make_scheme(method, specs, rank, world)
            scheme = Replayed(scheme) if scheme.is_steady and self.device is not HOST else scheme
            sections.append(Section(method, indices, specs, spans_of(specs), scheme))
        return Bucket(members, sections, SharedRounds(self.device))


def _unread(methods: Mapping[str, Method], layer: str, scatters: bool) -> Unread:
    reading = {name: method for name, method in methods.items() if method.layer == layer and method.keeps_errors}
    sliced = {
        name
        for name, method in reading.items()
        if method.route == "alltoall" and method.dense_type is None and (method.users_scheme or not scatters)
    }
    return Unread(frozenset(methods.keys() - reading.keys()), frozenset(methods.keys() - sliced))


def _lane_of(method: Method) -> Hashable:
    """Methods in one lane need the same kind of collective, so they share buckets."""
    if method.users_scheme or not method.codec:
        return method.route
    if method.dense_type is not None:
        return method.route, method.dense_type, method.feedback
    return (
        method.route,
        method.codec.varying,
        method.codec.summable,
        method.codec.summable and method.codec.field_types[0],
    )


def is_summed_alone(method: Method, spec: Spec) -> bool:
    is_plain_float32 = method.dense_type is not None and method.dense_type == FLOAT32 and not method.keeps_errors
    return is_plain_float32 and spec.size >= _SUMMED_ALONE


def _gradients_scheme(method: Method, specs: Sequence[Spec], rank: int, world: int) -> Scheme:
    if method.users_scheme:
        return method.users_scheme
    codec, feedback = method.codec, method.feedback
    assert codec and feedback
    if method.dense_type is not None:
        if method.dense_type == FLOAT64 and not feedback.keeps:
            return SummedExactly(specs)
        return (SummedInPlace if is_summed_alone(method, specs[0]) else Summed)(codec, feedback, specs)
    if method.route == "alltoall":
        return Sliced(codec, feedback, specs, rank, world)
    return codec.scheme(feedback, specs) or (Summed if codec.summable else Gathered)(codec, feedback, specs)


def _scattering_scheme(method: Method, specs: Sequence[Spec], rank: int, world: int) -> Scheme:
    codec, feedback, scheme = method.codec, method.feedback, None
    is_float64 = method.dense_type is not None and method.dense_type == FLOAT64
    if codec and feedback and not (method.users_scheme or is_float64):
        scheme = scattering(codec, feedback, specs, rank, world)
    return scheme or _gradients_scheme(method, specs, rank, world)

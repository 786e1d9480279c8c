"""The buckets of a round of updates, and what the ranks must agree on before they send them."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from grace_dl.engine import self_check
from grace_dl.engine.agreement import describe_tensors, digest_of
from grace_dl.engine.plan import Plan, Section
from grace_dl.engine.policy import Policy
from grace_dl.engine.threads import mapper
from grace_dl.framework import Tensor, warn_of_copies
from grace_dl.kernels.arrays import Array, place_of
from grace_dl.kernels.device import Device
from grace_dl.kernels.dtypes import FLOAT32, FLOAT64
from grace_dl.kernels.host import HOST
from grace_dl.methods.base import Scheme
from grace_dl.methods.job import Job, Spec, State
from grace_dl.methods.method import Method
from grace_dl.state.store import StateStore
from grace_dl.updates.rule import Rule

MakeScheme = Callable[[Method, Sequence[Spec], int, int], Scheme]


def device_for(weights: Mapping[str, Array], policy: Policy, store: StateStore) -> Device:
    places = {place_of(array) for array in weights.values()}
    if places <= {None}:
        return HOST
    place = places.pop()
    if places or any(array.dtype == FLOAT64 for array in weights.values()):
        obstacle = "The updates of float64 weights, or of a model on several devices, are compressed on the CPU"
    elif any(method.users_scheme for method in policy.methods):
        obstacle = "With the setting every, a compressor of your own runs on the CPU"
    else:
        faults = (self_check.fault_of_updates(each, place, store.framework.device) for each in policy.methods)
        obstacle = next(filter(None, faults), "")
    if obstacle:
        warn_of_copies(obstacle)
    return HOST if obstacle else store.devices[place]


class Plans:
    """One plan for the parameters, and one for the running statistics. They last as long as their `inputs` do."""

    def __init__(self, inputs: tuple[Any, ...], make_scheme: MakeScheme) -> None:
        specs, statistics, policy, self.device, rank, world = self.inputs = inputs

        def plan(of_statistics: bool, policy: Policy) -> Plan:
            # Updates are float32 whatever the weights are.
            own = [spec._replace(dtype=FLOAT32) for spec in specs if (spec.name in statistics) == of_statistics]
            return Plan(own, policy, self.device, rank, world, make_scheme)

        self.parameters, self.statistics = plan(False, policy), plan(True, policy._replace(is_warming_up=True))
        self.description = {"settings": policy.describe(), "tensors": describe_tensors(specs)}
        self.digest = digest_of(self.description)


def job_of(
    section: Section,
    store: StateStore,
    rule: Rule,
    tables: State,
    weights: Mapping[str, Array],
    tensors: Mapping[str, Tensor],
) -> Job:
    store, ledger = store.layers.get(section.method.layer, store), store.ledger
    names = [spec.name for spec in section.specs]
    arrays = [weights[name] for name in names]
    return Job(
        section.specs,
        section.spans,
        arrays,
        arrays,
        {**store.by_kind, **tables},
        steps=[ledger.steps[name] for name in names],
        seed=ledger.seed,
        rank=ledger.rank,
        world=ledger.world,
        originals=[tensors[name] for name in names],
        store=store,
        rule=rule,
        gauge=section.gauge(ledger),
        map=mapper(store.framework.threads()),
    )

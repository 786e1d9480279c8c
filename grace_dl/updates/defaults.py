"""What improves on the stated rule when a spec gives no `outer_lr`. docs/updates.md has the reasons at length."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from grace_dl.engine.policy import Policy
from grace_dl.methods.base import Codec
from grace_dl.methods.method import Method
from grace_dl.methods.topk import Largest, TopK
from grace_dl.updates.rule import Rule, Schedule

#: DiLoCo's. Momentum makes the outer step longer by itself.
_LR_WITH_MOMENTUM = 0.7
#: Above it the rule can diverge.
_LARGEST_LR = 2.0
#: Ranks that all send a position may all have reached the optimum there. So the step stays below twice their entry.
#: With overlap, the next round's senders have not seen that step yet, and add theirs.
_LONGEST_STEP, _LONGEST_STEP_WITH_OVERLAP = 1.8, 1.5
#: The outer rate rises in stairs, since a GPU replays a round only while the rate stays the same.
_RAMP_STEPS, _STAIR_STEPS = 1000, 50
#: Up to this ratio an entry waits many rounds for its turn.
_SPARSE = 0.125
_FEWEST_ENTRIES = 16
#: With overlap, the share of its own payload that a rank takes out of its weights as it sends it.
_EARLY = 0.35


class Situation(NamedTuple):
    """What the defaults follow. It is the same on all ranks."""

    every: int
    ranks: int
    normalises: bool
    steps: int


@dataclass(frozen=True)
class _TopKWithFloor(TopK):
    """One entry a round would take a bias a hundred rounds to get through."""

    def count(self, size: int) -> int:
        return max(super().count(size), min(_FEWEST_ENTRIES, int(size * _SPARSE)))


def _applies(schedule: Schedule) -> bool:
    return not (schedule.outer_lr or schedule.outer_momentum)


def policy_for(schedule: Schedule, policy: Policy) -> Policy:
    """Top-k sends more of small tensors. The very smallest go dense, since they cannot be sparse."""

    def with_floor(method: Method) -> Method:
        is_ours = type(method.codec) is TopK and not method.users_scheme
        return method._replace(codec=_TopKWithFloor(**vars(method.codec))) if is_ours else method

    if not (_applies(schedule) and any(isinstance(method.codec, Largest) for method in policy.methods)):
        return policy
    return policy._replace(
        main=with_floor(policy.main),
        layers=tuple((selector, with_floor(method)) for selector, method in policy.layers),
        skip=replace(policy.skip, below=max(policy.skip.below, round(1 / _SPARSE))),
    )


def rule_for(schedule: Schedule, codec: Codec | None, now: Situation) -> Rule:
    if not _applies(schedule):
        return Rule(schedule.outer_lr or _LR_WITH_MOMENTUM, schedule.outer_momentum or 0.0)
    density = codec.compress_ratio if isinstance(codec, Largest) else 1.0
    lr = _outer_lr(density, now)
    if density > _SPARSE:
        return Rule(lr)
    # An entry lags from zero up to what is sent. Sending more than there is centres that lag on zero.
    overshoot = 1.5 if now.every == 1 else 1.25 if now.normalises else 1.0
    early = _EARLY if schedule.overlap and now.every > 1 else 0.0
    rule = Rule(lr * overshoot, own=overshoot * (1 - early), own_early=overshoot * early)
    longest = _LONGEST_STEP_WITH_OVERLAP if schedule.overlap else _LONGEST_STEP
    return rule._replace(limit=longest / rule.lr) if rule.lr > longest else rule


def _outer_lr(density: float, now: Situation) -> float:
    """What makes the ranks' mean update as long as that of one optimizer on their mean gradient.

    SGD's step is linear in the gradient, so the two are equal. Adam divides by the gradient's size, which one rank's
    noise makes up to sqrt(ranks) times larger, once noise has come to outweigh the signal. But a round that is long and
    dense gets near the optimum by itself, and a longer step would overshoot it.
    """
    if not now.normalises:
        return 1.0
    ramp = min(1.0, now.steps // _STAIR_STEPS * _STAIR_STEPS / _RAMP_STEPS)
    return 1 + (min(math.sqrt(now.ranks), _LARGEST_LR) - 1) * ramp / math.sqrt(max(1.0, density * now.every))

"""What real scripts do that the rule does not mention."""

import contextlib
import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from grace_dl import register_method
from grace_dl.dist import Compressor, enable
from updates.harness import (
    ADAMW,
    SECONDS,
    UNIT_SGD,
    Cases,
    Driven,
    Expected,
    Net,
    Run,
    arrays,
    assert_close,
    assert_identical,
    error_of,
    mean,
    noise,
    tensors,
    warnings_given,
)

cases = Cases()
SPEC = "topk:0.1,every=3,outer_lr=1.4,outer_momentum=0.5"
BOTH = [SPEC, f"{SPEC},overlap=true"]
#: The (step, rank) pairs at which a gradient overflows. Rounds end in steps 2, 5 and 8.
OVERFLOWS = {
    "in mid-round": {(1, 1), (4, 0)},
    "at a round's end": {(2, 1), (5, 0), (5, 2)},
    "in the first step": {(0, 0), (0, 2)},
    "for a whole round": {(step, 1) for step in range(2, 7)},
    "on all ranks": {(step, rank) for step in (0, 2) for rank in range(3)},
    "in the last step": {(8, 1)},
}


@cases.on("ddp", each=[(where, SPEC) for where in OVERFLOWS])
@cases.on(each=[("at a round's end", BOTH[1])])
@cases.on("ddp", "horovod", each=[("at a round's end", SPEC, True)])
def a_step_that_a_scaler_skips_counts(site, where, spec, fused=False):
    run = Run(site, spec, optimizer=partial(UNIT_SGD, fused=fused or None))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(9):
        scaler.scale(run.loss() * (np.inf if (step, site.rank) in OVERFLOWS[where] else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
    run.grace.settle()
    Expected(spec, site.size).train(9, OVERFLOWS[where]).settle().assert_met_by(run)
    assert site.gather(run.grace.stats()["steps"]) == [9] * site.size


@cases.on(each=["none,every=2", "topk:0.1,bits=2,every=2,outer_momentum=0.5,overlap=true"])
@cases.on(
    "plain", each=[f"{method},every=2" for method in ("bf16", "efsignsgd", "qsgd:127", "randomk:0.2", "powersgd:2")]
)
def a_non_finite_weight_stays_on_its_rank_until_settle_replaces_it(site, spec):
    run = Run(site, f"{spec},outer_lr=1").train(3)
    if site.rank == 1:
        run.module.matrix.data[3, :2] = torch.tensor([np.nan, np.inf])
    with warnings_given() as messages:
        before, after = run.train(3).shared(), run.train(2).shared()
        held = site.gather(run.weights()["matrix"])
        settled = run.settled()
    assert any("matrix" in message for message in site.gather(messages)[1]), messages
    site.assert_agreed(after)
    assert all(np.isfinite(each).all() for each in (*after.values(), held[0], held[2], *settled.values()))
    assert not np.isfinite(held[1][3, :2]).any() and (after["matrix"] != before["matrix"]).any()
    site.assert_agreed(settled)


@cases.on()
def nothing_is_sent_between_rounds(site):
    """Rank 0 takes those steps while the others stand still, so any collective would leave it waiting."""
    run = Run(site, "topk:0.1,every=5,outer_lr=1", Net(), ADAMW).train()
    for turn, steps in enumerate((3, 4)):
        if site.rank:
            site.wait_for(f"ahead {turn}")
        run.train(steps)
        site.announce(f"ahead {turn}")
        run.train()
    site.assert_agreed(run.shared())
    # Each rank's buffer took rank 0's count at the first step, and has counted for itself since.
    assert [each.tolist() for each in site.gather(run.module.seen - Net().seen)] == [[10, 10], [19, 19], [28, 28]]


@cases.on("ddp", "plain", "byteps")
def with_overlap_a_late_rank_is_not_waited_for_until_the_next_round(site):
    run = Run(site, BOTH[1]).train(5)
    if site.rank:
        site.wait_for("past the round")
    run.train(3)
    site.announce("past the round")
    Expected(BOTH[1], site.size).train(10).assert_met_by(run.train(2))


@cases.on(each=["topk:0.02,every=3,outer_lr=2,outer_momentum=0.9", "topk:0.02,bits=2,every=3"])
def running_statistics_are_averaged_in_full_and_other_buffers_wait_for_settle(site, spec):
    def statistics(state):
        return {name: each for name, each in state.items() if "running" in name}

    run = Run(site, spec, Net(), ADAMW).train(5)
    run.loss().backward()
    own = site.gather(statistics(run.everything()))
    run.optimizer.step()
    after = site.gather(run.everything())
    assert np.abs(own[0]["norm.running_mean"] - own[2]["norm.running_mean"]).max() > 0.05
    for rank, state in enumerate(after):
        assert_close(statistics(state), mean(own), tolerance=1e-6)
        assert (state["seen"] == after[0]["seen"] + 5 * rank).all()
    own = site.gather(run.train().everything())
    run.grace.settle()
    site.assert_agreed(run.everything())
    assert_close(statistics(run.everything()), statistics(mean(own)), tolerance=1e-6)
    assert (run.everything()["seen"] == own[0]["seen"]).all()


@cases.on()
def frozen_tied_and_unused_parameters_start_as_rank_0s(site):
    run = Run(site, "topk:0.1,every=2,outer_lr=1.4", Net(seed=site.rank), ADAMW).train(5)
    first, start = run.module.first.weight, arrays(Net().named_parameters())
    site.assert_agreed(run.shared())
    for weights in site.gather(run.weights()):
        for name, weight in weights.items():
            assert np.array_equal(weight, start[name]) == name.startswith(("frozen", "unused")), name
    assert run.module.tied.weight is first
    assert run.grace.stats()["dense_bytes"] == 5 * 4 * sum(start[name].size for name in start if "frozen" not in name)


@cases.on()
def a_parameter_that_is_unfrozen_later_joins_and_one_frozen_later_loses_nothing(site):
    module = Driven()
    module.matrix.requires_grad_(False)
    run = Run(site, "topk:0.1,every=2,outer_lr=1", module).train(3)
    module.matrix.requires_grad_(True)
    module.bias.requires_grad_(False)
    shared, settled = run.train(4).shared(), run.settled()
    site.assert_agreed(shared)
    assert (shared["matrix"] != noise("start")["matrix"]).sum() >= 96
    for name, steps in (("matrix", range(3, 7)), ("bias", range(3))):
        moved = sum(noise(step, rank)[name] for step in steps for rank in range(site.size)) / site.size
        np.testing.assert_allclose(settled[name], noise("start")[name] - moved, atol=2e-5)


@cases.on("plain", "horovod", each=[(dtype, overlap) for dtype in ("bfloat16", "float16") for overlap in (False, True)])
def updates_below_half_precision_are_not_lost(site, dtype, overlap):
    """Only rank 0 moves, by one step of the type. A third of that rounds to nothing on the other ranks."""
    module, ulp = nn.Linear(8, 8, bias=False, dtype=getattr(torch, dtype)), torch.finfo(getattr(torch, dtype)).eps
    nn.init.constant_(module.weight, 1.25)
    run = Run(site, f"topk:0.5,every=1,outer_lr=1,overlap={overlap}", module)
    for _ in range(30):
        module.weight.grad = torch.full_like(module.weight, -ulp * (site.rank == 0))
        run.optimizer.step()
    site.assert_agreed(run.shared())
    assert np.abs(np.array([each["weight"] for each in site.gather(run.weights())]) - 1.25 - 10 * ulp).max() <= 3 * ulp
    assert_identical(run.settled(), {"weight": np.full((8, 8), 1.25 + 10 * ulp)})


@cases.on(each=["none", "topk:0.1"])
def float64_complex_and_channels_last_weights_lose_nothing(site, method):
    def made(*key):
        a, b = tensors(noise(*key)), tensors(noise(*key, "other"))
        return {
            # So far from zero that float32 could hold no update.
            "double": a["matrix"].double() + 1e9 * (key == ("start",)),
            "complex": torch.complex(a["bias"], b["bias"]),
            "conv": a["conv"].contiguous(memory_format=torch.channels_last),
            "transposed": b["matrix"].t(),
        }

    module = nn.Module()
    for name, value in made("start").items():
        module.register_parameter(f"{name}_weight", nn.Parameter(value))
    run, strides = Run(site, f"{method},every=2,outer_lr=1", module), [each.stride() for each in module.parameters()]
    expected = run.weights()
    for step in range(5):
        for (name, parameter), gradient in zip(module.named_parameters(), made(step, site.rank).values()):
            parameter.grad = gradient
            ranks = [arrays(made(step, rank))[name[: -len("_weight")]] for rank in range(site.size)]
            expected[name] = expected[name] - np.mean(ranks, 0)
        run.optimizer.step()
    site.assert_agreed(run.shared())
    settled = run.settled()
    site.assert_agreed(settled)
    assert_close({name: settled[name] - expected[name] for name in expected}, dict.fromkeys(expected, 0))
    assert [each.stride() for each in module.parameters()] == strides


def assert_restarted(run, spec, start, names=None):
    """Those tensors go on as a new run from `start` does, which is three steps into its count."""
    expected = Expected(spec, run.site.size).train(3)
    anew = Expected(spec, run.site.size, start)
    for name in names or start:
        anew.rules[name].steps = 3
        expected.rules[name], expected.held[name] = anew.rules[name], anew.held[name]
    expected.train(7).assert_met_by(run.train(7))


@cases.on(each=BOTH)
def weights_that_all_ranks_load_start_the_shared_ones_anew(site, spec):
    run = Run(site, spec).train(3)
    run.module.load_state_dict(tensors(noise("loaded")))
    assert_restarted(run, spec, noise("loaded"))


@cases.on(each=[SPEC])
@cases.on("horovod", "byteps", each=BOTH[1:])
def so_do_weights_that_rank_0_loads_and_broadcasts(site, spec):
    run = Run(site, spec).train(3)
    if site.rank == 0:
        run.module.load_state_dict(tensors(noise("loaded")))
    site.broadcast(run.module)
    assert_restarted(run, spec, noise("loaded"))


@cases.on("ddp")
def with_overlap_they_hear_of_a_dist_broadcast_a_round_late(site):
    """So ranks 1 and 2 still apply the round that was in flight, which then counts as an update of theirs."""
    spec, loaded = "topk:0.1,every=3,outer_lr=1,overlap=true", {name: each + 20 for name, each in noise("new").items()}
    run, before = Run(site, spec).train(3), Expected(spec, site.size).train(3)
    if site.rank == 0:
        run.module.load_state_dict({name: torch.tensor(each) for name, each in loaded.items()})
    site.broadcast(run.module)
    site.assert_agreed(run.train(6).shared())
    moves = [mean([noise(step, rank) for rank in range(site.size)]) for step in range(3, 9)]
    late = {name: (rule.sent[0] - rule.mean) / site.size for name, rule in before.rules.items()}
    for name, settled in run.settled().items():
        lost = settled - (loaded[name] - sum(each[name] for each in moves))
        assert (np.abs(lost) <= np.abs(late[name]) + 1e-4).all(), name


@cases.on("horovod", "byteps")
def so_does_broadcast_parameters_alone(site):
    run = Run(site, SPEC).train(3)
    site.broadcast(run.module)
    assert_restarted(run, SPEC, {name: each.astype(np.float32) for name, each in run.weights().items()})


@cases.on()
def loading_a_part_restarts_only_that_part(site):
    run = Run(site, "topk:0.1,every=2,outer_lr=1", Net(), ADAMW).train(3)
    before, part = run.shared(), Net(seed=1).last
    run.module.last.load_state_dict(part.state_dict())
    assert_identical(run.shared(), {**before, **arrays(part.named_parameters("last"))})
    site.assert_agreed(run.train(2).shared())


@cases.on("ddp", "horovod")
def loading_some_keys_restarts_only_those(site):
    run = Run(site, SPEC).train(3)
    run.module.load_state_dict({"bias": tensors(noise("loaded"))["bias"]}, strict=False)
    assert_restarted(run, SPEC, noise("loaded"), ["bias"])


@cases.on(each=BOTH)
def any_other_change_by_hand_is_that_ranks_update(site, spec):
    run, expected = Run(site, spec).train(4), Expected(spec, site.size).train(4)
    if site.rank == 1:
        with torch.no_grad():
            run.module.matrix.mul_(-2)
    expected.held["matrix"][1] = -2 * expected.held["matrix"][1]
    expected.train(5).assert_met_by(run.train(5))


@cases.on(each=BOTH)
def one_rank_alone_may_look_at_the_shared_weights_and_save(site, spec):
    run, expected = Run(site, spec).train(7), Expected(spec, site.size).train(7)
    if site.rank:
        site.wait_for("looked")
    else:
        own = run.weights()
        with pytest.raises(KeyError), run.grace.shared_weights():
            inside, _ = run.weights(), run.save()
            raise KeyError
        run.save()
        site.announce("looked")
        assert_close(inside, {name: rule.shared for name, rule in expected.rules.items()})
        assert_identical(run.weights(), own)
    expected.train(3).assert_met_by(run.train(3))


@cases.on()
def a_step_inside_shared_weights_is_refused(site):
    run = Run(site, SPEC).train(4)
    with run.grace.shared_weights():
        refusal = error_of(run.train)
    run.steps = 4
    assert "shared_weights" in refusal
    Expected(SPEC, site.size).train(7).assert_met_by(run.train(3))


@cases.on(each=BOTH)
def settle_takes_ranks_that_ended_at_different_steps_of_a_round(site, spec):
    run = Run(site, spec).train(3 + site.rank)
    run.grace.settle()
    Expected(spec, site.size).train(5, skipped={(3, 0), (4, 0), (4, 1)}).settle().assert_met_by(run)
    site.assert_agreed(run.train(7).shared())


@cases.on()
def before_the_first_step_settle_gives_all_ranks_rank_0s_weights(site):
    run = Run(site, SPEC, Driven(noise("built", site.rank)))
    assert_identical(run.settled(), noise("built", 0))
    Expected(SPEC, site.size, noise("built", 0)).train(4).assert_met_by(run.train(4))


class Stepping:
    """Several optimizers as one."""

    def __init__(self, optimizers):
        self._optimizers = optimizers

    def zero_grad(self):
        for each in self._optimizers:
            each.zero_grad()

    def step(self):
        for each in self._optimizers:
            each.step()


@cases.on("ddp", "plain")
def several_optimizers_count_as_one(site):
    run = Run(site, "off" if site.way == "plain" else SPEC)
    parameters = list(run.module.parameters())
    optimizers = [UNIT_SGD(parameters[:1]), UNIT_SGD(parameters[1:])]
    run.grace, run.optimizer = enable(run.model, f"{SPEC},timeout={SECONDS}", optimizers), Stepping(optimizers)
    Expected(SPEC, site.size).train(7).assert_met_by(run.train(7))
    assert run.grace.stats()["steps"] == 7


@cases.on("ddp", "plain")
def a_second_enable_takes_over_and_the_older_optimizer_may_not_step(site):
    run = Run(site, "none,every=2,outer_lr=1").train(2)
    older, run.optimizer, start = run.optimizer, UNIT_SGD(run.module.parameters()), site.gather(run.weights())[0]
    run.grace, run.steps = enable(run.model, f"{SPEC},timeout={SECONDS}", run.optimizer), 0
    Expected(SPEC, site.size, start).train(4).assert_met_by(run.train(4))
    assert "enable" in error_of(older.step)


class Subclassed(torch.optim.SGD):
    """Both classes' steps call the hooks, once the parent has had an instance."""

    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad, alpha=0.5)
        return loss


@cases.on()
def a_step_that_calls_its_parents_is_one_step(site):
    UNIT_SGD(Driven().parameters())
    run = Run(site, SPEC, optimizer=partial(Subclassed, lr=0.5))
    Expected(SPEC, site.size).train(7).assert_met_by(run.train(7))


@cases.on()
def a_closure_and_accumulation_make_one_step(site):
    run = Run(site, SPEC, Driven(noise("start") if site.rank == 0 else noise("built")))

    def closure():
        loss = run.loss() / 2
        loss.backward()
        with run.model.no_sync() if site.way == "ddp" and run.steps % 2 else contextlib.nullcontext():
            (run.model(run.steps - 1, site.rank) / 2).backward()
        return loss

    assert all(torch.is_tensor(run.optimizer.step(closure)) for _ in range(7))
    Expected(SPEC, site.size).train(7).assert_met_by(run)


@cases.on("ddp", "plain")
def only_the_groups_ranks_take_part(site):
    group = torch.distributed.new_group([1, 2])
    found = None
    if site.rank:
        run = Run(site, "none,every=2,outer_lr=1", Driven(noise("built", site.rank)), group=group)
        found = run.train(2).weights()
    moves = [mean([noise(step, rank) for rank in (1, 2)]) for step in range(2)]
    for weights in site.gather(found)[1:]:
        assert_close(
            weights, {name: each - moves[0][name] - moves[1][name] for name, each in noise("built", 1).items()}
        )


class AboveSize(Compressor):
    def __init__(self, size=1.0):
        self.size = size

    def compress(self, tensor, name):
        return [tensor * (tensor.abs() >= self.size)], None

    def decompress(self, tensors, ctx):
        return tensors[0]


@cases.on("ddp", each=BOTH)
def a_registered_method_follows_the_rule(site, spec):
    name = f"abovesize{BOTH.index(spec)}"
    register_method(name)(type(name, (AboveSize,), {}))
    run = Run(site, spec.replace("topk:0.1", f"{name}:1.5")).train(10)
    Expected(spec.replace("topk:0.1", "threshold:1.5"), site.size).train(10).assert_met_by(run)


@cases.on("ddp", each=[("none", None), (None, "none"), ("none", "topk:0.01,every=5"), (None, None), ("off", "topk")])
def without_every_enable_averages_gradients_and_the_new_calls_do_nothing(site, spec, variable):
    with mock.patch.dict(os.environ, {"GRACE_DL": variable} if variable else {}):
        run = Run(site, spec).train(2)
    weights = run.weights()
    assert_identical(run.shared(), weights)
    assert_identical(run.settled(), weights)
    Expected("none,every=1,outer_lr=1", site.size).train(2).assert_met_by(run)
    assert run.grace.stats()["steps"] == (2 if "none" in (spec, variable) else 0)


@cases.on("ddp", "plain")
def the_environment_may_ask_for_updates(site):
    with mock.patch.dict(os.environ, GRACE_DL=f"{SPEC},timeout={SECONDS}"):
        run = Run(site, None)
    Expected(SPEC, site.size).train(4).assert_met_by(run.train(4))

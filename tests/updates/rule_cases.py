"""The rule itself, against its statement in NumPy and against training without grace_dl."""

from functools import partial

import numpy as np
import torch

from support.update_rule import Rule, assert_follows
from updates.harness import (
    ADAMW,
    SECONDS,
    SHAPES,
    Cases,
    Driven,
    Expected,
    Net,
    Run,
    arrays,
    assert_close,
    assert_identical,
    mean,
    noise,
)

cases = Cases()
METHODS = [
    *("none", "fp16", "bf16", "topk:0.1", "topk:0.1,bits=2", "topk:0.2,bits=8", "randomk:0.2", "threshold:1.5"),
    *("adaq:0.2", "efsignsgd", "onebit", "qsgd:127", "natural", "u8bit", "sketch:8", "inceptionn", "powersgd:2"),
]
ONE_OF_EACH_COLLECTIVE = ["none", "fp16", "bf16", "topk:0.1,bits=2", "threshold:1.5", "powersgd:2"]
BARE = "every=2,outer_lr=1.4"
FULL = "every=2,outer_lr=0.7,outer_momentum=0.6,overlap=true"
OUTER = ["every=1,outer_lr=1", "every=3,outer_lr=0.7,outer_momentum=0.9", "every=1,outer_lr=1.4,overlap=true"]
DENSE_BYTES = 4 * sum(int(np.prod(shape)) for shape in SHAPES.values())


def assert_run_follows(run, spec_of, steps=7):
    start, history = run.weights(), []
    for step in range(steps):
        gradients = noise(step, run.site.rank)
        stepped = {name: own.astype(np.float32) - gradients[name] for name, own in run.weights().items()}
        history.append((stepped, run.train().weights(), run.shared()))
    by_step = list(zip(*run.site.gather(history)))
    for ranks in by_step:
        for _, _, shared in ranks:
            assert_identical(shared, ranks[0][2])
    for place, name in enumerate(start):
        seen = [[[own[part][name] for own in ranks] for part in range(3)] for ranks in by_step]
        assert_follows(Rule(spec_of(name), start[name], place), [(a, b, shared[0]) for a, b, shared in seen], name)


@cases.on("plain", each=[f"{method},{BARE}" for method in METHODS])
@cases.on("ddp", each=[f"{method},{FULL}" for method in METHODS])
@cases.on("horovod", "byteps", each=[f"{method},{FULL}" for method in ONE_OF_EACH_COLLECTIVE])
@cases.on(each=[f"{method},{outer}" for method in ("none", "topk:0.1,bits=2") for outer in OUTER])
@cases.on("ddp", "horovod", each=[f"topk:0.1,{FULL},communicator=broadcast", f"none,{FULL},communicator=allgather"])
@cases.on(each=[f"qsgd:127,{BARE},seed=5,bucket_mb=0.0001", f"randomk:0.2,{FULL},bucket_mb=0.0001"])
def follows_the_rule(site, spec):
    assert_run_follows(Run(site, spec), lambda name: spec)


@cases.on(each=[BARE, FULL])
def each_layer_follows_the_rule_with_its_own_method(site, outer):
    methods = {"matrix": "topk:0.1,bits=4", "bias": "none", "conv": "onebit", "scalar": "onebit", "empty": "none"}
    layers = {"conv": "onebit", "bi*": "qsgd:127", "sca*": "onebit"}
    grace = site.job.grace(f"topk:0.1,bits=4,skip=bias,{outer},timeout={SECONDS}", layers=layers)
    assert_run_follows(Run(site, grace), lambda name: f"{methods[name]},{outer}")


@cases.on()
def diloco_is_dense_with_nesterovs_momentum(site):
    run = Run(site, "diloco:3,outer_lr=0.8")
    assert run.grace.outer_momentum > 0
    assert_run_follows(run, lambda name: f"none,every=3,outer_lr=0.8,outer_momentum={run.grace.outer_momentum}")


@cases.on("plain", "horovod")
def rounds_are_dense_during_the_warm_up(site):
    run = Run(site, "topk:0.1,every=2,outer_lr=1,warmup_steps=4").train(4)
    Expected("none,every=2,outer_lr=1", site.size).train(4).assert_met_by(run)
    before = run.shared()["matrix"]
    assert 96 <= (run.train(2).shared()["matrix"] != before).sum() <= 3 * 96


@cases.on()
def with_plain_sgd_at_every_step_it_is_data_parallel_sgd(site):
    sgd = partial(torch.optim.SGD, lr=0.3)
    run, alone = Run(site, "none,every=1,outer_lr=1", Net(False), sgd).train(6), Net(False)
    optimizer = sgd(alone.parameters())
    for step in range(6):
        optimizer.zero_grad()
        (sum(alone(step, rank) for rank in range(site.size)) / site.size).backward()
        optimizer.step()
    for weights in site.gather(run.weights()):
        assert_close(weights, arrays(alone.named_parameters()))


@cases.on(each=["SGD", "AdamW"])
def dense_rounds_are_local_sgd(site, kind):
    make = partial(torch.optim.SGD, lr=0.1, momentum=0.9) if kind == "SGD" else partial(ADAMW, eps=1e-3)
    run, nets = Run(site, "none,every=3,outer_lr=1", Net(False), make).train(7), [Net(False) for _ in range(site.size)]
    optimizers = [make(net.parameters()) for net in nets]
    for step in range(7):
        for rank, (net, optimizer) in enumerate(zip(nets, optimizers)):
            optimizer.zero_grad()
            net(step, rank).backward()
            optimizer.step()
        for copies in zip(*(net.parameters() for net in nets)) if step % 3 == 2 else ():
            average = torch.stack(copies).mean(0)
            for each in copies:
                each.data.copy_(average)
    for weights, net in zip(site.gather(run.weights()), nets):
        assert_close(weights, arrays(net.named_parameters()))


@cases.on(each=[f"topk:0.1,bits=2,{BARE}", f"topk:0.1,bits=2,{FULL}"])
def settle_sends_all_that_is_left_and_training_goes_on(site, spec):
    run, expected = Run(site, spec).train(5), Expected(spec, site.size).train(5)
    settled = run.settled()
    expected.settle().assert_met_by(run)
    site.assert_agreed(settled)
    assert_identical(run.shared(), settled)
    assert_close(run.settled(), settled, tolerance=1e-7)
    site.assert_agreed(run.train(5).shared())
    assert not np.array_equal(run.shared()["matrix"], settled["matrix"])


@cases.on("ddp", each=[f"{method},overlap=true" for method in METHODS])
def at_an_outer_rate_of_one_nothing_is_lost(site, spec):
    ended = Run(site, f"{spec},every=2,outer_lr=1").train(7).settled()
    moves = [mean([noise(step, rank) for rank in range(site.size)]) for step in range(7)]
    # The rounding of a sum in 16 bits is the one exception.
    tolerance = {"fp16": 5e-3, "bf16": 4e-2}.get(spec[:4], 2e-5)
    expected = {name: start - sum(move[name] for move in moves) for name, start in noise("start").items()}
    assert_close(ended, expected, tolerance=tolerance)


@cases.on()
def the_first_step_starts_from_rank_0s_latest_weights(site):
    spec = f"topk:0.1,{BARE}"
    run = Run(site, spec, Driven(noise("built", site.rank)))
    for name, value in noise("loaded", site.rank).items():
        getattr(run.module, name).data.copy_(torch.tensor(value))
    Expected(spec, site.size, noise("loaded", 0)).train(3).assert_met_by(run.train(3))


@cases.on()
def stats_count_every_step_and_only_rounds_send(site):
    run, seen = Run(site, "topk:0.05,every=3,outer_lr=1"), []
    for _ in range(6):
        seen.append(run.train().grace.stats())
    assert [each["steps"] for each in seen] == [1, 2, 3, 4, 5, 6]
    assert [each["dense_bytes"] for each in seen] == [DENSE_BYTES * steps for steps in range(1, 7)]
    sent = np.diff([0, *(each["sent_bytes"] for each in seen)])
    entries = 48 + 6 + 10 + 1
    assert not sent[[0, 1, 3, 4]].any() and all(8 * entries <= each < 8 * entries + 200 for each in sent[[2, 5]]), sent


@cases.on("ddp", each=["topk:0.1,bits=2,every=1", "topk:0.1,bits=2,every=5,overlap=true", "diloco:5"])
def the_defaults_learn_and_the_ranks_agree(site, spec):
    run = Run(site, spec, Net(False), ADAMW)

    def loss():
        return sum(run.module(step, rank).item() for step in range(10) for rank in range(site.size))

    before = loss()
    site.assert_agreed(run.train(30).shared())
    site.assert_agreed(run.settled())
    assert loss() < 0.97 * before

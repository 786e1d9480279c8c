"""What training scripts do around their steps: metrics, copies, ties, swapping weights, and turning the mode off."""

import copy
import pickle

import pytest
import torch
from torch import nn

from grace_dl.dist import enable
from updates.harness import (
    UNIT_SGD,
    Cases,
    Driven,
    Expected,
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
SPEC = "topk:0.1,every=2,outer_lr=1.5,outer_momentum=0.5"


def mean_gradient(site, step):
    return mean([noise(step, rank) for rank in range(site.size)])


@cases.on("horovod")
def unnamed_collectives_of_the_script_meet_their_own(site):
    run = Run(site, f"{SPEC},overlap=true")
    for step in range(20):
        run.train()
        assert site.job.upstream.allreduce(torch.tensor([3.0 * step + site.rank])).item() == pytest.approx(3 * step + 1)
    Expected(f"{SPEC},overlap=true", site.size).train(20).assert_met_by(run)


@cases.on("plain")
def parameters_in_the_same_memory_are_stepped_once(site):
    module = Driven()
    module.twin = nn.Parameter(module.matrix.data)
    run, expected = Run(site, SPEC, module), Expected(SPEC, site.size).train(4)
    for step in range(4):
        for name, gradient in tensors(noise(step, site.rank)).items():
            getattr(module, name).grad = gradient
        run.optimizer.step()
    assert_close({"twin": run.weights()["twin"]}, {"twin": expected.held["matrix"][site.rank]})


@cases.on("plain")
def parameters_that_share_a_part_of_their_memory_are_refused(site):
    module = Driven()
    module.rows = nn.Parameter(module.matrix.data[2:4])
    assert "'matrix' and 'rows'" in error_of(lambda: Run(site, SPEC, module))


@cases.on("ddp", each=["off", "none"])
def another_spec_settles_and_ends_the_exchange(site, spec):
    run = Run(site, SPEC).train(3)
    enable(run.model, spec, run.optimizer)
    settled = {name: held[0] for name, held in Expected(SPEC, site.size).train(3).settle().held.items()}
    moves = [mean_gradient(site, step) for step in range(3, 7)]
    assert_close(run.train(4).weights(), {name: settled[name] - sum(each[name] for each in moves) for name in settled})


@cases.on("ddp")
def a_copy_of_the_wrapper_is_plain_ddp(site):
    model = Run(site, SPEC).train(3).model
    assert b"grace_dl." not in pickle.dumps(model)
    other = copy.deepcopy(model)
    other.zero_grad()
    other(7, site.rank).backward()
    assert_close(arrays({name: each.grad for name, each in other.module.named_parameters()}), mean_gradient(site, 7))


@cases.on("ddp", "horovod")
def other_weights_that_are_swapped_in_and_out_change_nothing(site):
    run = Run(site, SPEC).train(3)
    own = copy.deepcopy(run.module.state_dict())
    for weights in (tensors(noise("average")), own):
        run.module.load_state_dict(weights)
    Expected(SPEC, site.size).train(7).assert_met_by(run.train(4))


@cases.on("plain", each=[0, 1])
def settle_gives_all_ranks_what_one_has_loaded(site, loader):
    run, loaded = Run(site, SPEC).train(3), {name: each + 20 for name, each in noise("best").items()}
    if site.rank == loader:
        run.module.load_state_dict(tensors(loaded))
    assert_identical(run.settled(), loaded)


@cases.on("plain")
def a_load_inside_shared_weights_warns(site):
    run = Run(site, SPEC).train(3)
    with warnings_given() as messages, run.grace.shared_weights():
        run.module.load_state_dict(tensors(noise("best")))
    assert ["dropped" in each for each in messages] == [True]


@cases.on("plain", each=[True, False])
def steps_that_are_never_counted_warn(site, is_listed):
    module = Driven()
    stepping, idle = UNIT_SGD(module.parameters()), UNIT_SGD(module.parameters())
    enable(module, SPEC, [stepping, idle] if is_listed else idle)
    with warnings_given() as messages:
        for _ in range(30):
            stepping.step()
    assert ["drift apart" in each for each in messages] == [True]

"""Saving and resuming."""

import copy
from pathlib import Path

import numpy as np
import torch

from updates.harness import (
    ADAMW,
    Cases,
    Driven,
    Expected,
    Net,
    Run,
    assert_identical,
    error_of,
    noise,
    read,
    warnings_given,
)

cases = Cases()
SPEC = "topk:0.1,every=3,outer_lr=1.4,outer_momentum=0.5"
BOTH = [SPEC, f"{SPEC},overlap=true"]
OTHERS = [
    *("topk:0.1,bits=2,every=3", "topk:0.1,bits=2,every=3,overlap=true", "diloco:3,overlap=true"),
    *(f"{method},every=3,overlap=true" for method in ("powersgd:2", "qsgd:127", "randomk:0.2", "threshold:0.02")),
]
#: Each rank's `Run.save()` after seven steps from `small_start()` under `BOTH[1]`, as this mode first wrote it.
KEPT = Path(__file__).with_name("format1.pt")


def resumed_exactly(site, spec, stop, make, gathered=False, order=("model", "optimizer", "grace")):
    straight = Run(site, spec, make(0), ADAMW).train(stop)
    file = straight.save(gathered)
    resumed = Run(site, spec, make(1), ADAMW).load(file, order)
    ends = [(run.train(10 - stop).everything(), run.shared(), run.grace.stats()) for run in (straight, resumed)]
    for theirs, ours in site.gather(ends):
        assert_identical(ours[0], theirs[0])
        assert_identical(ours[1], theirs[1])
        assert ours[2] == theirs[2]


@cases.on(each=[(BOTH[0], 7, False), (BOTH[1], 7, True)])
@cases.on("plain", each=[(spec, stop, False) for spec in BOTH for stop in (2, 6)])
@cases.on("ddp", each=[(spec, 7, bool(place % 2)) for place, spec in enumerate(OTHERS)])
def a_resume_with_each_ranks_state_is_exact(site, spec, stop, gathered):
    # The running statistics are summed, and the upstreams add three ranks up in any order.
    resumed_exactly(site, spec, stop, lambda seed: Net(not site.is_upstream, seed), gathered)


@cases.on()
def the_state_may_be_loaded_before_the_weights(site):
    resumed_exactly(site, BOTH[1], 7, lambda seed: Net(False, seed), order=("grace", "optimizer", "model"))


@cases.on("ddp", "horovod", each=BOTH)
def a_resume_of_bfloat16_weights_is_exact(site, spec):
    resumed_exactly(site, spec, 7, lambda seed: Net(False, seed).bfloat16())


@cases.on(each=[("model", "grace"), ("grace", "model")])
def a_running_job_rolls_back_with_a_round_in_flight(site, *order):
    run = Run(site, BOTH[1]).train(4)
    file = run.save()
    Expected(BOTH[1], site.size).train(10).assert_met_by(run.train(3).load(file, order).train(6))


@cases.on(each=BOTH)
def a_state_saved_before_the_first_step_loads(site, spec):
    run = Run(site, spec).load(Run(site, spec).save())
    Expected(spec, site.size).train(7).assert_met_by(run.train(7))


@cases.on(each=[(spec, where) for spec in BOTH for where in ("everywhere", "on rank 0")])
def rank_0s_checkpoint_alone_resumes(site, spec, where):
    file = site.gather(Run(site, spec).train(7).save())[0]
    run = Run(site, spec, Driven(noise("built", site.rank)))
    with warnings_given():
        if where == "everywhere" or site.rank == 0:
            run.load(file)
        if where != "everywhere":
            site.broadcast(run.module)
        run.steps = 7
        run.train(6)
    Expected(spec, site.size).train(7).continue_from(0, site.size).train(6).assert_met_by(run)
    assert site.gather(run.grace.stats()["steps"]) == [13] * site.size


@cases.on("plain", each=[(spec, saving, loading) for spec in BOTH for saving, loading in ((3, 2), (2, 3))])
def a_gathered_state_resumes_on_another_number_of_ranks(site, spec, saving, loading):
    """With rank 0's weights. After settle() those hold all that any rank has learnt."""
    groups, files, ends = {2: torch.distributed.new_group([0, 1]), 3: None}, None, None
    if site.rank < saving:
        run = Run(site, spec, group=groups[saving]).train(7)
        files = [run.save(gathered=True)]
        run.grace.settle()
        files.append(run.save(gathered=True))
    files = site.gather(files)[0]
    if site.rank < loading:
        runs = [Run(site, spec, Driven(noise("built")), group=groups[loading]).load(file) for file in files]
        ends = [(run.train(6).weights(), run.shared()) for run in runs]
    ends = site.gather(ends)[:loading]
    for place, expected in enumerate([Expected(spec, saving).train(7), Expected(spec, saving).train(7).settle()]):
        expected.continue_from(0, loading).train(6).assert_met([own[place] for own in ends])


def _tensors_in(state):
    """Each one that has values, with the container and the key under which it stands."""
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(value, (dict, list)):
            yield from _tensors_in(value)
        elif torch.is_tensor(value) and value.numel():
            yield state, key


def _damaged(state):
    for place in range(len(list(_tensors_in(state)))):
        for change in (lambda tensor: tensor + 1, lambda tensor: tensor.flatten()[1:], None):
            edited = copy.deepcopy(state)
            holder, key = list(_tensors_in(edited))[place]
            if change:
                holder[key] = change(holder[key])
            else:
                del holder[key]
            yield edited
    for key in state:
        yield {name: value for name, value in state.items() if name != key}
    yield {**state, "format": 99}


@cases.on("ddp", "horovod")
def a_damaged_or_foreign_state_is_refused_and_changes_nothing(site):
    other_model = Run(site, BOTH[1], Net(), ADAMW).train(4).grace.state_dict()
    of_gradients = site.job.grace("topk:0.1")
    of_gradients.step(torch.ones(24, 40), "matrix")
    run = Run(site, BOTH[1]).train(4)
    state = read(run.save())["grace"]
    run.train(3)
    bad = [*_damaged(state), other_model, of_gradients.state_dict()]
    refusals = [error_of(lambda each=each: run.grace.load_state_dict(each)) for each in bad]
    refusals.append(error_of(lambda: of_gradients.load_state_dict(state)))
    assert len(refusals) > 30 and all(each.startswith("CheckpointError") for each in refusals), refusals
    Expected(BOTH[1], site.size).train(10).assert_met_by(run.train(3))


@cases.on("plain")
def a_state_is_a_copy_and_loading_it_makes_another(site):
    run = Run(site, BOTH[1]).train(4)
    state, model = run.grace.state_dict(), copy.deepcopy(run.module.state_dict())
    for _ in range(2):
        run.train(5).module.load_state_dict(model)
        run.grace.load_state_dict(state)
        run.steps = 4
    Expected(BOTH[1], site.size).train(10).assert_met_by(run.train(6))


@cases.on()
def the_state_is_one_copy_of_the_weights_and_a_second_with_momentum(site):
    size = sum(each.size for each in noise("start").values())
    for spec, copies in (("topk:0.1,every=3,outer_lr=1", 1), (SPEC, 2)):
        state = Run(site, spec).train(4).grace.state_dict()
        assert sum(holder[key].numel() for holder, key in _tensors_in(state)) == copies * size


def small_start():
    return {name: each for name, each in noise("start").items() if name != "matrix"}


@cases.on("ddp", "horovod")
def the_kept_checkpoint_still_resumes(site):
    run = Run(site, BOTH[1], Driven({name: np.zeros_like(each) for name, each in small_start().items()}))
    run.load(torch.load(KEPT, weights_only=True)[site.rank]).train(5)
    Expected(BOTH[1], site.size, small_start()).train(12).assert_met_by(run)

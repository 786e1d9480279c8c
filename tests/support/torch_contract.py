"""What a wrapped torch optimizer promises on every upstream. Each check asserts on every rank."""

import copy
import functools
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from grace_dl.torch.helper import grace_from_params
from support.torch_loops import MODERN, Unwrapped, Wrapped, set_gradients, started, update_by_hand
from support.torch_scenarios import SPEC, network, sgd, weights

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def modern_check(function):
    return check(function) if MODERN else function


def cases(upstream):
    return {each.__name__: lambda each=each: each(upstream) for each in CHECKS}


def warnings_of(action):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in warned if "thrown away" in str(each.message)]


@check
def changing_gradients_in_place_is_no_new_step(upstream):
    job = Wrapped(upstream, SPEC)
    model, optimizer = started(job)
    for step in range(5):
        set_gradients(job, model, step, in_place=True)
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.synchronize()
        optimizer.step() if step % 2 else update_by_hand(model, through_data=True)
        assert optimizer.grace.stats()["steps"] == step + 1


@check
def a_layer_unfrozen_between_two_passes_on_one_rank(upstream):
    job = Wrapped(upstream, "none")
    model = network()
    model[0].bias.requires_grad_(False)
    optimizer = job.wrap(sgd(model.parameters()), model)
    job.train(model, optimizer)
    optimizer.zero_grad()
    job.loss(model, 0).backward()
    model[0].bias.requires_grad_(True)
    if upstream.rank() == 0:
        model[0].bias.sum().backward()
    optimizer.synchronize()
    np.testing.assert_allclose(model[0].bias.grad, 1 / upstream.size(), rtol=1e-6)


@check
def a_stock_optimizer_warns_of_a_layer_that_it_does_not_exchange(upstream):
    job, model = Wrapped(upstream, None), network()
    model[0].bias.requires_grad_(False)
    optimizer = job.wrap(sgd(model.parameters()), model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A parameter was unfrozen")
        job.train(model, optimizer)
    model[0].bias.requires_grad_(True)
    with pytest.warns(UserWarning, match="unfrozen or added"):
        job.train(model, optimizer)


@check
def assigning_another_grace_object_warns(upstream):
    job = Wrapped(upstream, SPEC)
    model, optimizer = started(job)
    optimizer.grace = grace_from_params("qsgd")
    with pytest.warns(UserWarning, match="has no effect"):
        job.train(model, optimizer)


@check
def lost_hooks_come_back(upstream):
    job = Wrapped(upstream, SPEC)
    model, optimizer = started(job)
    model.double().float()
    job.train(model, optimizer)
    model.double().float()
    job.train(model, optimizer, [0])
    with mock.patch.object(optimizer.grace, "send_step", wraps=optimizer.grace.send_step) as send:
        job.loss(model, 0).backward()
        assert send.call_count == 4
    optimizer.step()


@check
def an_older_optimizer_refuses_gradients_that_the_newer_has_sent(upstream):
    for spec in (None, SPEC):
        job = Wrapped(upstream, spec)
        model, older = started(job)
        newer = job.wrap(sgd(model.parameters()), model)
        before = job.train(model, newer)
        job.loss(model, 0).backward()
        with pytest.raises(RuntimeError, match="zero_grad"):
            older.step()
        np.testing.assert_array_equal(weights(model), before)
        newer.step()


@check
def a_copy_refuses_to_step(upstream):
    for spec in (None, SPEC):
        with pytest.raises(RuntimeError, match="Pass it to DistributedOptimizer"):
            copy.deepcopy(started(Wrapped(upstream, spec))[1]).step()


def gan(job, generator_backward):
    generator, critic = network(1), network(2)
    of_generator, of_critic = (job.wrap(sgd(model.parameters()), model) for model in (generator, critic))
    for step in range(4):
        job.train(critic, of_critic, [step])
        of_generator.zero_grad()
        loss = functools.partial(job.loss, nn.Sequential(generator, critic), step)
        generator_backward(loss, generator, critic, of_critic)
        of_generator.step()
    return weights(critic)


@check
def a_gradient_that_is_thrown_away_warns_once(upstream):
    def zero_in_place(critic, _):
        for parameter in critic.parameters():
            parameter.grad.zero_()

    def set_to_none(critic, _):
        for parameter in critic.parameters():
            parameter.grad = None

    for clear in (lambda _, optimizer: optimizer.zero_grad(), zero_in_place, set_to_none):
        for spec, expected in ((SPEC, 1), ("qsgd", 0), ("none", 0)):

            def program(job=Wrapped(upstream, spec), clear=clear):  # noqa: B008
                model, optimizer = started(job)
                for step in range(6):
                    job.loss(model, step).backward()
                    optimizer.synchronize() if step % 2 else optimizer.step()
                    clear(model, optimizer)

            messages = warnings_of(program)
            assert len(messages) == expected, (spec, clear, messages)
            assert all("inputs=" in message and "requires_grad_(False)" in message for message in messages)


@check
def the_cures_keep_a_generators_gradient_from_the_critic(upstream):
    def thrown_away(loss, generator, critic, of_critic):
        loss().backward()
        of_critic.synchronize()

    def frozen(loss, generator, critic, of_critic):
        critic.requires_grad_(False)
        value = loss()
        critic.requires_grad_(True)
        value.backward()

    def with_inputs(loss, generator, critic, of_critic):
        loss().backward(inputs=list(generator.parameters()))

    job, results = Wrapped(upstream, SPEC), []
    critic = network(2)
    alone = job.train(critic, job.wrap(sgd(critic.parameters()), critic), range(4))
    assert len(warnings_of(lambda: results.append(gan(job, thrown_away)))) == 1
    assert not np.allclose(results[-1], alone)
    for cure in (frozen, with_inputs) if MODERN else (frozen,):
        assert not warnings_of(lambda cure=cure: results.append(gan(job, cure)))
        np.testing.assert_array_equal(results[-1], alone)


@check
def no_warning_for_an_overflow_or_for_accumulation(upstream):
    def program():
        job = Wrapped(upstream, SPEC)
        model, optimizer = started(job)
        for step in range(4):
            optimizer.zero_grad()
            for part in range(2):
                job.loss(model, step + part, overflow=step == 2).backward()
                optimizer.synchronize()
            if torch.isfinite(model[0].weight.grad).all():
                optimizer.step()

    assert not warnings_of(program)


@modern_check
def complex_parameters_go_dense(upstream):
    def trained(job):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6, dtype=torch.complex64), nn.Linear(6, 6, dtype=torch.complex64))
        if isinstance(job, Wrapped):
            model[0].weight.data += upstream.rank()
            upstream.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = job.wrap(sgd(model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            job.loss(model, step).backward()
            optimizer.step()
        return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()])

    torch.testing.assert_close(trained(Wrapped(upstream, SPEC)), trained(Unwrapped(upstream.size())))


@check
def broadcasting_a_new_optimizer_changes_only_hyperparameters(upstream):
    for spec in (None, SPEC):
        for kind in (torch.optim.AdamW, torch.optim.SGD, torch.optim.LBFGS):
            model = network()
            original = kind(model.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.StepLR(original, 1, 0.5)
            optimizer, group = Wrapped(upstream, spec).wrap(original, model), original.param_groups[0]
            gradient = model[0].bias.grad
            group["lr"] = 0.3 + upstream.rank()
            upstream.broadcast_optimizer_state(optimizer, root_rank=1)
            assert optimizer.param_groups[0] is group and group["lr"] == 1.3
            assert not optimizer.state and model[0].bias.grad is gradient
            np.testing.assert_array_equal(weights(model), weights(network()))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                scheduler.step()
            assert optimizer.param_groups[0]["lr"] == 0.65


class Counting(torch.optim.SGD):
    count = 0

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


@check
def every_rank_takes_the_roots_state(upstream):
    def adam(steps):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        Unwrapped(1).train(model, optimizer, range(steps))
        if steps == 2:
            optimizer.state[model[0].bias].update(wide=torch.tensor([1 + 1e-12], dtype=torch.float64), label="text")
        return optimizer

    def values(optimizer):
        states = [optimizer.state.get(parameter, {}) for parameter in optimizer.param_groups[0]["params"]]
        return [{key: np.asarray(value).tolist() for key, value in state.items()} for state in states]

    for of_root, of_others in ((2, 0), (0, 1), (2, 1)):
        optimizer = adam(of_root if upstream.rank() == 1 else of_others)
        upstream.broadcast_optimizer_state(optimizer, root_rank=1)
        assert values(optimizer) == values(adam(of_root))
    optimizer = Counting(network().parameters(), lr=0.1)
    optimizer.count = 5 + upstream.rank()
    upstream.broadcast_optimizer_state(optimizer, root_rank=0)
    assert optimizer.count == 5


@check
def a_root_with_other_parameters_is_an_error(upstream):
    model = network()
    optimizer = sgd((model if upstream.rank() else model[0]).parameters())
    if not upstream.rank():
        upstream.broadcast_optimizer_state(optimizer, root_rank=0)
        return
    with pytest.raises(ValueError, match="same optimizer on all ranks"):
        upstream.broadcast_optimizer_state(optimizer, root_rank=0)


@check
def every_form_of_the_second_argument(upstream):
    wrap, job = upstream.DistributedOptimizer, Wrapped(upstream, None)

    def trained(make):
        model = network()
        optimizer = make(sgd(model.parameters()), model.named_parameters())
        return optimizer, job.train(model, optimizer)

    _, dense = trained(lambda o, n: wrap(o, n))
    for off in (None, "", " Off ", "OFF", grace_from_params("off")):
        for make in (lambda o, n, off=off: wrap(o, off, n, 1), lambda o, n, off=off: wrap(o, n, grace=off)):
            optimizer, result = trained(make)
            np.testing.assert_array_equal(result, dense)
            assert optimizer.grace.is_off and optimizer.grace.stats()["steps"] == 0
            optimizer.grace.load_state_dict(optimizer.grace.state_dict())
    with mock.patch.dict(sys.modules, {"grace_dl": None}):
        np.testing.assert_array_equal(trained(lambda o, n: wrap(o, "off", n))[1], dense)
    half = upstream.Compression.fp16
    assert wrap(sgd(network().parameters()), None, half)._compression is half
    assert wrap(sgd(network().parameters()), "off", compression=half)._compression is half

    _, sparse = trained(lambda o, n: wrap(o, SPEC, n))
    settings = {"compressor": "topk", "compress_ratio": 0.25, "memory": "residual"}
    assert not np.allclose(sparse, dense)
    for make in (lambda o, n: wrap(o, settings, n), lambda o, n: wrap(o, n, grace=settings)):
        np.testing.assert_array_equal(trained(make)[1], sparse)
    with pytest.raises(ValueError, match="named_parameters"):
        trained(lambda o, n: wrap(o, dict(n)))

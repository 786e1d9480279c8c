"""Training loops that people write, each run on real ranks with a wrapped optimizer and in one process without.

A loop is `loop(job) -> numbers`. `Unwrapped` minimises the mean of all ranks' losses, which an exchange that loses
nothing must match.
"""

import contextlib
import copy
import functools
import inspect
import pickle
import warnings

import numpy as np
import torch
from torch import nn

from support.torch_scenarios import SPEC, batch, network, sgd, weights

MODERN = hasattr(torch, "compile")
#: The spec for each way of wrapping.
WRAPPINGS = {"stock": None, "lossless": "none", "lossy": SPEC}
LOOPS = []


class Unwrapped:
    def __init__(self, size):
        self.ranks = range(size)

    def wrap(self, optimizer, model):
        return optimizer

    def loss(self, model, step, overflow=False):
        losses = [
            model(batch(rank, step).to(next(model.parameters()).dtype)).abs().pow(2).mean()
            * (float("inf") if overflow and rank == 1 else 1)
            for rank in self.ranks
        ]
        return sum(losses) / len(losses)

    def synchronize(self, optimizer):
        pass

    def skip_synchronize(self, optimizer):
        return contextlib.nullcontext()

    def use_scaler(self, optimizer, scaler):
        pass

    def train(self, model, optimizer, steps=range(3)):
        for step in steps:
            optimizer.zero_grad()
            self.loss(model, step).backward()
            optimizer.step()
        return weights(model)


class Wrapped(Unwrapped):
    def __init__(self, upstream, spec):
        self.upstream, self.spec, self.ranks = upstream, spec, [upstream.rank()]

    def wrap(self, optimizer, model):
        options = {"grace": self.spec} if self.spec else {}
        return self.upstream.DistributedOptimizer(optimizer, named_parameters=model.named_parameters(), **options)

    def synchronize(self, optimizer):
        optimizer.synchronize()

    def skip_synchronize(self, optimizer):
        return optimizer.skip_synchronize()

    def use_scaler(self, optimizer, scaler):
        if self.spec:
            optimizer.grace.use_scaler(scaler)


def loop(function):
    LOOPS.append(function)
    return function


def modern_loop(function):
    return loop(function) if MODERN else function


def started(job, make=sgd):
    model = network()
    return model, job.wrap(make(model.parameters()), model)


def set_gradients(job, model, step, in_place):
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(job.loss(model, step), model.parameters())):
        if in_place and parameter.grad is not None:
            parameter.grad.copy_(gradient)
        else:
            parameter.grad = gradient.contiguous()


def update_by_hand(model, through_data):
    with torch.no_grad():
        for parameter in model.parameters():
            (parameter.data if through_data else parameter).sub_(0.1 * parameter.grad)


@loop
def no_hook_fires(job):
    results = []
    for in_place in (False, True):
        for through_data in (False, True):
            model, optimizer = started(job)
            for step in range(5):
                set_gradients(job, model, step, in_place)
                job.synchronize(optimizer)
                update_by_hand(model, through_data)
            results.append(weights(model))
    return np.concatenate(results)


@loop
def no_hook_fires_and_the_loop_stops_replacing_its_gradients(job):
    model, optimizer = started(job)
    for step in range(6):
        set_gradients(job, model, step, in_place=step > 2)
        job.synchronize(optimizer)
        update_by_hand(model, through_data=True)
    return weights(model)


@loop
def gradients_replaced_without_an_update(job):
    (model, optimizer), seen = started(job), []
    for step in range(3):
        set_gradients(job, model, step, in_place=False)
        job.synchronize(optimizer)
        seen.append(model[0].weight.grad.reshape(-1).numpy().copy())
    return np.concatenate(seen)


@loop
def update_by_hand_while_a_rank_has_no_gradient(job):
    model, optimizer = started(job)
    for step in range(4):
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.zero_()
        for rank in job.ranks:
            if (rank, step) != (1, 2):
                (model(batch(rank, step)).pow(2).mean() / len(job.ranks)).backward()
        job.synchronize(optimizer)
        update_by_hand(model, through_data=True)
    return weights(model)


@loop
def a_rank_has_no_gradient_after_a_skipped_step(job):
    model, optimizer = started(job)
    for step in range(4):
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.zero_()
        for rank in job.ranks:
            if (rank, step) != (1, 2):
                (model(batch(rank, step)).pow(2).mean() * (np.inf if step == 1 else 1 / len(job.ranks))).backward()
        job.synchronize(optimizer)
        if step != 1:
            update_by_hand(model, through_data=False)
    return weights(model)


@loop
def no_hook_fires_after_a_skipped_step(job):
    model, optimizer = started(job)
    for step in range(4):
        set_gradients(job, model, step, in_place=True)
        job.synchronize(optimizer)
        if step != 1:
            update_by_hand(model, through_data=False)
    return weights(model)


@loop
def hooks_lost_between_two_backward_passes(job):
    model, optimizer = started(job)
    job.loss(model, 0).backward()
    job.synchronize(optimizer)
    model.double().float()
    job.loss(model, 1).backward()
    optimizer.step()
    return job.train(model, optimizer)


class Signed(torch.optim.Optimizer):
    def __init__(self, parameters, size, floor=0.0):
        super().__init__(parameters, {})
        self.size, self.floor = size, floor

    def step(self, factor=1.0):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(factor * self.size * parameter.grad.clamp(min=self.floor))


@loop
def subclass_with_arguments(job):
    model = network()
    original = Signed(model.parameters(), 0.1, floor=-0.01)
    optimizer = job.wrap(original, model)
    assert isinstance(optimizer, Signed) and type(optimizer).__name__ == "Signed"
    job.train(model, optimizer)
    original.size = 0.3
    optimizer.zero_grad()
    job.loss(model, 5).backward()
    optimizer.step(factor=2.0)
    return weights(model)


@loop
def state_and_schedulers(job):
    model = network()
    original = sgd(model.parameters())
    Unwrapped(1).train(model, original)
    schedulers = [torch.optim.lr_scheduler.StepLR(original, 1, 0.5)]
    optimizer = job.wrap(original, model)
    schedulers.append(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9))
    for step in range(4):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*optimizer.step")
            job.train(model, optimizer, [step])
            for scheduler in schedulers:
                scheduler.step()
        holder = (optimizer, original)[step % 2]
        holder.load_state_dict(copy.deepcopy(holder.state_dict()))
    return np.append(weights(model), [each.param_groups[0]["lr"] for each in (original, optimizer)])


@loop
def original_steps_after_the_exchange(job):
    model = network()
    original = sgd(model.parameters())
    optimizer = job.wrap(original, model)
    for step in range(3):
        original.zero_grad()
        job.loss(model, step).backward()
        job.synchronize(optimizer)
        original.step()
    return weights(model)


@modern_loop
def step_hooks(job):
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    model, seen = network(), []

    def note(label):
        return lambda *_: seen.extend([label, 0 if model[0].bias.grad is None else model[0].bias.grad.sum().item()])

    def register(optimizer, label):
        optimizer.register_step_pre_hook(note(label))
        optimizer.register_step_post_hook(note(label + 1))
        optimizer.register_state_dict_pre_hook(note(label + 2))
        optimizer.register_load_state_dict_post_hook(note(label + 3))

    original = sgd(model.parameters())
    register(original, 10)
    optimizer = job.wrap(original, model)
    register(optimizer, 20)
    with register_optimizer_step_pre_hook(note(30)), register_optimizer_step_post_hook(note(31)):
        for step in range(3):
            job.train(model, optimizer, [step])
            optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad(set_to_none=False)
    return np.array(seen)


@loop
def closures(job):
    results = []
    for make in (sgd, lambda parameters: torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")):
        model, optimizer = started(job, make)
        for step in range(2):

            def closure(step=step, model=model, optimizer=optimizer):
                optimizer.zero_grad()
                loss = job.loss(model, step)
                loss.backward()
                return loss

            optimizer.step(closure) if step else optimizer.step(closure=closure)
        results.append(weights(model))
    return np.concatenate(results)


@loop
def closure_that_only_reports(job):
    model, optimizer = started(job)
    for step in range(3):
        optimizer.zero_grad()
        job.loss(model, step).backward()
        assert optimizer.step(lambda: 7.0) == 7.0
    return weights(model)


@modern_loop
def scalers(job):
    results = []
    for fused in (False, True):
        for style in ("alone", "hooks lost", "by hand", "synchronized", "clipped"):
            model, optimizer = started(job, functools.partial(torch.optim.SGD, lr=0.1, fused=fused))
            scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            job.use_scaler(optimizer, scaler)
            for step in range(4):
                model.zero_grad(set_to_none=False)
                if style == "hooks lost":
                    model.double().float()
                loss = scaler.scale(job.loss(model, step, overflow=step == 1))
                if style == "by hand":
                    for p, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
                        p.grad = gradient.contiguous() if p.grad is None else p.grad.copy_(gradient)
                else:
                    loss.backward()
                if style in ("synchronized", "clipped") or (style, step) == ("by hand", 1):
                    job.synchronize(optimizer)
                if style == "clipped":
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                with job.skip_synchronize(optimizer) if style == "clipped" else contextlib.nullcontext():
                    scaler.step(optimizer)
                scaler.update()
            results += [weights(model), [scaler.get_scale()]]
    return np.concatenate(results)


@loop
def wrapped_again(job):
    model = network()
    original = sgd(model.parameters())
    kept = [job.wrap(original, model)]
    job.train(model, kept[0])
    for following in (original, kept[0], sgd(model.parameters()), sgd(model[2].parameters())):
        kept.append(job.wrap(following, model))
        job.train(model, kept[-1])
    return weights(model)


@loop
def wrapped_again_in_mid_step(job):
    model, first = started(job)
    job.train(model, first)
    job.loss(model, 7).backward()
    return job.train(model, job.wrap(sgd(model.parameters()), model))


@loop
def two_optimizers_in_turns(job):
    model, older = started(job)
    newer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.2), model)
    job.train(model, newer)
    for step in range(4):
        job.train(model, (older, newer)[step % 2], [step])
    for step in range(4):
        model.zero_grad()
        job.loss(model, step).backward()
        (older, newer)[step % 2].step()
    return weights(model)


@loop
def copies(job):
    model, optimizer = started(job)
    results = [job.train(model, optimizer)]
    for duplicate in (copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))):
        other_model, other = duplicate((model, optimizer))
        assert isinstance(other, torch.optim.SGD)
        results += [job.train(model, optimizer), job.train(other_model, job.wrap(other, other_model))]
    return np.concatenate(results)


@loop
def inspected_on_one_rank(job):
    model, optimizer = started(job)
    job.train(model, optimizer)
    if job.ranks[0] == 0:
        inspect.getmembers(optimizer)
    return job.train(model, optimizer)


@modern_loop
def compiled(job):
    model, optimizer = started(job)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    @torch.compile(backend=backend)
    def step(inputs):
        optimizer.zero_grad()
        (sum(model(each).pow(2).mean() for each in inputs) / len(inputs)).backward()
        optimizer.step()

    torch.compiler.reset()
    for index in range(3):
        step([batch(rank, index) for rank in job.ranks])
    assert any("momentum_buffer" in code for code in graphs), "the optimizer's own step was not compiled"
    traced = {code.co_filename for code in torch._dynamo.convert_frame.input_codes.seen for code in [code()] if code}
    assert not [name for name in traced if "grace_dl" in name or name.endswith(("/mpi_ops.py", "torch/ops.py"))], traced
    return weights(model)


def cases(upstream):
    def compared(function, spec):
        def case():
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Gradients were")
                return function(Wrapped(upstream, spec)), function(Unwrapped(upstream.size()))

        return case

    return {f"{each.__name__} {way}": compared(each, spec) for each in LOOPS for way, spec in WRAPPINGS.items()}


NAMES = [f"{each.__name__} {way}" for each in LOOPS for way in WRAPPINGS]


def check(name, by_rank):
    for result, expected in by_rank:
        assert np.isfinite(result).all() and result.shape == expected.shape
        np.testing.assert_array_equal(result, by_rank[0][0])
        if not name.endswith("lossy"):
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5)

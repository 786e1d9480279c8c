"""Gradients that DDP or the loop drops: nothing of the error feedback may go with them unnoticed."""

import contextlib
import copy
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from grace_dl.dist import grace_from_params, register_hook
from grace_dl.dist.communicator.allgather import Allgather
from on_ddp.small_models import LOSSLESS, LOSSY, RANK, WORLD, Heads, batch, like_plain_ddp, mlp, square_loss, train
from support import researchers
from support.promises import fingerprint


def held(grace, name):
    """The ranks' mean residual."""
    total = grace.memory.residuals[name].clone() if name in grace.memory.residuals else torch.zeros(())
    total = total.expand(dict(Heads().named_parameters())[name].shape).contiguous()
    dist.all_reduce(total)
    return total / WORLD


def conserves_with_idle_heads(spec, head_of, set_to_none=True, passes=1, all_outputs=False, **options):
    """The weights stay as they are, so the gradients that were computed are known."""

    def loss(model, step, rank):
        inputs, head = batch(step, rank), head_of(step, rank)
        return (model(inputs)[head] if all_outputs else model(inputs, head)).square().mean()

    torch.manual_seed(0)
    module = Heads()
    alone, model = copy.deepcopy(module), DDP(module, bucket_cap_mb=1e-4, **options)
    grace = register_hook(model, spec() if callable(spec) else spec)
    applied = {name: torch.zeros_like(parameter) for name, parameter in module.named_parameters()}
    for first in range(0, 12, passes):
        model.zero_grad(set_to_none)
        for step in range(first, first + passes):
            loss(model, step, RANK).backward()
            sum(loss(alone, step, rank) / WORLD for rank in range(WORLD)).backward()
        for name, parameter in module.named_parameters():
            applied[name] += 0 if parameter.grad is None else parameter.grad
    for name, parameter in alone.named_parameters():
        computed = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(applied[name] + held(grace, name), computed, msg=lambda text, name=name: name + text)
    assert held(grace, "heads.0.weight").any()
    return fingerprint([applied])


def idle_heads(spec=LOSSY, **options):
    return conserves_with_idle_heads(spec, lambda step, rank: step % 4, find_unused_parameters=True, **options)


def heads_idle_on_some_ranks():
    return conserves_with_idle_heads(LOSSY, lambda step, rank: (step + rank // 2) % 4, find_unused_parameters=True)


def an_idle_head_gets_no_vote():
    model = DDP(Heads(), find_unused_parameters=True, gradient_as_bucket_view=True)
    register_hook(model, "signsgd")
    for head in (0, 1):
        model.zero_grad(set_to_none=False)
        model(batch(head), head).sum().backward()
    heads = model.module.heads
    assert not heads[0].weight.grad.any() and heads[1].weight.grad.all() and heads[2].weight.grad is None


def a_static_graph_keeps_an_idle_heads_memory(late):
    module, grace = Heads(), grace_from_params(LOSSY)
    model = DDP(module, find_unused_parameters=True)
    register_hook(model, grace)
    model(batch(0), 0).sum().backward()
    before = grace.memory.residuals["heads.0.weight"].clone()
    model.zero_grad()
    model = DDP(module, static_graph=not late)
    register_hook(model, grace)
    if late:
        model._set_static_graph()
    train(model, loss=lambda model, step: model(batch(step), 1).sum())
    assert before.any() and torch.equal(grace.memory.residuals["heads.0.weight"], before)


def a_head_frozen_while_the_hook_is_registered():
    results = []
    for spec in (None, LOSSLESS):
        torch.manual_seed(0)
        model = DDP(Heads(), find_unused_parameters=True)
        model.module.heads[1].requires_grad_(False)
        register_hook(model, spec)
        model.requires_grad_(True)
        train(model, loss=lambda model, step: model(batch(step), step % 2).square().sum())
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


def skipped_buckets(**options):
    program = partial(train, loss=lambda model, step: model(batch(step), 1).square().mean())
    return like_plain_ddp(Heads, program, skip_all_reduce_unused_params=True, **options)


class UnusedFirstLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.used = nn.Linear(1024, 1024), mlp(8, 8)

    def forward(self, inputs):
        return self.used(inputs)


def own_parts():
    return Allgather(researchers.AboveMean(), researchers.OwnResidual())


def warnings_of_a_gan(critic_context, spec=LOSSY, fused=False, build_critic=lambda: DDP(mlp(8, 1))):
    generator, critic = DDP(mlp(8, 8)), build_critic()
    register_hook(generator, spec), register_hook(critic, spec)
    optimizers = [torch.optim.Adam(model.parameters(), fused=fused) for model in (generator, critic)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(6):
            critic.zero_grad()
            critic(batch(step)).mean().backward()
            optimizers[1].step()
            generator.zero_grad()
            with critic_context(critic):
                critic(generator(batch(step))).mean().backward()
            optimizers[0].step()
    return [str(each.message) for each in caught]


def a_discarded_gradient_warns_once():
    def with_an_unused_layer():
        return DDP(UnusedFirstLayer(), find_unused_parameters=True)

    for options in ({}, {"fused": True}, {"build_critic": with_an_unused_layer}):
        (message,) = warnings_of_a_gan(contextlib.nullcontext, **options)
        assert "no_sync()" in message
    assert warnings_of_a_gan(DDP.no_sync) == warnings_of_a_gan(contextlib.nullcontext, "fp16") == []


def overflows_and_accumulation_do_not_warn():
    model, scaler = DDP(mlp(8, 8, 8)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    register_hook(model, LOSSY)
    model.module[2].bias.register_hook(lambda gradient: gradient * (torch.inf if step % 2 else 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(10):
            optimizer.zero_grad()
            for part in range(2):
                scaler.scale(square_loss(model, step + part)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2.0**11


CASES = {
    "idle heads": idle_heads,
    "idle heads, signs": partial(idle_heads, "onebit"),
    "idle heads, powersgd": partial(idle_heads, "powersgd:1"),
    "idle heads, own parts": partial(idle_heads, own_parts),
    "idle heads, zeroed bucket views": partial(idle_heads, set_to_none=False, gradient_as_bucket_view=True),
    "idle heads, accumulated": partial(idle_heads, passes=3),
    "idle heads, accumulated in bucket views": partial(idle_heads, passes=3, gradient_as_bucket_view=True),
    "idle heads, left out of the loss": partial(idle_heads, all_outputs=True),
    "idle heads, skipped": partial(idle_heads, skip_all_reduce_unused_params=True),
    "idle head of a static graph": partial(a_static_graph_keeps_an_idle_heads_memory, late=False),
    "idle head of a graph made static later": partial(a_static_graph_keeps_an_idle_heads_memory, late=True),
    "skipped buckets": partial(skipped_buckets, find_unused_parameters=True),
    "skipped buckets of a static graph": partial(skipped_buckets, static_graph=True),
    "skipped last bucket": partial(
        like_plain_ddp,
        UnusedFirstLayer,
        bucket_cap_mb=None,
        find_unused_parameters=True,
        skip_all_reduce_unused_params=True,
    ),
}
CASES.update(
    (case.__name__, case)
    for case in (
        heads_idle_on_some_ranks,
        an_idle_head_gets_no_vote,
        a_head_frozen_while_the_hook_is_registered,
        a_discarded_gradient_warns_once,
        overflows_and_accumulation_do_not_warn,
    )
)

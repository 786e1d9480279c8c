import copy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from grace_dl import GraceError
from grace_dl.dist import Communicator, grace_from_params, register_hook
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.dist.compressor.none import NoneCompressor
from grace_dl.dist.memory.none import NoneMemory
from grace_dl.engine.session import Session
from support import promises, researchers
from support.launch import serve
from support.promises import fingerprint
from support.training import check_training

dist.init_process_group("gloo")
me = promises.Rank(dist.get_rank(), dist.get_world_size(), grace_from_params)


def wrap(model, optimizer, grace):
    model = DDP(model, bucket_cap_mb=0.001)
    register_hook(model, grace)
    return model, optimizer


def mlp(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*(layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh())))


def batch(step, width=8):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(100 * step + me.rank))


def square_loss(model, step):
    return model(batch(step)).square().mean()


def train(module, grace, loss=square_loss, steps=4, **options):
    model = DDP(module, **options)
    grace = grace and register_hook(model, grace)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
    return grace


def trains_like_plain_ddp(module, grace="topk:1", **options):
    """Top-k of everything takes the whole compressed path, and must change nothing."""
    plain = copy.deepcopy(module)
    train(plain, None, **options)
    train(module, grace, **options)
    torch.testing.assert_close(module.state_dict(), plain.state_dict())
    return fingerprint([module.state_dict()])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([mlp(8, 8), mlp(8, 8)])

    def forward(self, x, route):
        for index in route:
            x = self.branches[index](x)
        return x


def different_branches():
    def loss(model, step):
        return model(batch(step), [(me.rank + step) % 2 if step else 0]).sum()

    return trains_like_plain_ddp(Branches(), loss=loss, find_unused_parameters=True, bucket_cap_mb=1e-5)


def opposite_orders():
    def loss(model, step):
        return model(batch(step), [me.rank % 2, 1 - me.rank % 2]).sum()

    return trains_like_plain_ddp(Branches(), "topk:1,bucket_mb=1e-5", loss=loss, bucket_cap_mb=1e-5)


def sparse_embedding():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(20, 8, sparse=True), nn.Linear(8, 2))
    return trains_like_plain_ddp(
        module, loss=lambda model, step: model(torch.tensor([me.rank, step, 9])).square().sum()
    )


def tied_and_frozen_weights():
    module = mlp(8, 8, 8, 8)
    module[2].weight = module[0].weight
    module[4].bias.requires_grad = False
    return trains_like_plain_ddp(module, gradient_as_bucket_view=True)


def static_graph():
    return trains_like_plain_ddp(mlp(8, 8, 8), static_graph=True, bucket_cap_mb=1e-5)


def own_communicator():
    class Summing(Communicator):
        def send_receive(self, tensors, name, ctx):
            dist.all_reduce(tensors[0])
            return self.compressor.decompress([tensors[0] / self.world_size], ctx)

    return trains_like_plain_ddp(mlp(8, 8, 8), Summing(NoneCompressor(), NoneMemory(), me.world))


def any_object_with_step():
    class Minimal:
        def step(self, tensor, name):
            total = tensor.clone()
            dist.all_reduce(total)
            return total / me.world

    return trains_like_plain_ddp(mlp(8, 8, 8), Minimal())


def unequal_payloads():
    return researchers.check_unequal_payloads(me, Allgather(researchers.AboveMean(), researchers.OwnResidual()))


def powersgd_with_a_dozen_buckets():
    results = set()
    for _ in range(50 if me.world == 2 else 2):
        module = mlp(8, *[16] * 12)
        train(module, "powersgd:2,bucket_mb=0.001,timeout=120", steps=3, bucket_cap_mb=0.001)
        results.add(fingerprint([module.state_dict()]))
    assert len(results) == 1
    return results


def sends_during_backward():
    module, sent = mlp(8, 64, 64, 64), []
    # Older torch gives its first bucket this size, whatever bucket_cap_mb is.
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024):
        model = DDP(module, bucket_cap_mb=0.001)
    grace = register_hook(model, "topk:0.5,bucket_mb=0.001")
    module[0].weight.register_hook(lambda _: sent.append(grace.stats()["sent_bytes"]))
    for step in range(3):
        before = grace.stats()["sent_bytes"]
        # On a busy machine the ranks are further apart than backward would wait.
        with mock.patch("grace_dl.dist.pause.Pause.__call__", lambda _, passes_within: passes_within(60)):
            square_loss(model, step).backward()
    assert sent[-1] - before > 0.8 * (grace.stats()["sent_bytes"] - before)


def buckets_sent_whole():
    """Once DDP's buckets are final, each is sent with no call for each gradient, until the plan changes."""

    def run():
        module, calls = mlp(8, 32, 32, 8), []
        model, optimizer = DDP(module, bucket_cap_mb=0.001), torch.optim.SGD(module.parameters(), lr=0.1)
        grace = register_hook(model, "randomk:0.3,memory=residual,bucket_mb=0.002,warmup_steps=3")
        for step in range(9):
            if step == 5:
                saved, grace.compressor.compress_ratio = grace.state_dict(), 0.5
            if step == 7:
                grace.load_state_dict(saved)
            optimizer.zero_grad()
            with mock.patch.object(Session, "send", autospec=True, side_effect=Session.send) as send:
                square_loss(model, step).backward()
            optimizer.step()
            calls.append(send.call_count)
        return fingerprint([module.state_dict()]), calls

    weights, calls = run()
    with mock.patch.object(Session, "bundle_of", return_value=None):
        assert run() == (weights, [6] * 9)
    assert calls == [6, 6, 0, 6, 0, 6, 0, 0, 0]
    return weights


def accumulation():
    def loss(model, step):
        with model.no_sync():
            for micro in range(3):
                square_loss(model, 10 + micro).backward()
        return square_loss(model, step)

    assert train(mlp(8, 8), "topk:0.1", loss).stats()["steps"] == 4
    return trains_like_plain_ddp(mlp(8, 8), loss=loss)


def half_precision_models():
    results = []
    for dtype in (torch.bfloat16, torch.float16):
        for spec in ("none", "topk:0.25", "powersgd:1"):
            module, inputs = mlp(8, 8, 4).to(dtype), batch(0).to(dtype)
            before = module(inputs).square().mean()
            train(module, spec, lambda model, _, inputs=inputs: model(inputs).square().mean(), steps=20)
            assert module(inputs).square().mean() < 0.8 * before
            results.append(module.state_dict())
    return fingerprint(results)


def train_with_an_overflow(growth_interval):
    module, moved = mlp(8, 8), []
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=growth_interval)
    model, optimizer = DDP(module), torch.optim.SGD(module.parameters(), lr=0.1)
    register_hook(model, "efsignsgd").use_scaler(scaler)
    for step in range(5):
        before = module[0].weight.clone()
        optimizer.zero_grad()
        scaler.scale(square_loss(model, step) * (1e38 if (step, me.rank) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, module[0].weight))
    assert moved == [True, False, True, True, True]
    return scaler.get_scale(), module.state_dict()


def one_overflowing_step():
    """The scale must not show in the weights, although it changes while the residual holds something."""
    (steady, expected), (grown, weights) = train_with_an_overflow(100), train_with_an_overflow(1)
    assert (steady, grown) == (512, 8192)
    torch.testing.assert_close(weights, expected)
    return fingerprint([weights])


def two_models_in_one_backward():
    def gradients(*specs):
        models = [DDP(mlp(8, 8, 8), bucket_cap_mb=1e-5) for _ in specs]
        for model, spec in zip(models, specs):
            spec and register_hook(model, f"{spec},bucket_mb=1e-5")
        for step in range(3):
            models[1](models[0](batch(step))).sum().backward()
        return [[parameter.grad for parameter in model.parameters()] for model in models]

    torch.testing.assert_close(gradients("topk:1", "none"), gradients(None, None))
    # The models' parameters have the same names, and each must keep its own residuals.
    alone = [gradients("topk:0.25", None)[0], gradients(None, "topk:0.25")[1]]
    torch.testing.assert_close(gradients("topk:0.25", "topk:0.25"), alone)


def the_models_own_process_group():
    groups = [dist.new_group(list(range(parity, me.world, 2))) for parity in range(2)]
    trains_like_plain_ddp(mlp(8, 8), "topk:1,communicator=broadcast", process_group=groups[me.rank % 2])


def a_layer_unfrozen_later():
    module, grace = mlp(8, 8, 8), grace_from_params("topk:0.25")
    module[0].requires_grad_(False)
    train(module, grace)
    before, unsent = copy.deepcopy(module), grace.memory.residuals["2.weight"] / me.world
    dist.all_reduce(unsent)
    module[0].requires_grad_(True)
    grace.compressor.compress_ratio = 1
    # DDP itself needs a new wrapper for it.
    assert train(module, grace, steps=1).stats()["steps"] == 5 and unsent.abs().max() > 0.01
    train(before.requires_grad_(True), None, steps=1)
    torch.testing.assert_close(module[0].weight, before[0].weight)
    torch.testing.assert_close(module[2].weight, before[2].weight - 0.1 * unsent)
    return fingerprint([module.state_dict()])


def a_group_for_another_device():
    with mock.patch.object(dist, "get_backend_config", return_value="xpu:xccl"):
        with pytest.raises(GraceError, match=r"init_process_group\('cpu:gloo,xpu:xccl'\)"):
            register_hook(DDP(mlp(8, 8)), "topk:0.5")


def bad_input():
    model, other = DDP(mlp(8, 8)), DDP(mlp(8, 8))
    grace = register_hook(model, f"topk:{0.5 if me.rank else 0.25}")
    for attempt, message in [
        (lambda: register_hook(mlp(8, 8), "none"), "takes a DistributedDataParallel model, not Sequential"),
        (lambda: register_hook(other, 3), "takes a grace object"),
        (lambda: register_hook(other, grace), "used by another model"),
        (lambda: register_hook(model, "none"), "one hook for each model"),
        (lambda: square_loss(model, 0).backward(), "compress_ratio is 0.25 on rank 0, 0.5 on rank"),
    ]:
        with pytest.raises(GraceError, match=message):
            attempt()
    assert "horovod" not in sys.modules


SCENARIOS = [
    *(different_branches, opposite_orders, sparse_embedding, tied_and_frozen_weights, static_graph, own_communicator),
    *(any_object_with_step, unequal_payloads, powersgd_with_a_dozen_buckets, sends_during_backward, accumulation),
    *(half_precision_models, one_overflowing_step, two_models_in_one_backward, the_models_own_process_group),
    *(a_layer_unfrozen_later, buckets_sent_whole, a_group_for_another_device, bad_input),
]
trainings = {f"training {spec}": lambda spec=spec: check_training(me, spec, wrap) for spec in promises.SPECS}
serve({**promises.cases(me), **trainings, **{each.__name__: each for each in SCENARIOS}}, me.rank)
dist.destroy_process_group()

"""DDP's modes and options under the hook, each against the same program on plain DDP."""

import copy
import gc
import io
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from grace_dl.dist import Communicator, register_hook
from grace_dl.dist.compressor.none import NoneCompressor
from grace_dl.dist.memory.none import NoneMemory
from grace_dl.errors import DisagreementError, SettingsError
from on_ddp.small_models import LOSSLESS, LOSSY, RANK, WORLD, Heads, batch, like_plain_ddp, mlp, square_loss, train
from support.promises import fingerprint


class MixedTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8).bfloat16(), nn.LayerNorm(8)

    def forward(self, inputs):
        return self.norm(self.linear(inputs.bfloat16()).float()) * inputs


def static_graph_with_mixed_types():
    model = DDP(MixedTypes(), static_graph=True)
    grace, before = register_hook(model, LOSSY), copy.deepcopy(model.state_dict())
    train(model)
    assert grace.stats()["steps"] == 4 and not any(map(torch.equal, before.values(), model.state_dict().values()))
    return fingerprint([model.state_dict()])


class ReducesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, group):
        ctx.group = group
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


def a_collective_in_backward():
    """The other ranks have a full bucket before the collective, and rank 0 only after it."""
    group = dist.new_group()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last, self.only_on_rank_0 = mlp(8, 8), mlp(8, 8), mlp(8, 8)

        def forward(self, inputs):
            hidden = self.first(inputs)
            return self.last(ReducesInBackward.apply(hidden if RANK else self.only_on_rank_0(hidden), group))

    return like_plain_ddp(Model, find_unused_parameters=True)


def backward_goes_on_without_the_other_ranks():
    """Each rank starts its backward pass only when the one before has computed its last gradient."""

    def loss(model, step):
        inputs = batch(step).requires_grad_()
        value = model(inputs).square().mean()
        if RANK:
            dist.recv(torch.zeros(1), RANK - 1, group)
        if RANK + 1 < WORLD:
            inputs.register_hook(lambda _: dist.send(torch.zeros(1), RANK + 1, group))
        return value

    group = dist.new_group()
    return like_plain_ddp(lambda: mlp(8, 8, 8), partial(train, loss=loss))


def two_models_whose_ranks_arrive_apart():
    """Rank 0 puts its sends off, and the others do not, so only their order keeps the two models apart."""
    results = []
    for specs in ((None, None), (LOSSLESS, "none,bucket_mb=1e-4")):
        torch.manual_seed(0)
        models = nn.Sequential(*(DDP(mlp(8, 8, 8), bucket_cap_mb=1e-4) for _ in specs))
        for model, spec in zip(models, specs):
            register_hook(model, spec)
        with mock.patch("grace_dl.dist.pause.Pause.__call__", lambda _, passes_within: passes_within(60 * bool(RANK))):
            train(models)
        results.append(models.state_dict())
    torch.testing.assert_close(*results)


def two_groups_whose_models_finish_in_another_order_on_each_rank():
    results, groups = [], [dist.new_group(), dist.new_group()]
    for spec in (None, LOSSLESS):
        torch.manual_seed(0)
        models = nn.ModuleList(DDP(mlp(8, 8), process_group=group) for group in groups)
        for model in models:
            register_hook(model, spec)
        for model in models:
            train(model, range(2))
        train(models, loss=lambda both, step: sum(square_loss(each, step) for each in both[:: -1 if RANK else 1]))
        results.append(models.state_dict())
    torch.testing.assert_close(*results)


def a_forward_pass_on_one_rank():
    def program(model):
        train(model, range(2))
        if RANK == 0:
            model(batch(9))
        train(model, range(2, 4))

    return like_plain_ddp(lambda: mlp(8, 8), program)


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        hidden = inputs.requires_grad_()
        for layer in self:
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        return hidden


class Summing(Communicator):
    def send_receive(self, tensors, name, ctx):
        dist.all_reduce(tensors[0])
        return self.compressor.decompress([tensors[0] / self.world_size], ctx)


def uneven_inputs(build=lambda: mlp(8, 8, 8), loss=square_loss, divide=True, grace=LOSSLESS, **options):
    def program(model):
        with model.join(divide_by_initial_world_size=divide):
            train(model, range(2 + 2 * RANK), loss)

    return like_plain_ddp(build, program, grace, **options)


def uneven_inputs_with_idle_heads(grace):
    def loss(model, step):
        return model(batch(step), step % 4).square().mean()

    return uneven_inputs(Heads, loss, grace=grace(), find_unused_parameters=True)


def a_sharded_optimizer_under_join():
    def program(model):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        with Join([model, optimizer]):
            for step in range(2 + RANK):
                optimizer.zero_grad()
                square_loss(model, step).backward()
                optimizer.step()

    return like_plain_ddp(lambda: mlp(8, 8, 8), program)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.real, self.complex = nn.Linear(8, 8), nn.Linear(8, 8, dtype=torch.complex64)

    def forward(self, inputs):
        return self.complex(self.real(inputs).to(torch.complex64))


def ignored_parameters():
    def build():
        module = mlp(8, 8, 8)
        DDP._set_params_and_buffers_to_ignore_for_model(module, ["0.bias"])
        return module

    like_plain_ddp(build)


def delayed_parameters():
    module = mlp(8, 8, 8)
    delayed = list(module[2].named_parameters("2"))
    model = DDP(module, bucket_cap_mb=1, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=module[0].bias)
    grace = register_hook(model, LOSSY)
    for step in range(3):
        square_loss(model, step).backward()
        dist.barrier()
    assert sorted(grace.memory.residuals) == ["0.bias", "0.weight"]
    return fingerprint([{"gradient": module[0].weight.grad}])


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, results = init_device_mesh("cpu", (WORLD, 1), mesh_dim_names=("data", "tensor")), []
    for spec in (None, LOSSLESS):
        torch.manual_seed(0)
        module = parallelize_module(mlp(8, 8, 8), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        model = DDP(module, device_mesh=mesh["data"])
        register_hook(model, spec)
        train(model)
        results.append(model(batch(0, rank=0)).detach())
    torch.testing.assert_close(*results)


def a_group_whose_members_know_other_groups():
    group = dist.new_group([0, WORLD - 1])
    dist.new_group([0])
    if RANK in (0, WORLD - 1):
        like_plain_ddp(lambda: mlp(8, 8), process_group=group)


def a_new_process_group():
    def program(model):
        train(model, range(2))
        model._update_process_group(groups[RANK % 2])
        train(model, range(2, 4))

    groups = [dist.new_group(list(range(parity, WORLD, 2))) for parity in range(2)]
    like_plain_ddp(lambda: mlp(8, 8), program)


def compiled(where):
    results = []
    for spec, compile_ in ((None, lambda same: same), (LOSSLESS, partial(torch.compile, backend="aot_eager"))):
        torch.manual_seed(0)
        torch._dynamo.reset()
        module = Heads()
        model = DDP(compile_(module) if where == "inside" else module, find_unused_parameters=True)
        model = compile_(model) if where == "around" else model
        register_hook(model, spec)

        def loss(model, step):
            return model(batch(step), step % 2).square().mean()

        def backward(model, step):
            loss(model, step).backward()
            return torch.zeros((), requires_grad=True)

        train(model, loss=compile_(backward) if where == "step" else loss)
        results.append(module.state_dict())
    torch.testing.assert_close(*results)


def copies():
    def program(model):
        train(model, range(2))
        saved = io.BytesIO()
        torch.save(model, saved)
        assert b"grace" not in saved.getvalue()
        saved.seek(0)
        average = torch.optim.swa_utils.AveragedModel(model)
        for other in (copy.deepcopy(model), torch.load(saved, weights_only=False), average.module):
            train(other, range(2))
        train(model, range(2, 4))

    return like_plain_ddp(lambda: mlp(8, 8), program, find_unused_parameters=True)


def a_copy_of_a_model_that_holds_its_grace_object():
    model = DDP(mlp(8, 8))
    model.grace = register_hook(model, LOSSY)
    train(model, range(2))
    other = copy.deepcopy(model)
    with pytest.raises(SettingsError, match="copy of a grace object"):
        other.grace.step(torch.ones(3), "alone")
    register_hook(other, other.grace)
    for each in (model, other):
        train(each, range(2, 4))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def a_model_is_freed():
    model = DDP(mlp(8, 8), find_unused_parameters=True)
    grace = register_hook(model, LOSSY)
    train(model)
    references = [weakref.ref(each) for each in (model, grace, model.module[0].weight)]
    del model, grace
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def ranks_that_come_to_differ(bad_value):
    model = DDP(Heads(), find_unused_parameters=True, bucket_cap_mb=1e-4)
    grace = register_hook(model, LOSSY)
    model(batch(0), 0).sum().backward()
    before = copy.deepcopy(dict(grace.memory.residuals))
    grace.compressor.compress_ratio = bad_value if RANK == 1 else 0.1
    with pytest.raises(DisagreementError, match="compress_ratio"):
        model(batch(1), 1).sum().backward()
    torch.testing.assert_close(dict(grace.memory.residuals), before, rtol=0, atol=0)


def refusals():
    stepping, delayed, mixed = mlp(8, 8), mlp(8, 8), DDP(mlp(8, 8))
    delayed[0].bias.requires_grad_(False)
    torch.distributed.optim._apply_optimizer_in_backward(torch.optim.SGD, stepping.parameters(), {"lr": 0.1})
    # DDP's own constructor needs a GPU for it.
    mixed.mixed_precision = torch.nn.parallel.distributed._MixedPrecision(torch.bfloat16)
    everything = {"delay_all_reduce_named_params": [("0.weight", delayed[0].weight)], "bucket_cap_mb": 1}
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        with_python_reducer = DDP(mlp(8, 8))
    for name, model in {
        "apply_optimizer_in_backward": DDP(stepping),
        "delay_all_reduce_named_params": DDP(delayed, param_to_hook_all_reduce=delayed[0].weight, **everything),
        "mixed_precision": mixed,
        "python_reducer": with_python_reducer,
    }.items():
        with pytest.raises(SettingsError, match=name):
            register_hook(model, LOSSY)


def specs_as_dicts_and_off():
    like_plain_ddp(lambda: mlp(8, 8), grace={"compressor": "topk", "compress_ratio": 1, "memory": "residual"})
    model = DDP(mlp(8, 8))
    assert all(register_hook(model, spec).is_off for spec in (None, "", "off"))
    register_hook(model, LOSSY)


SMALL = partial(like_plain_ddp, lambda: mlp(8, 8, 8))
CASES = {
    "reentrant checkpoints": partial(like_plain_ddp, lambda: Checkpointed(mlp(8, 8), mlp(8, 8))),
    "a layer in two checkpoints": partial(like_plain_ddp, lambda: Checkpointed(*[mlp(8, 8)] * 2), static_graph=True),
    "join": uneven_inputs,
    "join, over the active ranks": partial(uneven_inputs, divide=False),
    "join, complex": partial(uneven_inputs, Complex, divide=False),
    "join, idle heads": partial(uneven_inputs_with_idle_heads, lambda: "topk:1,communicator=alltoall"),
    "join, own communicator": partial(uneven_inputs_with_idle_heads, lambda: Summing(NoneCompressor(), NoneMemory())),
    "complex": partial(like_plain_ddp, Complex),
    "batched_grad_copy": partial(SMALL, batched_grad_copy=True, gradient_as_bucket_view=True),
    "bucket_cap_mb_list": partial(SMALL, bucket_cap_mb=None, bucket_cap_mb_list=[1, 2]),
    **{f"compiled {where}": partial(compiled, where) for where in ("inside", "around", "step")},
    "a setting that comes to differ": partial(ranks_that_come_to_differ, 0.5),
    "a setting that goes bad on one rank": partial(ranks_that_come_to_differ, 7),
}
CASES.update(
    (case.__name__, case)
    for case in (
        static_graph_with_mixed_types,
        a_collective_in_backward,
        backward_goes_on_without_the_other_ranks,
        two_models_whose_ranks_arrive_apart,
        two_groups_whose_models_finish_in_another_order_on_each_rank,
        a_forward_pass_on_one_rank,
        a_sharded_optimizer_under_join,
        ignored_parameters,
        delayed_parameters,
        tensor_parallel,
        a_new_process_group,
        copies,
        a_copy_of_a_model_that_holds_its_grace_object,
        a_group_whose_members_know_other_groups,
        a_model_is_freed,
        specs_as_dicts_and_off,
        refusals,
    )
)

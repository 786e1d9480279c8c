"""Functions of a `Site` and a folder, by name. Each asserts on all four ranks."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from grace_dl.compat.communicator import session_of
from grace_dl.dist import Compressor, enable, grace_from_params
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.dist.memory.residual import ResidualMemory
from grace_dl.methods.catalogue import example_specs
from sharded.harness import SHAPES, Part, Run, dense_weights, gradients, mean_gradients, meshes
from updates.harness import ADAMW, assert_close, assert_identical, error_of, tensors, warnings_given

CASES = {}
ALL = range(4)


def case(*each):
    def add(function):
        for arguments in each or [()]:
            arguments = arguments if isinstance(arguments, tuple) else (arguments,)
            name = " ".join([function.__name__, *map(str, arguments)])
            CASES[name] = lambda site, folder, arguments=arguments: function(site, folder, *arguments)

    return add


def row_chunks(array, count):
    rows = math.ceil(len(array) / count)
    return [array[rows * index : rows * (index + 1)] for index in range(count)]


def top_tenth(array):
    kept = np.zeros(array.size)
    largest = np.argsort(-np.abs(array).ravel(), kind="stable")[: max(1, array.size // 10)]
    kept[largest] = array.ravel()[largest]
    return kept.reshape(array.shape)


@case(("fsdp4", [[0], [1], [2], [3]], 4), ("fsdp3", [[0], [1], [2]], 3), ("2x2", [[0, 1], [2, 3]], 2))
def top_k_is_taken_of_each_shard(site, folder, layout, senders, shards):
    """A sender is a rank, or a replica, whose ranks average their gradients densely first."""
    if not meshes(layout):
        return
    run, residuals = Run("topk:0.1", layout), [dict.fromkeys(SHAPES, 0) for _ in senders]
    for step in range(3):
        expected = dict.fromkeys(SHAPES, 0)
        for ranks, residual in zip(senders, residuals):
            for name, gradient in mean_gradients(step, ranks).items():
                sent = np.concatenate(list(map(top_tenth, row_chunks(residual[name] + gradient, shards))))
                residual[name], expected[name] = residual[name] + gradient - sent, expected[name] + sent / len(senders)
        assert_close(run.train().gradients(), expected)


@case(
    *((layout, spec) for layout in ("fsdp4", "2x2") for spec in ("none", "fp16", "topk:1", "topk:0.1,warmup_steps=9"))
)
def what_compresses_nothing_gives_the_mean(site, folder, layout, spec):
    assert_close(Run(spec, layout).train(2).gradients(), mean_gradients(1), tolerance=3e-3 if spec == "fp16" else 1e-5)


@case("fsdp4", "2x2")
def every_method_loses_nothing(site, folder, layout):
    """Apart from votes, DGC's momentum, and sums in half precision, which round on the way."""
    others = ("signsgd", "signum", "dgc", "fp16", "bf16", "efsignsgd", "powersgd")
    specs = [spec for spec in example_specs() if not spec.startswith(others)]
    specs = [f"{spec},memory=residual" for spec in specs] + [
        "efsignsgd",
        "powersgd:2",
        "topk:0.1,communicator=alltoall",
    ]
    for spec in specs:
        assert_close(Run(spec, layout).train(3).drained(), dense_weights([ALL] * 3), spec, tolerance=2e-4)


class Rounding(Compressor):
    def compress(self, tensor, name):
        return [tensor.round().to(torch.int8)], None

    def decompress(self, tensors, ctx):
        return tensors[0].float()


@case("fsdp4", "2x2")
def layers_and_a_users_compressor(site, folder, layout):
    grace = Allgather(Rounding(), ResidualMemory(), layers={"*.bias": "topk:0.1", "few": "qsgd:15,memory=residual"})
    run = Run(grace, layout).train(3)
    assert [row["method"] for row in grace.report()][:3] == ["qsgd:15", "Rounding", "topk:0.1"]
    assert_close(run.drained(), dense_weights([ALL] * 3))


@case("fsdp4", "2x2")
def auto_settles(site, folder, layout):
    run = Run("auto", layout).train(80)
    assert all(site.gather(run.grace.choice is not None))
    assert_close(run.drained(), dense_weights([ALL] * 80), tolerance=0.2)


@case()
def the_reduce_scatter_sends_each_value_once(site, folder):
    """An all-reduce would move twice as much, and a gather four times."""
    run = Run("fp16", "fsdp4").train()
    assert not any("sum" in name or "gather" in name for name, _ in _collectives(run) if "check" not in name)
    assert [row["sent_bytes"] for row in run.grace.report()] == [2 * math.prod(shape) for shape in SHAPES.values()]


def _collectives(run):
    transport, started = session_of(run.grace).transport, []
    start = transport._start
    transport._start = lambda name, *rest, **options: started.append((name, rest)) or start(name, *rest, **options)
    run.train()
    assert len(started) >= 4
    return started


@case("topk:0.1", "topk:0.1,every=2")
def state_grows_with_the_shard(site, folder, spec):
    run = Run(spec, "2x2").train(2)
    state = run.grace.state_dict()
    kept = state["updates"]["shared"] if "every" in spec else state["ranks"][0]["state"]["memory.residuals"]
    local = {name: each.to_local().shape for name, each in run.module.named_parameters() if each.to_local().numel()}
    assert {name: each.shape for name, each in kept.items() if each.numel()} == local


@case()
def off_changes_no_bit_and_still_averages_the_replicas(site, folder):
    plain, was_on = Run("off", "fsdp4", ADAMW), Run("topk:0.1", "fsdp4", ADAMW)
    enable(was_on.model, "off")
    assert_identical(was_on.train(3).weights(), plain.train(3).weights())
    assert_close(Run("off", "2x2").train(3).weights(), dense_weights([ALL] * 3))


@case(*((layout, syncs) for layout in ("fsdp4", "2x2") for syncs in ("always", "gradient_sync", "all_reduce")))
def accumulation(site, folder, layout, syncs):
    run = Run("topk:0.1", layout)
    for step in range(3):
        if syncs != "always":
            getattr(run.model, f"set_requires_{syncs}")(step == 2)
        run.backward(step)
    run.optimizer.step()
    assert run.grace.stats()["steps"] == (3 if syncs == "always" or (layout, syncs) == ("fsdp4", "all_reduce") else 1)
    assert_close(run.drained(), dense_weights([ALL] * 3))


@case("fsdp4", "2x2")
def an_unused_parameter_keeps_no_gradient_and_loses_nothing(site, folder, layout):
    run = Run("topk:0.1", layout).train()
    with warnings_given() as messages:
        run.train(leaving_out=["inner.bias"])
    assert run.module.inner.bias.grad is None
    assert len(messages) == (layout == "fsdp4") and all("got no gradient" in each for each in messages)
    expected = dense_weights([ALL] * 3)
    expected["inner.bias"] += mean_gradients(1)["inner.bias"]
    assert_close(run.train().drained(), expected)


@case("fsdp4", "2x2")
def freezing_and_assigning_new_parameters(site, folder, layout):
    run = Run("topk:1", layout)
    run.module.load_state_dict({name: each.clone() for name, each in run.module.state_dict().items()}, assign=True)
    run.module.inner.matrix.requires_grad_(False)
    run.backward(0)
    assert run.module.inner.matrix.grad is None
    assert_close({"bias": run.module.inner.bias.grad.full_tensor()}, {"bias": mean_gradients(0)["inner.bias"]})


@case(*((layout, dtype) for layout in ("fsdp4", "2x2") for dtype in (torch.bfloat16, torch.float16)))
def mixed_precision(site, folder, layout, dtype):
    run = Run("topk:1", layout, mp_policy=MixedPrecisionPolicy(dtype, dtype))
    assert_close(run.train().gradients(), mean_gradients(0), tolerance=0.03)


@case()
def a_divide_factor(site, folder):
    for forces_sum in (False, True):
        run = Run("topk:1", "fsdp4")
        for module in (run.module, run.module.inner):
            module.set_gradient_divide_factor(10.0)
            module.set_force_sum_reduction_for_comms(forces_sum)
        assert_close(run.train().gradients(), {name: 0.4 * each for name, each in mean_gradients(0).items()})


@case("topk:1", "none,every=1", "off")
def a_divide_factor_covers_the_replicas_as_on_torchs_hybrid_mesh(site, folder, spec):
    run = Run(spec, "2x2")
    for module in (run.module, run.module.inner):
        module.set_gradient_divide_factor(2.0)
        module.set_force_sum_reduction_for_comms(True)
    start, once = dense_weights([]), dense_weights([ALL])
    assert_close(run.train().weights(), {name: 2 * once[name] - start[name] for name in start})


@case()
def a_nested_stateful_is_refused(site, folder):
    grace = Run("topk:0.1", "ddp4").train().grace
    with pytest.raises(dcp.CheckpointException, match="outermost dict"):
        dcp.save({"inner": {"grace": grace.stateful()}}, checkpoint_id=folder)


@case(*((layout, spec) for layout in ("fsdp4", "2x2") for spec in ("topk:0.1", "fp16")))
def an_overflow_on_one_rank_skips_the_step_on_all(site, folder, layout, spec):
    run, scaler = Run(spec, layout), torch.amp.GradScaler("cpu", init_scale=4.0)
    run.grace.use_scaler(scaler)
    before = run.weights()
    for step in range(2):
        run.optimizer.zero_grad()
        wanted = tensors(gradients(step, site.rank))
        wanted["inner.matrix"][26, 3] = math.inf if (step, site.rank) == (0, 0) else 1.0
        scaler.scale(run.model(torch.zeros((), requires_grad=True), wanted)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        after = run.weights()
        assert np.isfinite(after["inner.matrix"]).all() and np.array_equal(after["few"], before["few"]) == (step == 0)


@case("none,every=1", "topk:0.1,every=2,outer_lr=1", "topk:0.1,bits=2,every=2,outer_lr=1,overlap=true")
def updates_of_shards_lose_nothing(site, folder, spec):
    run = Run(spec, "2x2").train(5)
    apart = site.gather(run.weights())
    assert np.allclose(apart[0]["few"], apart[2]["few"], atol=1e-5) == spec.startswith("none")
    assert_close(run.drained(), dense_weights([ALL] * 5))
    site.assert_agreed(run.weights())


@case()
def a_forward_pass_sees_the_shared_weights_and_then_its_own(site, folder):
    """The root keeps its gathered weights after a forward pass."""
    run, wanted = Run("topk:0.1,every=2", "2x2").train(3), tensors(gradients(9, 0))

    def output():
        with torch.no_grad():
            return float(run.model(torch.zeros(()), wanted))

    own = output()
    with run.grace.shared_weights():
        assert len(set(site.gather(output()))) == 1
    assert output() == own and len(set(site.gather(own))) == 2
    run.grace.settle()
    assert len(set(site.gather(output()))) == 1


_SPECS = ("topk:0.1", "powersgd:2", "topk:0.1,bits=2,every=2,overlap=true", "diloco:2")


@case(
    *(
        (layout, spec)
        for layout in ("ddp4", "fsdp4", "2x2")
        for spec in _SPECS
        if layout != "fsdp4" or ":0.1" == spec[4:]
    )
)
def a_checkpoint_resumes_bit_for_bit(site, folder, layout, spec):
    straight = Run(spec, layout, ADAMW).train(5)
    saving = straight.start_saving(folder)
    straight.train(4)
    saving.result()
    resumed = Run(spec, layout, ADAMW).load(folder, 5).train(4)
    assert_identical(resumed.weights(), straight.weights())
    assert resumed.grace.stats() == straight.grace.stats()


_MOVES = [("2x2", "1x4"), ("1x4", "2x2"), ("2x2", "4x1"), ("2x2", "ddp3"), ("ddp2", "2x2"), ("ddp4", "ddp3")]
_OF_UPDATES = ("topk:0.1,every=2,outer_lr=1", "topk:0.1,every=2,outer_lr=1,overlap=true")


@case(
    *((*move, spec) for move in _MOVES for spec in ("topk:0.1", *_OF_UPDATES)),
    *((*move, "topk:0.1") for move in [("fsdp4", "fsdp3"), ("fsdp2", "fsdp4"), ("fsdp3", "2x2"), ("2x2", "fsdp4")]),
    *(("2x2", "1x4", spec) for spec in ("powersgd:2", "topk:0.1,communicator=alltoall", "efsignsgd")),
    ("ddp4", "fsdp3", "topk:0.1,communicator=alltoall"),
)
def a_checkpoint_loses_nothing_in_another_layout(site, folder, old, new, spec):
    if meshes(old):
        Run(spec, old).train(5).save(folder)
    site.job.meet()
    if meshes(new):
        resumed = Run(spec, new).load(folder, 5).train(2)
        saved_by = range(4 if "x" in old else int(old[-1]))
        assert_close(resumed.drained(), dense_weights([saved_by] * 5 + [resumed.ranks] * 2), tolerance=2e-4)


@case()
def half_precision_weights_lose_nothing_in_another_layout(site, folder):
    def trained(layout):
        mesh, replicas = meshes(layout)
        model = fully_shard(nn.Linear(9, 7, bias=False, dtype=torch.bfloat16), mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return model, optimizer, enable(model, "topk:0.1,every=1", optimizer, replicas)

    def total(model, grace):
        """Of the weights and what they could not hold, over all ranks."""
        rounding = grace.state_dict()["ranks"][0]["updates"]["rounding"]["weight"]
        return sum(site.gather(float(model.weight.to_local().detach().double().sum() + rounding.double().sum())))

    model, optimizer, grace = trained("2x2")
    for step in range(4):
        model(torch.full((2, 9), 1.0 + step + site.rank, dtype=torch.bfloat16)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dcp.save({"grace": grace.stateful()}, checkpoint_id=folder)
    resumed, _, its_grace = trained("1x4")
    dcp.load({"grace": its_grace.stateful()}, checkpoint_id=folder)
    assert math.isclose(total(resumed, its_grace), total(model, grace) / 2, rel_tol=1e-6)


@case()
def a_checkpoint_of_format_1_still_loads(site, folder):
    """Two ranks have saved it, with a round in flight."""
    saved = torch.load(Path(__file__).with_name("format1.pt"), weights_only=True)
    for layout in filter(meshes, ["ddp2", "ddp4"]):
        model = nn.Linear(12, 4)
        optimizer = ADAMW(model.parameters())
        grace = enable(model, "topk:0.1,bits=2,every=2,overlap=true", optimizer, meshes(layout)[1])
        grace.stateful().load_state_dict({"ranks": tuple(saved)})
        own = [each["weights"]["weight"] for each in saved]
        torch.testing.assert_close(model.weight.data, own[site.rank] if layout == "ddp2" else (own[0] + own[1]) / 2)
        if layout == "ddp2":
            assert torch.equal(optimizer.state[model.bias]["exp_avg"], saved[site.rank]["optimizers"][0][1]["exp_avg"])
        grace.settle()
        assert grace.stats()["steps"] == 3 and not torch.equal(own[0], own[1])


@case()
def a_checkpoint_loads_with_compression_off_and_back(site, folder):
    Run("topk:0.1", "ddp4").train(2).save(folder / "on")
    with warnings_given() as messages:
        Run("off", "ddp4").load(folder / "on", 2).save(folder / "off")
    assert any("Compression is off" in each for each in messages)
    assert Run("topk:0.1", "ddp4").load(folder / "off", 2).train().grace.stats()["steps"] == 1
    assert "compressor topk" in error_of(lambda: Run("qsgd:15", "ddp4").load(folder / "on", 2))


@case()
def what_cannot_be_served_is_refused_by_name(site, folder):
    (shards, replicas), spec = meshes("2x2"), "topk:0.1"

    def refusal(model, spec=spec, **options):
        return error_of(lambda: enable(model, spec, torch.optim.SGD(model.parameters(), 1), **options))

    two_dimensions = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    message = refusal(fully_shard(Part(""), mesh=two_dimensions))
    assert 'fully_shard(module, mesh=mesh["shard"])' in message and "group=" in message
    assert refusal(fully_shard(Part(""), mesh=two_dimensions), "off") == "no error"
    sharded = partial(fully_shard, mesh=shards)
    assert "every needs replicas" in refusal(sharded(Part("")), "topk:0.1,every=1")
    assert "different shards" in refusal(sharded(Part("")), group=dist.group.WORLD)
    assert "process group" in refusal(sharded(Part("")), group=two_dimensions["replicate"])
    assert "shard_placement_fn" in refusal(sharded(nn.Linear(4, 4, False), shard_placement_fn=lambda _: Shard(1)))
    assert "meta device" in refusal(sharded(nn.Linear(4, 4, device="meta")), group=replicas)
    hooked = sharded(Part(""))
    hooked.set_all_reduce_hook(print)
    assert "set_all_reduce_hook" in refusal(hooked, group=replicas)
    assert "FSDP1" in refusal(FullyShardedDataParallel(Part(""), device_id=torch.device("cpu")))
    with warnings_given() as messages:
        enable(sharded(Part("")), grace_from_params(spec))
    assert len(messages) == 1 and "2 of 4 ranks" in messages[0]

"""What every method promises, as one suite that any transport can run.

Each promise runs on all ranks at once, asserts what one rank can see, and returns what must be equal on all.
A new method needs a statement in reference.py, and is then tested here.
"""

import hashlib
import io
import random
from functools import partial

import numpy as np
import pytest
import torch

from grace_dl import GraceError
from grace_dl.methods.catalogue import CODECS, example_specs
from support.reference import Simulation, assert_matches


def codec_of(spec):
    return CODECS[spec.split(",")[0].split(":")[0]]


SPECS = example_specs()
SLICED_SPECS = [
    f"{spec},communicator=alltoall"
    for spec in SPECS
    if not (codec_of(spec).summable or codec_of(spec).varying or spec.startswith("dgc"))
]
SHAPES = {"conv": (12, 6, 3, 3), "bias": (9,), "matrix": (40, 129), "scalar": (), "empty": (0, 3), "seven": (7,)}
#: Makes the tensors above fall into several buckets.
SMALL_BUCKETS = "bucket_mb=0.003"


class Rank:
    """`build(spec)` gives a grace object on this rank's transport."""

    def __init__(self, rank, world, build, sums_repeat=True):
        self.rank, self.world, self._build, self.sums_repeat = rank, world, build, sums_repeat

    def make(self, spec, *settings):
        return self._build(",".join([spec, "timeout=120", *settings]))

    def gradients(self, step, rank=None):
        generator = np.random.RandomState([self.rank if rank is None else rank, step])
        return {
            name: torch.tensor(0.02 * generator.standard_normal(shape), dtype=torch.float32)
            for name, shape in SHAPES.items()
        }

    def everyones(self, step, name):
        return [self.gradients(step, rank)[name].numpy() for rank in range(self.world)]


def exchange(grace, gradients):
    return dict(zip(gradients, grace.step_all(gradients.items())))


def fingerprint(results):
    tensors = [tensor for result in results for tensor in result.values()]
    return hashlib.sha256(b"".join(tensor.double().numpy().tobytes() for tensor in tensors)).hexdigest()


def assert_same(me, spec, first, second):
    """Bit for bit, unless the transport adds in an order of its own."""
    for name in first:
        if me.world <= 2 or not codec_of(spec).summable:
            assert torch.equal(first[name], second[name]), name
        else:
            assert_matches(first[name].numpy(), second[name].numpy(), spec, name)


def matches_the_numpy_statement(me, spec):
    grace, sliced = me.make(spec, SMALL_BUCKETS, "seed=5"), "alltoall" in spec
    simulations = {name: Simulation(spec, place, 5, sliced) for place, name in enumerate(SHAPES)}
    results = [exchange(grace, me.gradients(step)) for step in range(3)]
    for step, result in enumerate(results):
        for name, simulation in simulations.items():
            assert_matches(
                result[name].numpy(), simulation.step(me.everyones(step, name)), spec, f"{name}, step {step}"
            )
    return fingerprint(results)


def keeps_shape_type_and_input(me, spec):
    values = me.gradients(0)
    layouts = {
        **{f"size {size}": values["matrix"].flatten()[:size].clone() for size in (1, 7, 8, 9, 129)},
        **{name: values[name] for name in ("scalar", "empty")},
        "transposed": values["matrix"].t(),
        "channels last": values["conv"].contiguous(memory_format=torch.channels_last),
        "every other": values["matrix"][:, ::2],
        "expanded": values["bias"].expand(20, 9),
    }
    tensors = dict(layouts)
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        tensors.update({f"{name} {dtype}": layouts[name].to(dtype) for name in ("size 7", "scalar", "transposed")})
    before = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    results = exchange(me.make(spec), tensors)
    assert all(torch.equal(tensors[name], before[name]) for name in tensors)
    for name, result in results.items():
        assert (result.shape, result.dtype) == (tensors[name].shape, tensors[name].dtype), name
        assert result.numel() == 0 or result.data_ptr() != tensors[name].data_ptr()
    grace = me.make(spec)
    grace.register(tensors.items())
    own = {name: tensor if name == "expanded" else tensor.clone() for name, tensor in tensors.items()}
    sent = {name: grace.send_step(tensor, name) for name, tensor in own.items()}
    assert_same(me, spec, *_floats32(results, {name: grace.receive_step(*sent[name]) for name in sent}))
    assert_same(me, spec, *_floats32(results, exchange(me.make(spec), before)))
    return fingerprint([results])


def _floats32(*results):
    return [{name: tensor for name, tensor in each.items() if tensor.dtype == torch.float32} for each in results]


def ignores_order_and_buckets(me, spec):
    whole, bucketed, one_by_one = me.make(spec), me.make(spec, SMALL_BUCKETS), me.make(spec)
    bucketed.register(me.gradients(0).items())
    results = []
    for step in range(2):
        results.append(exchange(whole, me.gradients(step)))
        gradients, order = me.gradients(step), list(SHAPES)[:: -1 if (me.rank + step) % 2 else 1]
        sent = {name: bucketed.send_step(gradients[name], name) for name in order}
        assert_same(me, spec, results[-1], {name: bucketed.receive_step(*sent[name]) for name in order})
        sent = {name: one_by_one.send_step(gradient, name) for name, gradient in me.gradients(step).items()}
        assert_same(me, spec, results[-1], {name: one_by_one.receive_step(*sent[name]) for name in order})
    return fingerprint(results)


def residual_loses_nothing(me, spec):
    codec = codec_of(spec)
    if codec.votes:
        return None
    grace = me.make(spec, *([] if codec.name in ("efsignsgd", "powersgd") else ["memory=residual"]))
    results = [exchange(grace, me.gradients(step)) for step in range(4)]
    states = [each["state"] for each in grace.gather_state_dict()["ranks"]]
    for name in SHAPES:
        held = sum(state["memory.residuals"].get(name, torch.zeros(SHAPES[name])) for state in states) / me.world
        slices = [state["communicator.slice_residuals"].get(name) for state in states]
        if slices[0] is not None:
            held = held + torch.cat(slices).view(held.shape)
        inputs = sum(np.mean(me.everyones(step, name), axis=0) for step in range(4))
        outputs = sum(result[name] for result in results) + held / (0.1 if codec.name == "efsignsgd" else 1)
        # The wire's own sum of halves rounds where no rank sees it.
        rounding = {"fp16": 2e-4, "bf16": 2e-3} if me.world > 1 else {}
        np.testing.assert_allclose(outputs, inputs, rtol=0, atol=rounding.get(codec.name, 1e-6))
    return fingerprint(results)


def leaves_the_users_generators_alone(me, spec):
    def states():
        _, words, *position = np.random.get_state()
        return torch.get_rng_state().tolist(), words.tolist(), position, random.getstate()

    before = states()
    first, again, other = (exchange(me.make(spec, f"seed={seed}"), me.gradients(0)) for seed in (1, 1, 2))
    assert states() == before
    assert_same(me, spec, first, again)
    if spec.startswith(("randomk", "qsgd", "terngrad", "natural", "powersgd")):
        assert not torch.equal(first["matrix"], other["matrix"])
    return fingerprint([first, other])


def survives_non_finite_values(me, spec):
    grace, undisturbed, results = me.make(spec), me.make(spec), []
    for step, poison in enumerate([None, float("inf"), None, float("nan"), None]):
        gradients = me.gradients(step)
        if poison and me.rank == step % me.world:
            gradients["matrix"][3, 77] = gradients["bias"][8] = poison
        result, expected = exchange(grace, gradients), exchange(undisturbed, me.gradients(step))
        for name in ("matrix", "bias"):
            assert bool(torch.isfinite(result.pop(name)).all()) == (poison is None), (name, step)
            for kept in grace.state_dict()["ranks"][0]["state"].values():
                assert not (poison and name in kept and kept[name].any())
        assert_same(me, spec, result, expected)
        results.append(result)
    return fingerprint(results)


def saturates(me, spec):
    grace, results = me.make(spec), []
    for step in range(3):
        gradients = {}
        for dtype in (torch.float32, torch.float16):
            largest = torch.finfo(torch.float16 if spec == "fp16" else torch.bfloat16 if spec == "bf16" else dtype).max
            largest = min(largest, torch.finfo(dtype).max if spec != "bf16" or dtype == torch.float32 else 65280)
            gradients[f"equal {dtype}"] = torch.full((30, 40), largest, dtype=dtype)
            gradients[f"signs {dtype}"] = (me.gradients(step)["matrix"].sign() * largest).to(dtype)
            gradients[f"zero {dtype}"] = torch.zeros(30, 40, dtype=dtype)
            gradients[f"tiny {dtype}"] = (me.gradients(step)["conv"] * 1e-40).to(dtype)
        results.append(exchange(grace, gradients))
        assert [name for name, result in results[-1].items() if not torch.isfinite(result).all()] == []
        assert results[-1]["equal torch.float32"].max() > (0 if grace.is_vote else 1e4)
        assert grace.is_vote or not results[-1]["zero torch.float32"].any()
    return fingerprint(results)


def resumes_bit_for_bit(me, spec):
    grace, results, saved = me.make(spec, "warmup_steps=1"), [], io.BytesIO()
    for step in range(5):
        if step == 3:
            torch.save([grace.state_dict(), grace.gather_state_dict()], saved)
        results.append(exchange(grace, me.gradients(step)))
    # In torch 1.13, weights_only refuses even a Python float.
    for state in torch.load(io.BytesIO(saved.getvalue()), weights_only=not torch.__version__.startswith("1.")):
        resumed = me.make(spec, "warmup_steps=1")
        resumed.load_state_dict(state)
        for step in (3, 4):
            result = exchange(resumed, me.gradients(step))
            assert_same(me, spec, result, results[step])
            assert not me.sums_repeat or fingerprint([result]) == fingerprint([results[step]])
        assert resumed.stats() == grace.stats() or not me.sums_repeat
    return fingerprint(results)


def names_a_disagreement(me, spec):
    odd, messages = me.rank == me.world - 1, []
    if me.world == 1:
        return None
    grace, undisturbed = me.make(spec), me.make(spec)
    exchange(grace, me.gradients(0)), exchange(undisturbed, me.gradients(0))
    other_method = me.make(("fp16" if spec == "none" else "none") if odd else spec)
    other_shape = {**me.gradients(0), **({"bias": torch.zeros(10)} if odd else {})}
    grace.seed = int(odd)
    for attempt, difference in [
        (lambda: exchange(other_method, me.gradients(0)), "compressor is"),
        (lambda: exchange(me.make(spec), other_shape), r"'bias' is float32 of shape \(9,\) .* shape \(10,\)"),
        (lambda: exchange(grace, me.gradients(1)), f"seed is 0 on .* 1 on rank {me.world - 1}"),
    ]:
        with pytest.raises(GraceError, match=difference) as caught:
            attempt()
        messages.append(str(caught.value))
    grace.seed = 0
    assert_same(me, spec, exchange(grace, me.gradients(1)), exchange(undisturbed, me.gradients(1)))
    return messages


def gives_one_result_by_any_communicator(me, spec):
    if "alltoall" in spec:
        return None
    graces = [me.make(spec), me.make(spec, "communicator=allgather"), me.make(spec, "communicator=broadcast")]
    results = []
    for step in range(2):
        default, gathered, broadcast = (exchange(grace, me.gradients(step)) for grace in graces)
        for name in SHAPES:
            assert_matches(gathered[name].numpy(), default[name].numpy(), spec, name)
        assert_same(me, spec, gathered, broadcast)
        results.append(broadcast)
    return fingerprint(results)


PROMISES = [
    matches_the_numpy_statement,
    keeps_shape_type_and_input,
    ignores_order_and_buckets,
    residual_loses_nothing,
    leaves_the_users_generators_alone,
    survives_non_finite_values,
    saturates,
    resumes_bit_for_bit,
    names_a_disagreement,
    gives_one_result_by_any_communicator,
]
#: On real processes a few methods stand for all in `alltoall`, whose collectives are the same for each.
LAUNCHED_SPECS = SPECS + [spec for spec in SLICED_SPECS if spec.startswith(("topk", "efsignsgd"))]


def cases(me):
    """For `launch.serve`."""
    from support.layers import MIXES, check_each_tensor_gets_its_method

    promised = {f"{each.__name__} {spec}": partial(each, me, spec) for spec in LAUNCHED_SPECS for each in PROMISES}
    return {**promised, **{f"layers {mix}": partial(check_each_tensor_gets_its_method, me, mix) for mix in MIXES}}


def assert_kept(outcomes, spec):
    for promise in PROMISES:
        first, *others = outcomes[f"{promise.__name__} {spec}"]
        assert all(other == first for other in others), f"the ranks differ in {promise.__name__}"

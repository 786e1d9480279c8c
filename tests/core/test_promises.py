"""The promises of docs/concepts.md: the suite that every transport runs, then the clauses no transport affects."""

import random
import re
import sys

import numpy as np
import pytest
import torch

import grace_dl
from grace_dl.dist import grace_from_params
from grace_dl.errors import DisagreementError
from grace_dl.transports.in_process import Cluster
from support.promises import PROMISES, SLICED_SPECS, SPECS, exchange, fingerprint
from support.reference import assert_matches
from support.threads import on_ranks

OTHER_TYPES = [torch.float16, torch.bfloat16, torch.float64]
RANDOM_SPECS = [spec for spec in SPECS if spec.startswith(("randomk", "qsgd", "terngrad", "natural", "powersgd"))]


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize("spec", SPECS + SLICED_SPECS)
def test_promise(spec, promise):
    for world, ordered in [(1, False), (2, True), (3, False)]:
        first, *others = on_ranks(world, lambda me: promise(me, spec), ordered)
        assert all(other == first for other in others)


def state_of(grace, name):
    kinds = grace.state_dict()["ranks"][0]["state"]
    return {kind: kept[name] for kind, kept in kinds.items() if name in kept}


# The large one is of a size that `send_step` sums where it lies.
@pytest.mark.parametrize(("spec", "shape"), [*((spec, (40, 129)) for spec in SPECS), ("none", (1024, 1024))])
def test_step_changes_neither_its_input_nor_an_earlier_result(spec, shape):
    def work(me):
        grace, held = me.make(spec), []
        for step in range(2):
            gradient = torch.randn(shape, generator=torch.Generator().manual_seed(2 * step + me.rank))
            held.append((gradient, gradient.clone()))
            result = grace.step(gradient, "x")
            held.append((result, result.clone()))
        assert all(torch.equal(now, then) for now, then in held)
        assert len({tensor.data_ptr() for tensor, _ in held}) == 4

    on_ranks(2, work)


@pytest.mark.parametrize("spec", [spec for spec in SPECS + SLICED_SPECS if spec != "none"])
def test_memory_and_arithmetic_are_float32_whatever_the_gradients_type(spec):
    def work(me):
        for dtype in OTHER_TYPES:
            grace, in_float32 = me.make(spec), me.make(spec)
            for step in range(3):
                gradient = me.gradients(step)["matrix"].to(dtype)
                expected = in_float32.step(gradient.float(), "x").to(dtype)
                torch.testing.assert_close(grace.step(gradient, "x"), expected, rtol=0, atol=0)
            torch.testing.assert_close(state_of(grace, "x"), state_of(in_float32, "x"), rtol=0, atol=0)

    on_ranks(2, work)


@pytest.mark.parametrize("spec", ["none", "topk:0.1,skip=100", "topk:0.1,warmup_steps=1", "powersgd:1"])
def test_float64_that_goes_dense_keeps_its_digits_and_its_range(spec):
    def work(me):
        gradient = torch.tensor([1 + 2.0**-40 * me.rank, sys.float_info.max], dtype=torch.float64)
        return me.make(spec).step(gradient, "x").tolist()

    assert on_ranks(2, work) == [[1 + 2.0**-41, sys.float_info.max]] * 2


@pytest.mark.parametrize("spec", RANDOM_SPECS)
def test_the_users_generators_are_not_read(spec):
    def result_after(seed):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        return on_ranks(1, lambda me: fingerprint([exchange(me.make(spec), me.gradients(0))]))

    assert result_after(1) == result_after(2)


@pytest.mark.parametrize("spec", [*SPECS, *SLICED_SPECS, "topk:0.1,skip=1000000"])
def test_a_non_finite_value_of_any_type_reaches_every_rank_and_resets_its_state(spec):
    def work(me):
        for dtype in OTHER_TYPES:
            grace = me.make(spec)
            for step, poison in enumerate([float("inf"), -float("inf"), float("nan")]):
                gradient = me.gradients(step)["matrix"].to(dtype)
                assert grace.step(gradient, "x").isfinite().all(), (dtype, poison)
                if me.rank == step % 2:
                    gradient[39, 128] = poison
                assert not grace.step(gradient, "x").isfinite().all(), (dtype, poison)
                assert not any(kept.any() for kept in state_of(grace, "x").values()), (dtype, poison)

    on_ranks(2, work)


@pytest.mark.parametrize("world", [2, 3, 5])
@pytest.mark.parametrize(
    ("spec", "dtype", "wire"),
    [
        *(("none", dtype, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        ("fp16", torch.float32, torch.float16),
        ("bf16", torch.float32, torch.bfloat16),
        ("randomk:1", torch.float32, torch.float32),
    ],
)
def test_a_sum_of_the_largest_values_is_their_mean_and_not_merely_finite(spec, dtype, wire, world):
    def shares(rank):
        return torch.tensor([1, -1, rank == 0, 1 / (1 + rank)], dtype=torch.float64)

    largest = torch.finfo(wire).max
    expected = sum(map(shares, range(world))) / world
    for result in on_ranks(world, lambda me: me.make(spec).step((shares(me.rank) * largest).to(dtype), "x")):
        torch.testing.assert_close(result.double() / largest, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize(
    "spec", [spec for spec in SPECS + SLICED_SPECS if not spec.startswith(("fp16", "sign", "threshold", "inceptionn"))]
)
def test_a_gradient_near_the_end_of_float32_changes_only_the_units(spec):
    """The methods that are left out have a scale of their own."""
    # A block's norm is sent too, and must fit.
    factor = 2.0**129 if spec.startswith("qsgd") else 2.0**131

    def work(me):
        gradient = me.gradients(0)["matrix"]
        huge = (gradient.double() * factor).float()
        assert 1e37 < huge.max() < float("inf")
        result = me.make(spec).step(huge, "x").double() / factor
        assert_matches(result.numpy(), me.make(spec).step(gradient, "x").numpy(), spec)

    on_ranks(3, work)


def with_sorted_keys(tree):
    if isinstance(tree, dict):
        return {key: with_sorted_keys(tree[key]) for key in sorted(tree)}
    return [with_sorted_keys(each) for each in tree] if isinstance(tree, list) else tree


@pytest.mark.parametrize("spec", RANDOM_SPECS)
def test_a_resume_is_exact_though_the_file_and_the_script_list_the_tensors_in_other_orders(spec):
    def work(me):
        grace, resumed = me.make(spec), me.make(spec)
        exchange(grace, me.gradients(0))
        resumed.load_state_dict(with_sorted_keys(grace.state_dict()))
        backwards = dict(reversed(list(me.gradients(1).items())))
        torch.testing.assert_close(exchange(resumed, backwards), exchange(grace, me.gradients(1)), rtol=0, atol=0)

    on_ranks(2, work)


def message_on_every_rank(attempt):
    def work(me):
        with pytest.raises(DisagreementError) as caught:
            attempt(me)
        return str(caught.value)

    (message,) = set(on_ranks(3, work))
    return message


@pytest.mark.parametrize(
    ("usual", "odd", "difference"),
    [
        ("topk:0.1", "topk:0.1,memory=none", "memory is residual on ranks 0, 1, none on rank 2"),
        ("topk:0.1", "topk:0.1,communicator=broadcast", "communicator is allgather on ranks 0, 1, broadcast on rank 2"),
        ("topk:0.1", "topk:0.2", "compress_ratio is 0.1 on ranks 0, 1, 0.2 on rank 2"),
        ("qsgd:15", "qsgd:14", "quantum_num is 15 on ranks 0, 1, 14 on rank 2"),
        ("topk:0.1", "topk:0.1,beta=0.5", "beta is 1.0 on ranks 0, 1, 0.5 on rank 2"),
        ("topk:0.1,warmup_steps=2", "topk:0.1,warmup_steps=3", "warmup_steps is 2 on ranks 0, 1, 3 on rank 2"),
        ("topk:0.1,bucket_mb=1.5", "topk:0.1,bucket_mb=2.5", "bucket_mb is 1.5 on ranks 0, 1, 2.5 on rank 2"),
        ("topk:0.1", "topk:0.1,skip=100", "skip is .* on ranks 0, 1, .*100.* on rank 2"),
        ("topk:0.1", "topk:0.1,skip=bias", "skip is .* on ranks 0, 1, .*bias.* on rank 2"),
    ],
)
def test_ranks_that_differ_in_a_setting_all_hear_which(usual, odd, difference):
    message = message_on_every_rank(lambda me: exchange(me.make(odd if me.rank == 2 else usual), me.gradients(0)))
    assert re.search(difference, message), message


ONES = torch.ones(4)


@pytest.mark.parametrize(
    ("odd", "difference"),
    [
        ({"a": ONES, "b": ONES.half()}, "'b' is float32 of shape (4,) on ranks 0, 1, float16 of shape (4,) on rank 2"),
        ({"a": ONES, "b": ONES.view(2, 2)}, "'b' is float32 of shape (4,) on ranks 0, 1, float32 of shape (2, 2) on"),
        ({"a": ONES, "c": ONES}, "'c' is absent on ranks 0, 1, float32 of shape (4,) on rank 2"),
        ({"a": ONES}, "'b' is float32 of shape (4,) on ranks 0, 1, absent on rank 2"),
        ({"b": ONES, "a": ONES}, "the order of the tensors is"),
    ],
)
def test_ranks_that_differ_in_their_tensors_all_hear_how(odd, difference):
    usual = {"a": ONES, "b": ONES}
    assert difference in message_on_every_rank(lambda me: exchange(me.make("topk:0.5"), odd if me.rank == 2 else usual))


def test_ranks_that_first_met_their_tensors_in_another_order_all_hear_of_it():
    """That order keys the random positions, which would silently differ."""

    def attempt(me):
        grace = me.make("randomk:0.5")
        grace.register([(name, ONES) for name in ("ba" if me.rank == 2 else "ab")])
        exchange(grace, {"a": ONES, "b": ONES})

    assert "'a' among the tensors is 0 on ranks 0, 1, 1 on rank 2" in message_on_every_rank(attempt)


def test_ranks_that_differ_in_version_all_hear_of_it(monkeypatch):
    cluster, graces = Cluster(2), [grace_from_params("topk:0.5,timeout=120") for _ in range(2)]
    for grace, transport in zip(graces, cluster.transports):
        grace.bind(transport)
    # The ranks share this process, so one starts its step before the version changes, and the other after.
    ours, sent = grace_dl.__version__, [graces[0].send_step(torch.ones(4), "x")]
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "grace_dl" and "__version__" in vars(module):
            monkeypatch.setattr(module, "__version__", "99.0")
    sent.append(graces[1].send_step(torch.ones(4), "x"))

    def receive(rank):
        with pytest.raises(DisagreementError, match=f"version is {ours} on rank 0, 99.0 on rank 1"):
            graces[rank].receive_step(*sent[rank])

    cluster.run(receive)

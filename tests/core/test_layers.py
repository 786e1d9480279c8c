"""A method for each layer."""

import io
import re
import warnings

import pytest
import torch

from grace_dl import GraceError
from grace_dl.check import check_method
from grace_dl.compat.communicator import session_of
from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.allgather import Allgather
from support.layers import MIXES, check_each_tensor_gets_its_method, with_layers
from support.promises import SHAPES, exchange, fingerprint
from support.threads import on_ranks


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("mix", MIXES)
def test_each_tensor_gets_what_its_method_alone_would_give_it(mix, ordered):
    assert len(set(on_ranks(3, lambda me: check_each_tensor_gets_its_method(me, mix), ordered))) == 1


@pytest.mark.parametrize(
    "specs",
    [
        ["topk:0.1", "qsgd:3", "efsignsgd", "topk:0.3,bits=4", "dgc:0.1", "signum"],
        ["powersgd:1", "randomk:0.1", "powersgd:2", "randomk:0.5"],
        ["threshold:0.01", "adaq:0.1", "inceptionn"],
        [f"{spec},communicator=alltoall" for spec in ("topk:0.1", "efsignsgd", "qsgd:3")],
    ],
    ids=["gathered", "summed", "varying", "alltoall"],
)
def test_more_patterns_take_no_more_collectives(specs):
    def collectives(me, patterns):
        layers = {f"layer{index}.": specs[(index + 1) % len(specs)] for index in range(patterns)}
        grace, started = with_layers(me, specs[0], layers), []
        transport = session_of(grace).channel.transport
        start = transport._start
        transport._start = lambda name, *more: started.append(name) or start(name, *more)
        grace.step_all((f"layer{index}.weight", me.gradients(index)["matrix"]) for index in range(13))
        del transport._start
        return len(started)

    assert on_ranks(2, lambda me: collectives(me, 12) == collectives(me, 0)) == [True, True]


def methods_of(grace, names):
    """Tells `none`, `signsgd` and `topk:0.5` apart by their results."""
    results = grace.step_all((name, torch.tensor([2.0, -3.0])) for name in names)
    return [{2: "none", 1: "signsgd", 0: "topk"}[int(result[0])] for result in results]


@pytest.mark.parametrize(
    "make",
    [
        lambda layers: grace_from_params("topk:0.5", layers=layers),
        lambda layers: grace_from_params({"compressor": "topk", "ratio": 0.5, "memory": "residual", "layers": layers}),
        lambda layers: grace_from_params(f"topk:0.5,layers={layers}"),
        lambda layers: Allgather(*(getattr(grace_from_params("topk:0.5"), role) for role in ROLES), layers=layers),
    ],
    ids=["argument", "key", "string", "constructor"],
)
def test_the_first_match_wins(make):
    layers = {"embed*": {"compressor": "signsgd"}, "*.bias": "off"}
    names = ["module.embed.bias", "fc.bias", "fc.weight"]
    assert on_ranks(1, lambda me: methods_of(me.bind(make(layers)), names)) == [["signsgd", "none", "topk"]]


ROLES = ("compressor", "memory")


def test_skip_and_warm_up_come_before_layers():
    def work(me):
        grace = with_layers(me, "topk:0.5,skip=a,warmup_steps=1", {re.compile("a|b"): "signsgd"})
        return [methods_of(grace, "abc") for _ in range(2)]

    assert on_ranks(1, work) == [[["none"] * 3, ["none", "signsgd", "topk"]]]


def test_auto_chooses_for_the_other_tensors():
    def work(me):
        grace = with_layers(me, "auto", {"bias": "signsgd"})
        while grace.choice is None:
            assert exchange(grace, me.gradients(0))["bias"].abs().eq(1).all()

    on_ranks(2, work)


def test_a_pattern_that_matches_nothing_warns_once():
    def work(me):
        grace = with_layers(me, "topk:0.5", {"bias": "none", "embed*": "qsgd:3"})
        for step in range(2):
            exchange(grace, me.gradients(step))

    with pytest.warns(UserWarning, match=r"layers\['embed\*'\] matches no tensor.*'conv'") as caught:
        on_ranks(1, work)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "other, difference",
    [
        ({}, r"layers is \['bias'\] on rank 0, \[\] on rank 1"),
        ({"bias": "qsgd:5"}, r"quantum_num in layers\['bias'\] is 3 on rank 0, 5 on rank 1"),
        ({"bias": "natural"}, r"compressor in layers\['bias'\] is qsgd on rank 0, natural on rank 1"),
    ],
)
def test_ranks_that_differ_hear_how(other, difference):
    def work(me):
        with pytest.raises(GraceError, match=difference):
            exchange(with_layers(me, "topk:0.5", other if me.rank else {"bias": "qsgd:3"}), me.gradients(0))

    on_ranks(2, work)


@pytest.mark.parametrize(
    "layers, message",
    [
        (["bias"], "layers takes a dict"),
        ({"": "fp16"}, "selects nothing"),
        ({"bias": "topkk"}, "In layers, 'bias' cannot have 'topkk'.*Did you mean 'topk'"),
        ({"bias": "auto"}, "main method only"),
        ({"bias": "topk,seed=1"}, "seed is a setting of the whole object"),
        ({"bias": "topk,communicator=allreduce"}, r"In layers\['bias'\], allreduce cannot carry topk"),
        ({"(": "fp16"}, "not a valid regular expression"),
    ],
)
def test_what_cannot_work_is_refused(layers, message):
    with pytest.raises(GraceError, match=message):
        grace_from_params("topk:0.1", layers=layers)


def test_a_pattern_that_stands_twice_in_json_is_refused():
    with pytest.raises(GraceError, match="a key twice"):
        grace_from_params('none,layers={"w": "topk", "w": "none"}')


LOSSLESS = {"conv": "efsignsgd,communicator=alltoall", "bias": "topk:0.2,bits=2", "matrix": "powersgd:2"}


def saved_after_two_steps(me, layers):
    grace, file = with_layers(me, "topk:0.1", layers), io.BytesIO()
    results = [exchange(grace, me.gradients(step)) for step in range(2)]
    torch.save(grace.gather_state_dict(), file)
    return grace, results, torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_checkpoint_resumes_bit_for_bit():
    def work(me):
        (grace, _, state), resumed = saved_after_two_steps(me, LOSSLESS), with_layers(me, "topk:0.1", LOSSLESS)
        resumed.load_state_dict(state)
        return [fingerprint([exchange(each, me.gradients(2))]) for each in (grace, resumed)]

    assert len({digest for digests in on_ranks(2, work) for digest in digests}) == 1


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize(
    "before, after",
    [(LOSSLESS, LOSSLESS), ({}, LOSSLESS), (LOSSLESS, {**LOSSLESS, "conv": "efsignsgd:0.5"})],
    ids=["same", "added", "other settings"],
)
def test_nothing_unsent_is_lost_in_another_job(before, after, world):
    (_, results, state), _ = on_ranks(2, lambda me: saved_after_two_steps(me, before))
    inputs = on_ranks(2, lambda me: [me.gradients(step) for step in range(2)])

    def work(me):
        grace, zeros = with_layers(me, "topk:0.1", after), {name: torch.zeros(shape) for name, shape in SHAPES.items()}
        grace.load_state_dict(state)
        first, grace.skip = exchange(grace, zeros), "*"
        return [first, exchange(grace, zeros)]

    outputs = results + on_ranks(world, work)[0]
    for name in SHAPES:
        expected = sum(step[name] for of_rank in inputs for step in of_rank) / 2
        torch.testing.assert_close(sum(each[name] for each in outputs), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("layers", [{}, {"bias": "onebit"}])
def test_a_checkpoint_of_other_layers_is_refused(layers):
    def work(me):
        *_, state = saved_after_two_steps(me, {"bias": "topk:0.5"})
        with pytest.raises(GraceError, match=r"layers\['bias'\], but this one has"):
            with_layers(me, "topk:0.1", layers).load_state_dict(state)

    on_ranks(1, work)


def test_the_public_check_finds_each_layers_residual():
    assert check_method(lambda: grace_from_params("topk:0.1", layers=LOSSLESS)).nothing_lost


def test_assigning_layers_warns_that_it_changes_nothing():
    with pytest.warns(UserWarning, match="'layers' belongs to the spec"):
        grace_from_params("topk").layers = {"bias": "none"}


def test_with_compression_off_layers_are_off_too():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        grace = grace_from_params("off", layers={"a": "signsgd", "nothing": "fp16"})
        assert grace.is_off and on_ranks(1, lambda me: methods_of(me.bind(grace), "a")) == [["none"]]

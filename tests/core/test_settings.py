"""A setting takes effect as it was meant, or says that it does not."""

import contextlib
import re
import warnings

import numpy as np
import pytest
import torch

from grace_dl import GraceError
from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.dist.communicator.allreduce import Allreduce
from grace_dl.dist.compressor.powersgd import PowerSGDCompressor
from grace_dl.dist.compressor.topk import TopKCompressor
from grace_dl.dist.memory.powersgd import PowerSGDMemory
from grace_dl.dist.memory.residual import ResidualMemory
from grace_dl.transports.in_process import Cluster

pytestmark = pytest.mark.filterwarnings("error")
SIZES = {"embed.weight": 3000, "fc.weight": 1010, "fc.bias": 999, "Norm.weight": 2000}
MATRIX = torch.randn(30, 20, generator=torch.Generator().manual_seed(0))


def alone(grace):
    grace = grace_from_params(grace) if isinstance(grace, (str, dict)) else grace
    grace.bind(Cluster(1).transports[0])
    return grace


def dense_ones(grace, prefix=""):
    means = grace.step_all((prefix + name, torch.ones(size)) for name, size in SIZES.items())
    return {name for name, mean in zip(SIZES, means) if mean.all()}


@pytest.mark.parametrize(
    "skip", ['"bias"', "'bias'", "“bias”", "1k", "1 000", "[bias]", "('bias',)", "bias\r\n", "[1K]", "'*.bias'"]
)
@pytest.mark.parametrize("rest", ["", ";warmup_steps=1", " warmup_steps=1", ', warmup_steps="1"'])
def test_skip_as_typed(skip, rest):
    grace = alone(f"topk:0.01,skip={skip}{rest}")
    assert not rest or dense_ones(grace) == set(SIZES)
    assert dense_ones(grace) == {"fc.bias"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: "bias,Norm",
        lambda: "bias; Norm",
        lambda: '["bias", "Norm"]',
        lambda: "{1k, Norm}",
        lambda: "(bias|Norm)",
        lambda: {"bias", "Norm"},
        lambda: (each for each in ("bias", "Norm")),
        lambda: dict.fromkeys(["bias", "Norm"]).keys(),
        lambda: [np.int64(1000), re.compile("^norm", re.IGNORECASE)],
        lambda: re.compile("bias | Norm  # both", re.VERBOSE),
    ],
)
def test_several_rules_in_a_dict_or_an_attribute(make):
    assigned = alone("topk:0.01")
    assigned.skip = make()
    for grace in (assigned, alone({"compressor": "topk", "compress_ratio": 0.01, "memory": None, "skip": make()})):
        assert dense_ones(grace) == dense_ones(grace) == {"fc.bias", "Norm.weight"}


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "_orig_mod.module._checkpoint_wrapped_module."])
def test_a_pattern_looks_through_a_models_wrappers(prefix):
    assert dense_ones(alone("topk:0.01,skip=fc.*,skip=^embed"), prefix) == {"fc.weight", "fc.bias", "embed.weight"}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize(
    ("pattern", "dense"),
    [
        ("^(?!fc)", {"embed.weight", "Norm.weight"}),
        ("^[^f]", {"embed.weight", "Norm.weight"}),
        ("d.*", set()),
        ("^(?=embed)", {"embed.weight"}),
    ],
)
def test_a_wrappers_name_never_makes_a_pattern_match(prefix, pattern, dense):
    grace = alone("topk:0.01")
    grace.skip = [pattern, "bias$"]
    with contextlib.nullcontext() if dense else pytest.warns(UserWarning, match="matches no tensor"):
        assert dense_ones(grace, prefix) == {*dense, "fc.bias"}


def test_a_layers_number_is_not_silently_taken_for_a_size():
    assert dense_ones(alone("topk:0.01,skip=2.*"), "2.") == set(SIZES)
    with pytest.warns(UserWarning, match=r"skip=2 is a size.*2\.\*"):
        assert dense_ones(alone("topk:0.01,skip=2"), "2.") == set()


def test_a_count_that_looks_like_thousands_says_how_it_is_read():
    with pytest.warns(UserWarning, match="1.000 is read as 1"):
        assert alone("topk:0.01,warmup_steps=1.000").warmup_steps == 1


@pytest.mark.parametrize("spec", ["topk:0.01", "auto"])
@pytest.mark.parametrize("together", [True, False])
def test_a_pattern_that_matches_nothing_warns_once(spec, together):
    grace = alone(f"{spec},skip=embeding,skip=Norm")
    with pytest.warns(UserWarning, match="skip='embeding' matches no tensor.*'embed.weight'") as caught:
        for _ in range(3):
            dense_ones(grace) if together else [grace.step(torch.ones(size), name) for name, size in SIZES.items()]
    assert len(caught) == 1


@pytest.mark.parametrize("part", ["compressor", "memory"])
@pytest.mark.parametrize("attribute", ["rank", "compress_rank"])
@pytest.mark.parametrize(
    "make", [lambda: "powersgd:4", lambda: Allreduce(PowerSGDCompressor(), PowerSGDMemory(None, 4))]
)
def test_powersgds_rank_changes_wherever_it_is_assigned(make, part, attribute):
    grace = alone(make())
    assert torch.linalg.matrix_rank(grace.step(MATRIX, "x")) == 4
    for rank in (1, 2, 6, 1):
        setattr(getattr(grace, part), attribute, rank)
        assert torch.linalg.matrix_rank(grace.step(MATRIX, "x")) == rank
        assert grace.compressor.rank == grace.compressor.compress_rank == grace.memory.compress_rank == rank


def test_two_different_ranks_are_refused_until_they_agree():
    grace = alone("powersgd:4")
    grace.compressor.rank, grace.memory.compress_rank = 1, 2
    with pytest.raises(GraceError, match="rank=1, but its memory has compress_rank=2"):
        grace.step(MATRIX, "x")
    grace.compressor.rank = 2
    assert torch.linalg.matrix_rank(grace.step(MATRIX, "x")) == 2


@pytest.mark.parametrize(
    ("spec", "part", "attribute", "cure"),
    [
        ("topk", "compressor", "ratio", "Did you mean 'compress_ratio'"),
        ("topk", "compressor", "compression_ratio", "Did you mean 'compress_ratio'"),
        ("topk", "compressor", "k", "Did you mean 'compress_ratio'"),
        ("qsgd", "compressor", "quantumNum", "Did you mean 'quantum_num'"),
        ("dgc", "memory", "clipping", "Did you mean 'gradient_clipping'"),
        ("dgc", "compressor", "gradient_clipping", "belongs to grace.memory"),
        ("topk", "memory", "compress_ratio", "belongs to grace.compressor"),
        ("topk", "compressor", "skip", "belongs to the grace object"),
        ("topk", None, "ratio", "'compress_ratio' belongs to grace.compressor"),
        ("powersgd", None, "rank", "'compress_rank' belongs to grace.compressor"),
        ("topk", None, "warmup", "Did you mean 'warmup_steps'"),
        ("topk", None, "communicator", "belongs to the spec"),
        ("auto", None, "among", "belongs to the spec"),
        ("auto", "compressor", "compress_ratio", "Its settings are: none"),
    ],
)
def test_an_assignment_that_changes_nothing_warns(spec, part, attribute, cure):
    grace = grace_from_params(spec)
    with pytest.warns(UserWarning, match=f"no setting '{attribute}', so this changes nothing.*{cure}") as caught:
        setattr(getattr(grace, part) if part else grace, attribute, 1)
    assert [warning.filename for warning in caught] == [__file__]


def test_users_attributes_are_their_own():
    class Scheduled(TopKCompressor):
        def __init__(self, ratio):
            super().__init__(ratio)
            self.ratio, self.warmup_steps = ratio, 5

    class Local(PowerSGDMemory):
        def __init__(self):
            super().__init__(None, 3)
            self.rank = 0

    grace = alone(Allgather(Scheduled(0.5), ResidualMemory()))
    grace.compressor.momentum = grace.label = grace.memory.note = "mine"
    assert grace.step(torch.tensor([1.0, 2]), "x").tolist() == [0, 2]
    assert torch.linalg.matrix_rank(alone(Allreduce(PowerSGDCompressor(), Local())).step(MATRIX, "x")) == 3


def test_a_communicator_that_sends_the_payloads_itself_says_that_it_skips_nothing():
    class Own(Allgather):
        def send_receive(self, *arguments):
            return super().send_receive(*arguments)

    grace = alone(Own(TopKCompressor(0.01), ResidualMemory(), skip="bias"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert dense_ones(grace) == set()
    assert [str(each.message) for each in caught] == [
        "Own sends the payloads itself, so layers, skip and warmup_steps are not used. To use them, do not override "
        "async_send, wait_receive or send_receive."
    ]

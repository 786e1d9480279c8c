"""Top-k with `bits`: its format, its size, and what its decoder refuses."""

import numpy as np
import pytest
import torch

from grace_dl import GraceError
from grace_dl.bench import resnet50
from grace_dl.dist import grace_from_params
from grace_dl.dist.compressor.topk import TopKCompressor
from support.threads import on_ranks


def gradient():
    values = torch.zeros(40)
    values[[3, 4, 22, 39]] = torch.tensor([1.0, -3.0, 9.0, -7.0])
    return values


def test_the_format():
    compressor = TopKCompressor(0.1, bits=2)
    (levels, words), context = compressor.compress(gradient(), "x")
    # Three low bits: entry i marks bit i + position // 8, and holds its sign, its level and position % 8.
    assert levels.tolist() == [2, 8] and words.tolist() == [0b1001_0011, 0b11111_01110_10100_00011]
    assert compressor.decompress([levels, words], context)[[3, 4, 22, 39]].tolist() == [2, -2, 8, -8]


@pytest.mark.parametrize(
    "levels, words",
    [
        ([2, 8], [0b0001_0011, 0b11111_01110_10100_00011]),
        ([2, 8], [0b1101_0011, 0b11111_01110_10100_00011]),
        ([2, 8], [0b1001_0011, 0b11111_01110_10011_00011]),
        ([2, 8], [0b1_0001_0011, 0b11111_01110_10100_00011]),
        ([8, 2], [0b1001_0011, 0b11111_01110_10100_00011]),
        ([2, 8], [0b1001_0011]),
    ],
    ids=["too few", "too many", "twice", "outside", "falling levels", "cut off"],
)
def test_a_damaged_payload_is_refused(levels, words):
    compressor = TopKCompressor(0.1, bits=2)
    _, context = compressor.compress(gradient(), "x")
    with pytest.raises(GraceError, match="damaged|lengths"):
        compressor.decompress([torch.tensor(levels, dtype=torch.float32), torch.tensor(words).int()], context)


def test_resnet_50_costs_under_12_bits_an_entry():
    named = [(str(index), torch.from_numpy(each)) for index, each in enumerate(resnet50.gradients(0))]

    def work(me):
        grace = me.make("topk:0.01,bits=2")
        return sum(int(each.count_nonzero()) for each in grace.step_all(named)), grace.stats()

    ((entries, stats),) = on_ranks(1, work)
    assert 8 * stats["sent_bytes"] <= 12 * entries and stats["dense_bytes"] >= 250 * stats["sent_bytes"]


@pytest.mark.parametrize("tails", [0, 1])
def test_more_bits_leave_less_error_and_32_leave_none(tails):
    generator = np.random.default_rng(0)
    values = generator.standard_normal(50_000, np.float32) * np.exp(
        tails * generator.standard_normal(50_000, np.float32)
    )
    compressors = [TopKCompressor(0.01, bits=bits) for bits in (2, 4, 8, 16, 32, None)]
    *narrow, whole = (each.decompress(*each.compress(torch.from_numpy(values), "x")) for each in compressors)
    errors = [float((each - whole).norm() / whole.norm()) for each in narrow]
    assert 0.5 > errors[0] > errors[1] > errors[2] > errors[3] > errors[4] == 0


@pytest.mark.parametrize("bits", [2, 4, 8, 16, 32, None])
def test_zeros_stay_zero_where_there_are_fewer_values_than_are_sent(bits):
    values = torch.zeros(10_000)
    values[-30:] = torch.logspace(-3, 0, 30)
    compressor = grace_from_params(f"topk:0.01,bits={bits}").compressor
    decoded = compressor.decompress(*compressor.compress(values, "x"))
    assert not decoded[:-30].any() and (decoded - values).norm() < 0.7 * values.norm()


@pytest.mark.parametrize(
    "spec, message",
    [
        ("topk,bits=3", "bits must be 2, 4, 8, 16 or 32"),
        ("dgc,bits=2", "has no setting bits"),
        ("topk,bits=2,memory=dgc", "would lose what `bits` rounds off.*'residual'"),
    ],
)
def test_what_cannot_work_is_refused(spec, message):
    with pytest.raises(GraceError, match=message):
        grace_from_params(spec)


def test_ranks_that_differ_in_bits_hear_of_it():
    def work(me):
        with pytest.raises(GraceError, match="bits is None on rank 0, 4 on rank 1"):
            me.make("topk:0.1" + ",bits=4" * me.rank).step(gradient(), "x")

    on_ranks(2, work)


@pytest.mark.parametrize("first", [True, False])
def test_a_subclass_keeps_an_attribute_of_its_own_named_bits(first):
    class Own(TopKCompressor):
        def __init__(self):
            self.bits = 3 if first else None
            super().__init__(0.1)
            self.bits = self.bits if first else 3

    compressor = Own()
    (values, positions), _ = compressor.compress(gradient(), "x")
    assert (compressor.bits, values.tolist(), positions.tolist()) == (3, [1, -3, 9, -7], [3, 4, 22, 39])

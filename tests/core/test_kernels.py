"""The kernels on tensors large enough for their blocks, samples and fallbacks, against the NumPy statements."""

import numpy as np
import pytest
import torch

from grace_dl.dist import grace_from_params
from grace_dl.errors import TransportError
from grace_dl.kernels import cpu
from support import reference
from support.promises import SPECS
from support.threads import on_ranks

SIZE = 70_001
GENERATOR = np.random.default_rng(0)
NORMAL = GENERATOR.standard_normal(SIZE, np.float32)
DISTRIBUTIONS = {
    "normal": NORMAL * 0.01,
    "heavy tails": NORMAL * np.exp(4 * GENERATOR.standard_normal(SIZE, np.float32)) * 1e-4,
    "all negative": -np.abs(NORMAL),
    "ties": np.round(NORMAL),
    "mostly zero": np.where(GENERATOR.random(SIZE) < 0.002, NORMAL, -0.0).astype(np.float32),
    "sorted": np.sort(NORMAL),
    "constant": np.full(SIZE, 0.3, np.float32),
}
OTHER_SETTINGS = "topk:0.5 topk:1.0 topk:0.00001 qsgd:1 qsgd:15 qsgd:256 qsgd:32767 inceptionn:0.000001 inceptionn:0.1"
OTHER_SETTINGS += " topk:0.5,bits=2 topk:0.01,bits=4 topk:1.0,bits=8 topk:0.00001,bits=16 topk:0.7,bits=32"


def roundtrip(spec, values):
    compressor = grace_from_params(spec).compressor
    return compressor.decompress(*compressor.compress(torch.from_numpy(values), "tensor")).numpy()


@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec != "sketch:64"] + OTHER_SETTINGS.split())
def test_one_payload_decodes_as_stated(spec):
    for name, values in DISTRIBUTIONS.items():
        simulation = reference.Simulation(spec)
        scale = 10 if spec == "efsignsgd" else 1
        reference.assert_matches(roundtrip(spec, values), simulation.step([values * scale]) / scale, spec, name)


@pytest.mark.parametrize("block", [1, 100, 2048, 5000])
def test_qsgd_blocks_of_any_size(block):
    expected = reference.qsgd(NORMAL, reference.make_key(0, 0, 0, 0), 7, block)
    reference.assert_matches(roundtrip(f"qsgd:7,bucket_size={block}", NORMAL), expected, "qsgd")


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("spec", ["topk:0.01", "topk:0.3", "adaq:0.5"])
def test_positions_rise_even_among_ties(spec, name):
    fields, _ = grace_from_params(spec).compressor.compress(torch.from_numpy(DISTRIBUTIONS[name]), "tensor")
    assert all((positions.diff() > 0).all() for positions in fields[1::2])


def test_topk_is_exact_when_the_sample_misleads():
    # Large values in just the places that are sampled: run 0 of every stride starts where the generator says.
    size, runs = 64_000, 250
    starts = np.arange(runs) * (size // runs) + (reference.random_words(0, np.arange(runs)) * (size // runs - 4) >> 32)
    values = NORMAL[:size].copy()
    values[starts[:, None] + np.arange(4)] += 100
    np.testing.assert_array_equal(roundtrip("topk:0.1", values), reference.topk(values, None, 0.1))


@pytest.mark.parametrize("quantiles", [2, 5, 64, 256, 300])
def test_sketch_bins_hold_equal_populations_and_their_means(quantiles):
    decoded = roundtrip(f"sketch:{quantiles}", NORMAL)
    means, bins, populations = np.unique(decoded, return_inverse=True, return_counts=True)
    assert np.abs(populations * quantiles / SIZE - 1).max() < 0.25
    np.testing.assert_allclose(means, np.bincount(bins, NORMAL) / populations, atol=1e-6)
    assert (np.diff(bins[np.argsort(NORMAL)]) >= 0).all()


@pytest.mark.parametrize("bound", [2.0**-10, 1e-3, 1e-7, 0.4])
def test_inceptionn_keeps_its_bound(bound):
    values = np.concatenate([DISTRIBUTIONS["heavy tails"], NORMAL, np.float32([1 - 2.0**-24, bound, -bound])])
    assert np.abs(roundtrip(f"inceptionn:{bound}", values) - values).max() <= np.float32(bound)


@pytest.mark.parametrize("spec", ["qsgd:2", "natural", "terngrad", "randomk:0.3"])
def test_random_methods_are_unbiased(spec):
    values = np.linspace(-1, 1, 67, dtype=np.float32)
    compressor, draws = grace_from_params(spec).compressor, 600
    samples = np.array(
        [compressor.decompress(*compressor.compress(torch.from_numpy(values), "x")) for _ in range(draws)]
    )
    expected = values * (20 / 67 if spec.startswith("randomk") else 1)
    assert (np.abs(samples.mean(0) - expected) <= 5 * np.maximum(samples.std(0), 0.05) / np.sqrt(draws)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_casts_agree_with_torch_on_every_pattern(dtype):
    bits, brain = np.arange(2**16, dtype=np.uint16), dtype == torch.bfloat16
    wide = np.empty(2**16, np.float32)
    cpu.widen([bits], brain, [wide], 1.0, False)
    expected = torch.from_numpy(bits.view(np.int16)).view(dtype).float().numpy()
    finite = np.isfinite(expected)
    assert np.array_equal(wide[finite], expected[finite]) and not np.isfinite(wide[~finite]).any()
    ordered = np.sort(expected[finite])
    values = np.concatenate([ordered, ordered[1:] / 2 + ordered[:-1] / 2, DISTRIBUTIONS["heavy tails"] * 1e4])
    narrow = np.empty(len(values), np.uint16)
    cpu.narrow([values], [narrow], brain, 1, 0.0, 0.0)
    assert np.array_equal(narrow.view(np.int16), torch.from_numpy(values).to(dtype).view(torch.int16).numpy())


@pytest.mark.parametrize(("shape", "rank"), [((9, 5000), 4), ((301, 40), 1), ((64, 8, 3, 3), 7)])
def test_powersgd_on_wide_tall_and_odd_matrices(shape, rank):
    gradients = GENERATOR.standard_normal((3, 2, *shape), np.float32)

    def work(me):
        grace = me.make(f"powersgd:{rank}")
        return [grace.step(torch.from_numpy(step[me.rank]), "m").numpy() for step in gradients]

    simulation = reference.Simulation(f"powersgd:{rank}")
    for result, step in zip(on_ranks(2, work)[0], gradients):
        reference.assert_matches(result, simulation.step(step), "powersgd")


def test_payloads_are_added_in_rank_order_and_one_need_not_rise():
    positions = [np.sort(GENERATOR.permutation(SIZE)[:count]).astype(np.int32) for count in (30_000, 0, 50_000, 9)]
    values = [DISTRIBUTIONS["heavy tails"][: len(each)] for each in positions]
    positions[-1], values[-1] = positions[-1][::-1].copy(), np.float32([3])
    expected, out = np.zeros(SIZE, np.float32), np.full(SIZE, np.nan, np.float32)
    for at, some in zip(positions, values):
        expected[at] += np.float32(0.3) * some
    cpu.scatter_rising([[each] for each in values], [[each] for each in positions], [out], 0.3)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("position", [-1, 5, 2**31 - 1])
def test_a_position_outside_the_tensor_is_refused(position, add):
    with pytest.raises(TransportError, match="outside its tensor"):
        cpu.scatter([np.ones(1, np.float32)], [np.int32([position])], [np.zeros(5, np.float32)], 1.0, add)

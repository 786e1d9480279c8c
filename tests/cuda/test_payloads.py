"""What the GPU's kernels send, against what the CPU's do."""

import numpy as np
import pytest
import torch

from grace_dl.compat.communicator import session_of
from grace_dl.kernels import cpu
from support.gpus import FIRST, on_gpu
from support.layers import MIXES, check_each_tensor_gets_its_method
from support.promises import SPECS, exchange, fingerprint
from support.threads import on_ranks

SETTINGS = [
    *("qsgd:3,bucket_size=100", "qsgd:1000,bucket_size=5000", "sketch:5", "sketch:100", "sketch:1000"),
    *("inceptionn:1e-6", "topk:1", "threshold:100", "dgc:0.01,gradient_clipping=true", "powersgd:5"),
    *("efsignsgd,communicator=alltoall", "topk:0.01,communicator=alltoall", "adaq:0.3"),
    *("bf16,communicator=allgather", "topk:0.3,bits=4", "topk:1,bits=32", "topk:1e-4,bits=16", "topk:0.9,bits=8"),
    *("topk:0.05,bits=32", "topk:0.1,bits=2,communicator=alltoall"),
]
#: Their payloads hold sums over a tensor, which the two devices add up in different orders.
WITH_SUMS = ("efsignsgd", "onebit", "adaq", "sketch", "powersgd")


def gradients(rank):
    """Several blocks with a ragged end; many equal magnitudes; fewer values than are sent; 60 binades."""
    generator = torch.Generator().manual_seed(rank)
    return {
        "normal": 0.02 * torch.randn(67, 131, generator=generator),
        "ties": torch.randint(-2, 3, (4101,), generator=generator) / 4,
        "few": torch.zeros(3000).index_fill(0, torch.tensor([3, 2900]), rank + 1),
        "wide": torch.randn(33, generator=generator) * 2.0 ** torch.linspace(-50, 10, 33).round(),
    }


def run(spec, gpu_rank):
    """Rank 1's buffers, and a digest of each rank's results."""

    def work(me):
        grace, sent = (on_gpu(me) if me.rank == gpu_rank else me).make(spec), []
        transport = session_of(grace).channel.transport
        start = transport._start
        transport._start = lambda name, buffer, *more: sent.append(buffer.copy()) or start(name, buffer, *more)
        return sent, fingerprint([exchange(grace, gradients(me.rank))])

    sent, digests = zip(*on_ranks(3, work))
    return sent[1], digests


@pytest.mark.parametrize("spec", SPECS + SETTINGS)
def test_the_payload_is_the_cpus_and_all_ranks_decode_it_alike(spec):
    (expected, _), (sent, digests) = run(spec, None), run(spec, 1)
    assert len(set(digests)) == 1
    if "clipping" in spec:
        np.testing.assert_allclose(sent.pop(1).view(float), expected.pop(1).view(float), rtol=1e-12)
    for ours, theirs in zip(sent, expected, strict=True):
        if spec.startswith("powersgd"):
            np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())
        elif spec.startswith(WITH_SUMS):
            differ = ours != theirs
            # Two means at most for each of the three tensors and ranks, or one for each bin.
            assert differ.sum() <= (18 if not spec.startswith("sketch") else int(spec.partition(":")[2]))
            np.testing.assert_allclose(ours[differ].view(np.float32), theirs[differ].view(np.float32), rtol=1e-6)
        else:
            assert ours.tobytes() == theirs.tobytes()


def test_beyond_four_ranks_halves_are_summed_as_float32():
    def work(me):
        return fingerprint([exchange((on_gpu(me) if me.rank == 1 else me).make("bf16"), gradients(me.rank))])

    assert len(set(on_ranks(5, work))) == 1


def test_every_kernel_of_the_cpu_has_its_twin():
    from grace_dl.kernels.cuda.gpu import Gpu

    assert set(cpu.__all__) - set(vars(Gpu(FIRST).kernels)) == {"subtract_signs"}


def test_a_tensor_of_more_blocks_than_one_pass_adds_up():
    from grace_dl.kernels.cuda.gpu import Gpu

    gpu, values = Gpu(FIRST), np.random.default_rng(0).standard_normal(257 * 4096 + 3, np.float32)
    there, chosen, total = gpu.adopt(values), gpu.empty((len(values),), np.int32), gpu.empty((1,), np.float64)
    taken = gpu.empty((len(values),), np.float32)
    (count,) = gpu.kernels.select_at_least([there], 2.0, [chosen], [taken])
    np.testing.assert_array_equal(taken.to_host()[:count], values[abs(values) >= 2])
    gpu.kernels.square_norm([there], [total])
    np.testing.assert_array_equal(chosen.to_host()[:count], np.flatnonzero(abs(values) >= 2))
    np.testing.assert_allclose(total.to_host(), np.square(values, dtype=float).sum(), rtol=1e-12)


def test_the_entries_of_many_ranks_are_added_in_rank_order():
    """More lists than a program searches at once, on more values than one program takes."""
    from grace_dl.kernels.cuda.gpu import Gpu

    gpu, generator, sizes = Gpu(FIRST), np.random.default_rng(0), [40000, 0, 3]
    counts = [[1500 if rank == 2 else rank, 0, rank % 4] for rank in range(35)]
    positions = [[np.sort(generator.choice(*each, False)).astype("i") for each in zip(sizes, own)] for own in counts]
    values = [[generator.standard_normal(count, np.float32) for count in own] for own in counts]
    expected = [np.empty(size, np.float32) for size in sizes]
    found = [gpu.empty((size,), np.float32) for size in sizes]
    cpu.scatter_rising(values, positions, expected, 0.3)
    gpu.kernels.scatter_rising(
        *([list(map(gpu.adopt, own)) for own in lists] for lists in (values, positions)), found, 0.3
    )
    assert [each.to_host().tobytes() for each in found] == [each.tobytes() for each in expected]


@pytest.mark.parametrize("mix", MIXES)
def test_layers_share_their_rounds_with_a_rank_on_the_cpu(mix):
    assert len(set(on_ranks(2, lambda me: check_each_tensor_gets_its_method(on_gpu(me) if me.rank else me, mix)))) == 1

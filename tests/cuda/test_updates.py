"""An exchange of updates on a GPU, against the same one on the CPU."""

import copy
import io
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from grace_dl.compat.updates import exchange_of
from grace_dl.dist import grace_from_params
from grace_dl.engine import self_check
from grace_dl.errors import GraceError
from grace_dl.kernels.arrays import on_host
from grace_dl.kernels.cuda import gpu, launcher
from grace_dl.kernels.host import HOST
from grace_dl.methods.schemes.replayed import Replayed
from grace_dl.torch.updates import Follower
from grace_dl.torch.weights import TorchModel
from grace_dl.transports.in_process import Cluster
from support.gpus import FIRST, to_gpu

#: The second round is recorded. It is the third if the first makes state, such as a momentum.
UNTIL_REPLAYED = 3


class Trainer:
    """Its weights move by noise from the host, so that no device's own arithmetic comes into a result."""

    def __init__(self, spec, transport, on_gpu, dtype=torch.float32, channels_last=False, normalises=False):
        self.rank, self._move = transport.rank, to_gpu if on_gpu else torch.clone
        self._generator = torch.Generator().manual_seed(self.rank)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        self.module = nn.BatchNorm2d(3, affine=False) if normalises else nn.Module()
        self.module.kernel = nn.Parameter(self._noise((5, 3, 3, 3)).to(dtype, memory_format=layout))
        self.move_storage()
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=1)
        self.grace, self.history = grace_from_params(f"{spec},timeout=120"), []
        self.grace.bind(transport)
        Follower(exchange_of(self.grace), TorchModel(self.grace.framework, [self.optimizer], module=self.module))

    def _noise(self, shape):
        return torch.randn(shape, generator=self._generator)

    def _tensors(self):
        return [each for each in self.module.state_dict(keep_vars=True).values() if each.is_floating_point()]

    def move_storage(self):
        """What is left behind is spoilt, and must stay as it is."""
        self.left_behind = [each.data for each in self._tensors()]
        for tensor, old in zip(self._tensors(), self.left_behind):
            tensor.data = self._move(old.cpu())
            old.fill_(7)

    def note(self):
        self.history.append([each.detach().cpu().float().numpy().copy() for each in self._tensors()])

    def steps(self, count):
        for _ in range(count):
            for tensor in self._tensors():
                tensor.data.copy_(tensor.detach().cpu() * (1 + 0.02 * self._noise(tensor.shape)))
            self.optimizer.step()
            self.note()

    def note_shared(self):
        with self.grace.shared_weights():
            self.note()


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Of replayed rounds, and of each kernel's launches. The check at first use has tests of its own."""
    counts, replay, start = Counter(), Replayed._replay, launcher.start
    monkeypatch.setattr(self_check, "fault_of_updates", lambda *arguments: "")
    monkeypatch.setattr(Replayed, "_replay", lambda *arguments: counts.update(["replays"]) or replay(*arguments))
    monkeypatch.setattr(
        launcher, "start", lambda kernel, *more: counts.update([kernel.__name__]) or start(kernel, *more)
    )
    return counts


def histories(spec, program, gpu_ranks, **model):
    """Each ends with the shared weights."""
    cluster = Cluster(2)
    trainers = [Trainer(spec, each, each.rank in gpu_ranks, **model) for each in cluster.transports]

    def work(rank):
        program(trainers[rank])
        trainers[rank].note_shared()
        assert all((each == 7).all() for each in trainers[rank].left_behind)
        return [each for tensors in trainers[rank].history for each in tensors]

    return cluster.run(work)


def assert_same_bits(found, expected):
    assert len(found) == len(expected)
    for index, (own, other) in enumerate(zip(found, expected)):
        bits = [np.where(np.isnan(each), np.float32("nan"), each).view(np.int32) for each in (own, other)]
        np.testing.assert_array_equal(*bits, f"array {index}")


def assert_as_on_the_cpu(spec, program, gpu_ranks=(1,), **model):
    """The interpreter is slow, so by default only the second rank has a GPU."""
    found = histories(spec, program, gpu_ranks, **model)
    for own, expected in zip(found, histories(spec, program, (), **model)):
        assert_same_bits(own, expected)
    assert_same_bits(found[0][-1:], found[1][-1:])
    return found


@pytest.mark.parametrize(
    "spec, model, last_kernel",
    [
        ("topk:0.1,bits=2,every=1", {"gpu_ranks": (0, 1)}, "_outer_step_at"),
        ("topk:0.1,bits=2,every=2,overlap=true", {}, "_outer_step_at"),
        ("none,every=2,outer_lr=1.4", {"gpu_ranks": (0, 1)}, "_outer_step"),
        ("randomk:0.2,every=1,overlap=true", {}, "_outer_step"),
        ("topk:0.1,every=1,outer_momentum=0.6,overlap=true", {}, "_add_momentum"),
        ("topk:0.1,every=1,outer_lr=1.4", {"dtype": torch.bfloat16, "channels_last": True}, "_outer_step_at"),
        ("fp16,every=1,overlap=true", {"channels_last": True, "normalises": True}, "_outer_step"),
    ],
)
def test_replayed_rounds_give_the_cpus_bits(spec, model, last_kernel, counts):
    rounds = UNTIL_REPLAYED + ("overlap" in spec) + ("momentum" in spec)
    assert_as_on_the_cpu(spec, lambda trainer: trainer.steps(rounds * trainer.grace.every), **model)
    assert counts["replays"] and counts[last_kernel] >= UNTIL_REPLAYED


def test_signs_differ_from_the_cpus_only_by_the_rounding_of_their_mean(counts):
    found, expected = (
        histories("efsignsgd,every=1", lambda trainer: trainer.steps(UNTIL_REPLAYED), ranks) for ranks in [(1,), ()]
    )
    np.testing.assert_allclose(found, expected, rtol=3e-7, atol=2e-8)
    assert_same_bits(found[0][-1:], found[1][-1:])
    assert counts["replays"]


@pytest.mark.parametrize("spec", ["topk:0.1,every=1", "none,every=1"])
def test_a_weight_that_is_not_finite_never_reaches_the_shared_ones(spec):
    def program(trainer):
        trainer.steps(1)
        if trainer.rank == 1:
            trainer.module.kernel.data[0, 0, 0] = torch.tensor([np.nan, np.inf, -np.inf])
        trainer.steps(2)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not finite")
        healthy, diverged = assert_as_on_the_cpu(spec, program)
    assert np.isfinite([*healthy, diverged[-1]]).all() and not np.isfinite(diverged[-2][0, 0, 0]).any()


def look_at_the_shared_weights(trainer):
    trainer.note_shared()


def settle(trainer):
    trainer.grace.settle()
    trainer.note()


def save_go_on_and_load(trainer):
    file = io.BytesIO()
    torch.save([trainer.module.state_dict(), trainer.grace.state_dict()], file)
    trainer.steps(1)
    for part, saved in zip([trainer.module, trainer.grace], torch.load(io.BytesIO(file.getvalue()))):
        part.load_state_dict(saved)


def move_the_storage(trainer):
    trainer.move_storage()


def change_the_layout_in_place(trainer):
    kernel = trainer.module.kernel
    values = kernel.detach().clone()
    kernel.data = kernel.data.as_strided(kernel.shape, (27, 1, 9, 3)).copy_(values)


@pytest.mark.parametrize(
    "event", [look_at_the_shared_weights, settle, save_go_on_and_load, move_the_storage, change_the_layout_in_place]
)
def test_what_happens_while_a_replayed_round_is_in_flight(event, counts):
    def program(trainer):
        trainer.steps(UNTIL_REPLAYED)
        event(trainer)
        trainer.steps(2)

    assert_as_on_the_cpu("fp16,every=1,overlap=true", program)
    assert counts["replays"]


def test_another_ranks_load_clears_the_momentum_of_a_replayed_round(counts):
    def program(trainer):
        trainer.steps(UNTIL_REPLAYED)
        with trainer.grace.shared_weights():
            shared = copy.deepcopy(trainer.module.state_dict())
        if trainer.rank == 0:
            trainer.module.load_state_dict(shared)
        trainer.optimizer.step()
        trainer.note()

    assert_as_on_the_cpu("none,every=1,outer_momentum=0.6", program)
    assert counts["replays"]


def test_a_copy_of_the_grace_object_leaves_the_originals_memory_alone():
    (transport,) = Cluster(1).transports
    trainer = Trainer("fp16,every=2", transport, on_gpu=True)
    trainer.steps(2 * UNTIL_REPLAYED - 1)
    trainer.note_shared()
    before = [trainer.history[-2][0], trainer.history[-1][0]]
    other = copy.deepcopy(trainer.grace, {id(transport): transport})
    assert other.state_dict()["checksum"] == trainer.grace.state_dict()["checksum"]
    with pytest.raises(GraceError, match="needs the optimizer"):
        other.settle()
    trainer.note()
    trainer.note_shared()
    assert_same_bits([trainer.history[-2][0], trainer.history[-1][0]], before)


def hard_values(generator, size):
    """A third are zeros, in runs, and some lie at the ends of float32's range or beyond."""
    values = generator.standard_normal(size, np.float32) * (np.arange(size) % 19 > 6)
    odd = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-42, -0.0], np.float32)
    return np.where(generator.random(size) < 0.1, generator.choice(odd, size), values)


def on_both_devices(work):
    assert_same_bits(*([on_host(each) for each in work(device)] for device in (gpu.Gpu(FIRST), HOST)))


@pytest.mark.parametrize("keeps_sign", [False, True])
def test_the_dense_kernels_at_the_ends_of_the_range(keeps_sign):
    def work(device):
        generator = np.random.default_rng(0)
        weights, shared, means, sent, momenta, drifts = (
            [device.adopt(hard_values(generator, size))[skipped:] for size, skipped in [(4200, 0), (4100, 1)]]
            for _ in range(6)
        )
        peaks = [device.zeros((1,), np.float32) for _ in weights]
        device.kernels.subtract(weights, shared, drifts, peaks)
        device.kernels.add_momentum(means, momenta, 0.9)
        device.kernels.outer_step(means, sent, weights, shared, 1.4, keeps_sign)
        return [*drifts, *peaks, *means, *momenta, *weights, *shared]

    on_both_devices(work)


@pytest.mark.parametrize("ranks, rank, size, count", [(3, 2, 17000, 600), (34, 33, 50, 5)])
def test_the_sparse_step_takes_one_launch_for_any_number_of_ranks(ranks, rank, size, count, counts):
    def work(device):
        generator = np.random.default_rng(0)
        weights, shared = ([device.adopt(hard_values(generator, size))] for _ in range(2))
        values = [[device.adopt(hard_values(generator, count))] for _ in range(ranks)]
        positions = [[device.adopt(np.sort(generator.permutation(size)[:count]).astype(np.int32))] for _ in values]
        device.kernels.outer_step_at(values, positions, rank, weights, shared, 1.4, 1.3, 0.4)
        return [*weights, *shared]

    on_both_devices(work)
    assert counts == {"_outer_step_at": 1}


def test_a_position_outside_its_tensor_is_left_out():
    device = gpu.Gpu(FIRST)
    weights, shared, values = (device.adopt(np.full(size, 1, np.float32)) for size in (4, 4, 3))
    positions = device.adopt(np.array([-1, 2, 4], np.int32))
    device.kernels.outer_step_at([[values]], [[positions]], 0, [weights], [shared], 1.0, 1.0)
    assert on_host(shared).tolist() == [1, 1, 2, 1]

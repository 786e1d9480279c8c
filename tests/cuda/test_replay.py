"""Steps that repeat a recorded one's launches, against the same steps prepared anew."""

from unittest import mock

import pytest
import torch

from grace_dl.kernels.cuda.launcher import Launcher
from grace_dl.methods.schemes.replayed import Replayed
from support.gpus import to_gpu
from support.promises import SPECS, fingerprint
from support.threads import on_ranks

#: The first makes the state, the second finds it, and the third is recorded.
BEFORE_REPLAY = 3
VARYING = ("threshold", "adaq", "inceptionn")
STEADY = [
    *(spec for spec in SPECS if not spec.startswith(VARYING)),
    *("qsgd:7,communicator=alltoall", "natural,communicator=broadcast", "dgc:0.1,gradient_clipping=true"),
    'qsgd:7,layers={"a": "topk:0.1,bits=4"},bucket_mb=1',
]


class Scaler:
    scale = 2.0

    def get_scale(self):
        return self.scale


class Loop:
    """Its gradients stay where they are, as in DDP's buckets."""

    def __init__(self, me, spec):
        self.grace, self._generator = (
            me.make(spec if "bucket_mb" in spec else f"{spec},bucket_mb=0.0005"),
            torch.Generator().manual_seed(me.rank),
        )
        self.gradients = {"a": to_gpu(torch.empty(9, 20).t()), "b": to_gpu(torch.empty(12, 11))}
        self.grace.register(self.gradients.items())
        self.history = []

    def steps(self, count, first_value=0.5):
        for _ in range(count):
            for gradient in self.gradients.values():
                gradient.copy_(torch.randn(gradient.shape, generator=self._generator))[0, 0] = first_value
            for sent in [self.grace.send_step(gradient, name) for name, gradient in self.gradients.items()]:
                self.history.append(self.grace.receive_step(*sent).to("cpu", copy=True))


def assert_replay_changes_nothing(spec, ranks, program):
    def work(me):
        loop = Loop(me, spec)
        program(loop)
        return fingerprint([dict(enumerate(loop.history))]), loop.grace.stats()["sent_bytes"]

    with mock.patch.object(Replayed, "_replay", autospec=True, side_effect=Replayed._replay) as replays:
        replayed = on_ranks(ranks, work)
    assert replays.called
    with mock.patch.object(Replayed, "exchange", lambda self, job: self.scheme.exchange(job)):
        assert on_ranks(ranks, work) == replayed


@pytest.mark.parametrize("spec", STEADY)
def test_a_replayed_step_gives_the_same_bits_with_new_random_numbers(spec):
    assert_replay_changes_nothing(spec, 2, lambda loop: loop.steps(BEFORE_REPLAY + 2))


def test_a_replayed_step_prepares_no_launch():
    def work(me):
        loop = Loop(me, "qsgd:7,memory=residual")
        loop.steps(BEFORE_REPLAY)
        with mock.patch.object(Launcher, "run") as prepared:
            loop.steps(1)
        return prepared.call_count

    assert on_ranks(1, work) == [0]


def move_a_gradient(loop):
    loop.earlier, loop.gradients["b"] = loop.gradients["b"], to_gpu(loop.gradients["b"])


def transpose_a_gradient_in_place(loop):
    loop.gradients["a"] = loop.gradients["a"].as_strided((20, 9), (9, 1))


def change_the_loss_scale(loop):
    loop.scaler.scale = 8.0


def load_an_earlier_checkpoint(loop):
    loop.grace.load_state_dict(loop.saved)


def replace_a_residual(loop):
    loop.grace.memory.residuals["b"] = to_gpu(torch.ones(12, 11))


def change_a_setting(loop):
    loop.grace.compressor.compress_ratio = 0.3


def overflow(loop):
    loop.steps(1, first_value=float("inf"))


@pytest.mark.parametrize(
    "change",
    [
        *(move_a_gradient, transpose_a_gradient_in_place, change_the_loss_scale, load_an_earlier_checkpoint),
        *(replace_a_residual, change_a_setting, overflow),
    ],
)
def test_what_changes_between_steps_is_heeded(change):
    def program(loop):
        loop.scaler = Scaler()
        loop.grace.use_scaler(loop.scaler)
        loop.steps(1)
        loop.saved = loop.grace.state_dict()
        loop.steps(BEFORE_REPLAY)
        change(loop)
        loop.steps(BEFORE_REPLAY + 1)

    assert_replay_changes_nothing("randomk:0.1,memory=residual", 1, program)

"""Whatever changes between two steps, the gradient that was left unsent reaches the results."""

from types import SimpleNamespace

import pytest
import torch

from grace_dl import GraceError
from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.all_to_all import AllToAll
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.dist.compressor.none import NoneCompressor
from grace_dl.dist.compressor.topk import TopKCompressor
from grace_dl.dist.memory.none import NoneMemory
from grace_dl.dist.memory.residual import ResidualMemory
from support.promises import SHAPES, exchange, fingerprint
from support.researchers import OwnResidual
from support.threads import on_ranks

SLICED = "topk:0.05,communicator=alltoall"
STEPS = 3


class OwnTopK(TopKCompressor):
    def compress(self, tensor, name):
        return super().compress(tensor, name)


class OwnAllgather(Allgather):
    def send_receive(self, *arguments):
        return super().send_receive(*arguments)


def build(me, how):
    return me.make(how) if isinstance(how, str) else me.bind(how())


def zeros():
    return {name: torch.zeros(shape) for name, shape in SHAPES.items()}


def train(me, grace):
    """What has not arrived after a few steps."""
    missing = zeros()
    for step in range(STEPS):
        for name, result in exchange(grace, me.gradients(step)).items():
            missing[name] += sum(me.gradients(step, rank)[name] for rank in range(me.world)) / me.world - result
    assert missing["matrix"].abs().max() > 0.01
    return missing


def assert_arrives_once(grace, missing, names=SHAPES):
    first, second = exchange(grace, zeros()), exchange(grace, zeros())
    for name in names:
        torch.testing.assert_close(first[name], missing[name], rtol=0, atol=2e-6)
        assert second[name].abs().sum() < 1e-6


def saved_after_training(how, world=2, save="gather_state_dict"):
    def work(me):
        grace = build(me, how)
        return train(me, grace), getattr(grace, save)()

    return on_ranks(world, work)


RESUMES = [
    (SLICED, "topk:1"),
    (SLICED, "topk:1,communicator=broadcast"),
    (SLICED, f"{SLICED},skip=1e9"),
    ("topk:0.05", "topk:0.05,warmup_steps=100"),
    (SLICED, lambda: OwnAllgather(TopKCompressor(1), ResidualMemory())),
    ("powersgd:1", "powersgd:64"),
    ("efsignsgd:0.5", "efsignsgd:0.01,skip=*"),
    ("efsignsgd:0.5,communicator=alltoall", "efsignsgd:2,skip=*"),
    *(
        (lambda a=a, m=memory: a(OwnTopK(0.05), m()), lambda b=b, m=memory, s=skip: b(OwnTopK(1), m(), skip=s))
        for memory in (ResidualMemory, OwnResidual)
        for a, b, skip in [(AllToAll, Allgather, 0), (Allgather, AllToAll, 0), (AllToAll, AllToAll, 0)]
        + [(AllToAll, AllToAll, "*"), (Allgather, Allgather, "*")]
    ),
]


@pytest.mark.parametrize(("before", "after"), RESUMES)
@pytest.mark.parametrize("world", [2, 3])
def test_resuming_under_another_plan(before, after, world):
    missing, state = saved_after_training(before)[0]

    def work(me):
        grace = build(me, after)
        grace.load_state_dict(state)
        assert_arrives_once(grace, missing)

    on_ranks(world, work)


def use_none(grace):
    grace.compressor = NoneCompressor()


@pytest.mark.parametrize(
    ("spec", "change"),
    [
        ("topk:0.05", lambda grace: setattr(grace, "skip", 10**9)),
        (SLICED, lambda grace: setattr(grace, "warmup_steps", 100)),
        ("onebit", lambda grace: setattr(grace, "skip", "*")),
        ("powersgd:1", lambda grace: setattr(grace.compressor, "rank", 64)),
        ("topk:0.05", use_none),
    ],
)
def test_changing_the_plan_in_mid_run(spec, change):
    def work(me):
        grace = me.make(spec)
        missing = train(me, grace)
        change(grace)
        assert_arrives_once(grace, missing)

    on_ranks(2, work)


@pytest.mark.parametrize("route", ["allgather", "alltoall"])
@pytest.mark.parametrize("how", ["compressor", "memory", "resume"])
def test_another_lr_changes_only_the_unit_of_efsignsgds_residual(route, how):
    def work(me):
        grace, unchanged = (me.make(f"efsignsgd:0.5,communicator={route}") for _ in range(2))
        train(me, grace), train(me, unchanged)
        if how == "resume":
            state, grace = grace.state_dict(), me.make(f"efsignsgd:0.0625,communicator={route}")
            grace.load_state_dict(state)
        else:
            getattr(grace, how).lr = 0.0625
        torch.testing.assert_close(exchange(grace, me.gradients(9)), exchange(unchanged, me.gradients(9)))

    on_ranks(2, work)


def test_dgc_delivers_its_velocity():
    def work(me):
        grace = me.make("dgc:0.5,momentum=0.5")
        results = [grace.step(torch.tensor([8.0, 1]), "x").tolist() for _ in range(2)]
        grace.skip = "x"
        return results + [grace.step(torch.zeros(2), "x").tolist() for _ in range(2)]

    assert on_ranks(2, work)[0] == [[8, 0], [8, 0], [0, 2.5], [0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [2, 2**19])
def test_it_goes_into_the_gradient_at_the_current_loss_scale(dtype, size):
    def work(me):
        grace, gradient = me.make("topk:0.5"), torch.tensor([1.0, 2], dtype=dtype).repeat(size // 2)
        grace.step(gradient, "x")
        grace.skip, gradient = "x", torch.full((size,), 1 + 2.0**-40, dtype=dtype)
        grace.use_scaler(SimpleNamespace(get_scale=lambda: 4.0))
        assert grace.receive_step(*grace.send_step(gradient, "x")) is gradient
        assert torch.equal(gradient, torch.tensor([5 + 2.0**-40, 1 + 2.0**-40], dtype=dtype).repeat(size // 2))

    on_ranks(2, work)


@pytest.mark.parametrize("after", ["topk:1", f"{SLICED},skip=*"])
def test_it_outlasts_a_disagreement_a_checkpoint_and_an_undo(after):
    missing, state = saved_after_training(SLICED)[0]

    def work(me):
        grace, resumed, direct = (me.make(after) for _ in range(3))
        grace.load_state_dict(state), direct.load_state_dict(state)
        grace.seed = me.rank
        with pytest.raises(GraceError, match="seed is"):
            exchange(grace, zeros())
        grace.seed = 0
        resumed.load_state_dict(grace.state_dict())
        assert fingerprint([exchange(resumed, me.gradients(5))]) == fingerprint([exchange(direct, me.gradients(5))])
        undo = grace.undo_for("matrix")
        exchange(grace, zeros())
        undo()
        assert_arrives_once(grace, missing, ["matrix"])

    on_ranks(2, work)


def test_each_ranks_own_state_on_more_ranks_loses_nothing():
    saved = saved_after_training(SLICED, save="state_dict")

    def work(me):
        grace = me.make("topk:1,communicator=alltoall")
        grace.load_state_dict(saved[me.rank % 2][1])
        assert_arrives_once(grace, saved[0][0])

    with pytest.warns(UserWarning, match="Rank 2 loaded the grace state of rank 0"):
        on_ranks(3, work)


def test_one_ranks_state_on_fewer_ranks_warns():
    grace = grace_from_params("topk:1")
    grace.load_state_dict(saved_after_training("topk:0.05", save="state_dict")[0][1])
    with pytest.warns(UserWarning, match="one of 2 ranks into a job of 1.*gather_state_dict"):
        on_ranks(1, lambda me: exchange(me.bind(grace), zeros()))


def test_replacing_a_memory_that_holds_gradient_warns():
    def work(me):
        grace = me.make("topk:0.05")
        grace.memory = ResidualMemory()
        train(me, grace)
        grace.memory = NoneMemory()

    with pytest.warns(UserWarning, match="replaced holds gradient that has not been sent") as caught:
        on_ranks(1, work)
    assert len(caught) == 1


def test_a_tensor_that_was_renamed_since_the_checkpoint_is_refused_in_a_model_and_warns_alone():
    def work(me):
        together, alone = me.make("topk:0.05"), me.make("topk:0.05")
        together.load_state_dict(state)
        with pytest.raises(GraceError, match="it has 'matrix', and this one has 'table'"):
            exchange(together, renamed)
        alone.load_state_dict(state)
        for name in [*renamed] * 3:
            alone.step(renamed[name], name)

    renamed = {name.replace("matrix", "table"): each for name, each in zeros().items()}
    state = saved_after_training("topk:0.05", world=1)[0][1]
    with pytest.warns(UserWarning, match="has 'matrix', which no step has sent, and lacks 'table'") as caught:
        on_ranks(1, work)
    assert len(caught) == 1

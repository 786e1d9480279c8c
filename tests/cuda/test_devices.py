"""Gradients and state that lie elsewhere than expected, and a GPU that cannot do its part."""

import io
import itertools
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from grace_dl import GraceError
from grace_dl.compat.communicator import session_of
from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.framework import warn_of_copies
from grace_dl.kernels import cuda
from grace_dl.kernels.arrays import place_of
from grace_dl.transports.in_process import Cluster
from support.gpus import FIRST, REAL, SECOND, to_gpu
from support.researchers import OwnResidual

SPEC = "u8bit,bucket_mb=0.0005"
#: The place of each tensor.
ON_CPU, ON_GPU = (None, None), (FIRST, FIRST)


@pytest.fixture(autouse=True)
def unwarned():
    for cache in (warn_of_copies, cuda.obstacle):
        cache.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
    cuda.obstacle.cache_clear()


def alone(spec=SPEC):
    grace = grace_from_params(spec)
    grace.bind(Cluster(1).transports[0])
    return grace


def gradients(step, places):
    generator = torch.Generator().manual_seed(step)
    values = {"a": torch.randn(9, 20, generator=generator).t(), "b": torch.randn(12, 11, generator=generator)}
    return [(name, to_gpu(each, place) if place else each) for (name, each), place in zip(values.items(), places)]


def take_step(grace, step, places, in_place=True):
    named = gradients(step, places)
    if not in_place:
        results = grace.step_all(named)
    else:
        if not session_of(grace).registered:
            grace.register(named)
        results = [grace.receive_step(*sent) for sent in [grace.send_step(each, name) for name, each in named]]
    assert [result.device for result in results] == [each.device for _, each in named]
    return [result.tolist() for result in results]


def state_of(grace):
    (own,) = grace.state_dict()["ranks"]
    return {path: {name: each.tolist() for name, each in kept.items()} for path, kept in own["state"].items() if kept}


def homes_of(grace):
    return {place_of(array) for array in grace.memory._state["residuals"].values()}


def assert_as_on_the_cpu(grace, schedule, in_place=True):
    twin = alone()
    for step, places in enumerate(schedule):
        assert take_step(grace, step, places, in_place) == take_step(twin, step, ON_CPU)
    assert state_of(grace) == state_of(twin)


def test_results_go_into_the_gradients_and_memory_stays_on_the_gpu():
    grace, named = alone(), gradients(0, ON_GPU)
    grace.register(named)
    sent = [grace.send_step(each, name) for name, each in named]
    assert all(grace.receive_step(*ticket) is each for ticket, (_, each) in zip(sent, named))
    assert homes_of(grace) == {FIRST}
    grace.memory.residuals["b"].zero_()
    assert not grace.state_dict()["ranks"][0]["state"]["memory.residuals"]["b"].any()


@pytest.mark.parametrize("words", [4, 64], ids=["too small for one launch", "full after a few"])
def test_tables_outgrow_their_room(words, monkeypatch):
    monkeypatch.setattr("grace_dl.kernels.cuda.launcher._TABLE_WORDS", words)
    assert_as_on_the_cpu(alone(), [ON_GPU] * 2)


def test_memory_follows_a_model_that_moves():
    grace = alone()
    assert_as_on_the_cpu(grace, [ON_CPU, ON_GPU, ON_GPU, ON_CPU])
    assert homes_of(grace) == {None}


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("places", [(FIRST, None), (None, FIRST), (FIRST, SECOND)])
def test_a_split_model_works_with_one_warning_that_names_the_places(places, in_place):
    if REAL and SECOND in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with pytest.warns(UserWarning, match="'[ab]' is on .* and '[ab]' on .*several devices") as caught:
        assert_as_on_the_cpu(alone(), [places] * 3, in_place)
    assert len(caught) == 1


def refuse_to_launch(*arguments):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    "spoil, reason",
    [
        (lambda patch: patch.setitem(sys.modules, "triton", None), "Triton cannot be imported .*pip install triton"),
        (lambda patch: patch.setattr("triton.__version__", "3.1.0"), "Triton 3.1.0 is older than"),
        (lambda patch: patch.setattr("grace_dl.kernels.cuda.launcher.start", refuse_to_launch), "find C compiler"),
    ],
    ids=["absent", "old", "broken"],
)
def test_without_triton_it_works_with_one_warning(spoil, reason, monkeypatch):
    spoil(monkeypatch)
    with pytest.warns(UserWarning, match=f"{reason}.*slower") as caught:
        for grace in (alone(), alone()):
            assert_as_on_the_cpu(grace, [ON_GPU] * 2)
    assert len(caught) == 1 and homes_of(grace) == {None}


class OwnAllgather(Allgather):
    def send_receive(self, *arguments):
        return super().send_receive(*arguments)


@pytest.mark.parametrize(
    "part, attribute, make", [("memory", "memory", OwnResidual), ("communicator", "__class__", lambda: OwnAllgather)]
)
def test_a_users_part_works_with_one_warning(part, attribute, make):
    grace, twin = alone(), alone()
    for each in (grace, twin):
        setattr(each, attribute, make())
    with pytest.warns(UserWarning, match=f"{part} (with methods )?of your own") as caught:
        for step in range(2):
            torch.testing.assert_close(take_step(grace, step, ON_GPU), take_step(twin, step, ON_CPU))
    assert len(caught) == 1


@pytest.mark.parametrize("spec", ["efsignsgd", "dgc:0.1", "powersgd:2", "signum,communicator=alltoall"])
@pytest.mark.parametrize("before, after", [(ON_GPU, ON_CPU), (ON_CPU, ON_GPU)], ids=["to the CPU", "to the GPU"])
def test_a_checkpoint_moves_between_devices(spec, before, after):
    grace, resumed, saved = alone(spec), alone(spec), io.BytesIO()
    take_step(grace, 0, before)
    torch.save(grace.state_dict(), saved)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), after[0] if REAL else None, weights_only=True))
    assert state_of(resumed) == state_of(grace) != {}
    torch.testing.assert_close(take_step(resumed, 1, after), take_step(grace, 1, before), rtol=1e-5, atol=1e-5)


def test_a_checkpoint_replaces_state_that_is_on_the_gpu():
    grace = alone()
    take_step(grace, 0, ON_GPU)
    saved, expected = grace.state_dict(), take_step(grace, 1, ON_GPU)
    grace.load_state_dict(saved)
    assert take_step(grace, 1, ON_GPU) == expected and homes_of(grace) == {FIRST}


def change_the_ratio(grace):
    grace.compressor.compress_ratio = 0.5


def start_scaling(grace):
    grace.use_scaler(type("Scaler", (), {"get_scale": lambda self: 4.0})())


@pytest.mark.parametrize(
    "spec, earlier, change, in_place",
    [
        ("signum", [], None, True),
        ("u8bit", [ON_CPU], None, True),
        ("u8bit", [ON_GPU], None, False),
        ("threshold:1", [ON_GPU], lambda grace: grace.memory._state["residuals"].pop("a"), True),
        ("randomk:0.1", [ON_GPU], change_the_ratio, True),
        ("signum", [ON_GPU], start_scaling, True),
    ],
    ids=["first step", "first on the GPU", "new results", "varying", "new settings", "new loss scale"],
)
def test_running_out_of_memory_anywhere_leaves_the_state_as_it_was(spec, earlier, change, in_place, monkeypatch):
    from grace_dl.kernels.cuda.launcher import Launcher

    def prepared():
        grace = alone(f"{spec},bucket_mb=0.0005")
        for step, places in enumerate(earlier):
            take_step(grace, step, places)
        if change:
            change(grace)
        return grace

    def scarce(*arguments, empty=Launcher.empty):
        if next(allocations) == failing:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return empty(*arguments)

    twin, grace = prepared(), prepared()
    before, expected = state_of(twin), take_step(twin, 9, ON_GPU, in_place)
    monkeypatch.setattr(Launcher, "empty", scarce)
    for failing in itertools.count():  # noqa: B007
        allocations = itertools.count()
        try:
            results = take_step(grace, 9, ON_GPU, in_place)
            break
        except torch.cuda.OutOfMemoryError:
            assert state_of(grace) == before and grace.stats()["steps"] == len(earlier)
    assert failing > 0 and results == expected and state_of(grace) == state_of(twin)


def test_a_sparse_gradient_gives_a_dense_result():
    _, dense = gradients(0, ON_CPU)[1]
    sparse = (dense * (dense > 1)).to_sparse().to(FIRST)
    if not REAL:
        sparse._values().untyped_storage().place = FIRST
    grace = alone()
    result = grace.receive_step(*grace.send_step(sparse, "b"))
    assert result.tolist() == alone().step(sparse.cpu().to_dense(), "b").tolist() and homes_of(grace) == {FIRST}


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.complex64])
def test_what_is_no_float_is_refused_by_name(dtype):
    with pytest.raises(GraceError, match=f"'a' holds {str(dtype)[6:]}, but only floats"):
        alone().step(to_gpu(torch.ones(3, dtype=dtype)), "a")


def test_a_damaged_position_gives_nan_and_stays_inside_its_tensor():
    from grace_dl.kernels.cuda.gpu import Gpu

    gpu = Gpu(FIRST)
    values, positions, out = map(gpu.adopt, (np.float32([1, 2, 3]), np.int32([2, 7, -1]), np.ones(4, np.float32)))
    gpu.kernels.scatter([values], [positions], [out], 1.0, False)
    assert str(out.to_host().tolist()) == "[nan, 0.0, 1.0, 0.0]"


@pytest.mark.parametrize("damaged", [[2, 20000], [-1, 2], [17000, 2]], ids=["too high", "negative", "falling"])
def test_a_damaged_position_among_several_ranks_gives_nan(damaged):
    from grace_dl.kernels.cuda.gpu import Gpu

    gpu = Gpu(FIRST)
    values, out = [gpu.adopt(np.float32([1, 2]))], gpu.empty((20000,), np.float32)
    gpu.kernels.scatter_rising([values] * 2, [[gpu.adopt(np.int32(each))] for each in ([0, 5], damaged)], [out], 1.0)
    assert np.isnan(out.to_host()).any()


def test_capturing_a_cuda_graph_is_refused_and_loses_nothing():
    grace, twin, named = alone(), alone(), gradients(1, ON_GPU)
    assert take_step(grace, 0, ON_GPU) == take_step(twin, 0, ON_CPU)
    stand_in = mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    with pytest.raises(GraceError, match="CUDA graph is being captured"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()) if REAL else stand_in:
            named[0][1].clone()
            grace.send_step(named[0][1], "a")
    assert take_step(grace, 1, ON_GPU) == take_step(twin, 1, ON_CPU)


@pytest.mark.parametrize(
    "levels, bitmap",
    [([2, 8], 0b0001_0011), ([2, 8], 0b1101_0011), ([2, 8], 0b1_0001_0011), ([8, 2], 0b1001_0011)],
    ids=["too few", "too many", "outside", "falling levels"],
)
def test_damaged_narrow_entries_get_a_position_outside_their_tensor(levels, bitmap):
    from grace_dl.kernels.cuda.gpu import Gpu

    gpu = Gpu(FIRST)
    payload = [gpu.adopt(np.float32(levels))], [gpu.adopt(np.int32([bitmap, 0]))]
    positions = gpu.zeros((4,), np.int32)
    gpu.kernels.unpack_entries(*payload, [3], 2, [gpu.empty((4,), np.float32)], [positions])
    assert not set(positions.to_host().tolist()) <= set(range(40))

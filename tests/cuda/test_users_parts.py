"""A user's compressor works on the gradient's own GPU, and only its payloads go through the host."""

from unittest import mock

import pytest
import torch

from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.dist.communicator.allreduce import Allreduce
from grace_dl.dist.memory.dgc import DgcMemory
from grace_dl.dist.memory.none import NoneMemory
from grace_dl.dist.memory.residual import ResidualMemory
from grace_dl.kernels import torch_arrays
from grace_dl.torch import tensors
from support.gpus import FIRST, REAL, OnGpu
from support.promises import exchange
from support.researchers import AboveMean, OwnResidual, Rounding
from support.threads import on_ranks

MEMORIES = [ResidualMemory, OwnResidual, NoneMemory, lambda: DgcMemory(0.9, True)]


class Scaler:
    def get_scale(self):
        return 8.0


def gradients(me, step):
    named = me.gradients(step)
    if step == 1 and me.rank:
        named["bias"][0] = float("inf")
    return {**named, "half": named["conv"].half(), "wide": named["matrix"].double().t()}


@pytest.mark.parametrize(
    "communicator, compressor, memory",
    [*((Allgather, AboveMean, each) for each in MEMORIES), (Allreduce, Rounding, ResidualMemory)],
)
def test_it_gives_what_it_gives_on_the_cpu(communicator, compressor, memory):
    def work(me):
        graces = [me.bind(communicator(compressor(), memory(), skip="seven")) for _ in range(2)]
        for grace in graces:
            grace.use_scaler(Scaler())
        for step in range(3):
            results = [exchange(grace, gradients(me, step)) for grace in (OnGpu(graces[0]), graces[1])]
            torch.testing.assert_close(*results, equal_nan=True)

    on_ranks(2, work)


@pytest.mark.parametrize("memory", MEMORIES[:3])
def test_nothing_of_the_gradients_size_comes_to_the_host(memory, monkeypatch):
    if not REAL:
        # What torch computes from a stand-in is not marked as one.
        monkeypatch.setattr(tensors, "gpu_of", lambda tensor: FIRST)

    def work(me):
        grace, gradient = me.bind(Allgather(AboveMean(), memory())), torch.zeros(30, 40, device=FIRST)
        gradient[3, 4] = 1
        for _ in range(2):
            with mock.patch.object(torch_arrays, "host_array", wraps=torch_arrays.host_array) as downloads:
                with mock.patch.object(tensors, "host_array", downloads):
                    assert torch.equal(grace.step(gradient, "x"), gradient)
        return [call.args[0].numel() for call in downloads.call_args_list]

    assert on_ranks(1, work) == [[1, 1]]

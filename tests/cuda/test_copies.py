"""A copy of what lies on a GPU has memory of its own."""

import io

import numpy as np
import pytest
import torch

from grace_dl.dist import grace_from_params
from grace_dl.engine import self_check
from grace_dl.kernels.arrays import ABSENT
from grace_dl.kernels.cuda.gpu import Gpu
from grace_dl.kernels.torch_arrays import device_array
from grace_dl.transports.in_process import Cluster
from support.copies import deep_copied, pickled
from support.gpus import FIRST, to_gpu


@pytest.mark.parametrize("copy_of", [deep_copied, pickled])
def test_copies_of_an_array_and_its_view_share_memory_only_with_each_other(copy_of):
    gpu = Gpu(FIRST)
    whole = gpu.adopt(np.arange(4, dtype=np.float32))
    other_whole, other_part, absent = copy_of([whole, whole[1:3], ABSENT])
    gpu.copy([gpu.zeros((2,), np.float32)], [other_part])
    assert (whole.to_host().tolist(), other_whole.to_host().tolist()) == ([0, 1, 2, 3], [0, 0, 0, 3])
    assert absent is ABSENT


def test_an_array_that_is_loaded_on_the_host_is_the_hosts():
    array, file = device_array(to_gpu(torch.arange(4.0)), torch.device("cuda", 0)), io.BytesIO()
    torch.save(array[1:], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert type(loaded) is np.ndarray and loaded.tolist() == [1, 2, 3]


@pytest.mark.parametrize("copy_of", [deep_copied, pickled])
def test_a_copy_of_a_grace_object_goes_on_as_the_original_does(copy_of, monkeypatch):
    monkeypatch.setattr(self_check, "fault_of", lambda *arguments: "")
    grace, transport = grace_from_params("fp16,memory=residual"), Cluster(1).transports[0]
    grace.bind(transport)
    gradient = to_gpu(torch.randn(50, generator=torch.Generator().manual_seed(0)))
    grace.register([("w", gradient)])
    grace.step(gradient, "w")
    other, before = copy_of(grace, transport), grace.memory.residuals["w"].clone()
    results = [other.step(gradient, "w") for _ in range(2)]
    assert torch.equal(grace.memory.residuals["w"], before) and not torch.equal(other.memory.residuals["w"], before)
    assert all(torch.equal(grace.step(gradient, "w"), result) for result in results)

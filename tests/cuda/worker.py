"""Two ranks with their gradients on one GPU: DDP on each back end, and Horovod."""

import contextlib
import os
import sys
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
os.environ.update(NCCL_HOSTID=f"host{os.environ['HOROVOD_RANK']}", NCCL_SOCKET_IFNAME="lo")

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import nn

from grace_dl.dist import register_hook
from grace_dl.kernels import torch_arrays
from grace_dl.torch import tensors
from grace_dl.transports import torch_distributed
from support.gpus import FIRST, REAL
from support.launch import serve
from support.promises import Rank, fingerprint
from support.reference import Simulation, assert_matches

from grace_dl.kernels.cuda.launcher import Launcher  # isort: skip

warnings.filterwarnings("error", ".*gradients are copied from the GPU")
hvd.init()
me = Rank(hvd.rank(), hvd.size(), None)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=me.rank, world_size=me.world)
NAMES = ["conv", "bias"]
#: DDP regroups its buckets in the second, the third is recorded, and the others are replayed.
STEPS = 5
if not REAL:
    tensors.gpu_of = lambda tensor: FIRST


class Model(nn.Module):
    """Its gradients are its inputs, exactly."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(me.gradients(0, rank=0)[name] for name in NAMES)
        self.to(FIRST, memory_format=torch.channels_last)

    def forward(self, gradients):
        return sum((weight * gradient).sum() for weight, gradient in zip(self.weights, gradients))


def on_ddp(backend, model, spec):
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=dist.new_group(backend=backend))
    register_hook(wrapped, spec)
    return wrapped, torch.optim.SGD(model.parameters(), lr=0.1)


def on_horovod(model, spec):
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, hvd.DistributedOptimizer(plain, named_parameters=model.named_parameters(), grace=spec)


def counted(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def train(wrap, spec):
    """Also counts the last step's copies to the host, and its allocations."""
    layers = Model()
    model, optimizer = wrap(layers, f"{spec},bucket_mb=0.002")
    simulations = [Simulation(spec, place, 0, "alltoall" in spec) for place in range(len(NAMES))]
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        with counted(torch_arrays, "download") as downloads, counted(Launcher, "empty") as allocations:
            model([me.gradients(step)[name].to(FIRST) for name in NAMES]).backward()
            optimizer.step()
        for name, weight, simulation in zip(NAMES, layers.weights, simulations):
            assert_matches(weight.grad.cpu().numpy(), simulation.step(me.everyones(step, name)), spec, step)
    return fingerprint([layers.cpu().state_dict()]), downloads.call_count, allocations.call_count


@mock.patch.object(torch_distributed, "_backends", lambda group: {FIRST.type: "nccl"})
@mock.patch("torch.cuda.stream", contextlib.nullcontext)
def as_on_nccl(spec):
    """The calls that NCCL would get, served by Gloo."""
    with mock.patch("torch.cuda.Stream", return_value=SimpleNamespace(device=FIRST)) as stream:
        outcome = train(partial(on_ddp, "gloo"), spec)
    assert stream.call_count == 1
    return outcome


def as_on_horovod_with_nccl(spec):
    with mock.patch.object(hvd, "nccl_built", return_value=1):
        return train(on_horovod, spec)


def runs_ahead_of_the_gpu():
    model, optimizer = on_ddp("nccl", Model(), "topk:0.01")
    gradients = [me.gradients(0)[name].to(FIRST) for name in NAMES]
    for _ in range(STEPS):
        loss = model(gradients)
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        loss.backward()
        optimizer.step()
    return not torch.cuda.current_stream().query()


WAYS = {"gloo": partial(train, partial(on_ddp, "gloo")), "horovod": partial(train, on_horovod)}
if REAL:
    WAYS["nccl"] = partial(train, partial(on_ddp, "nccl"))
else:
    WAYS.update({"nccl's calls": as_on_nccl, "horovod's nccl calls": as_on_horovod_with_nccl})
cases = {f"{way} {spec}": partial(run, spec) for way, run in WAYS.items() for spec in sys.argv[2:]}
serve({**cases, **({"runs ahead": runs_ahead_of_the_gpu} if REAL else {}), "nccl built": hvd.nccl_built}, me.rank)
dist.destroy_process_group()

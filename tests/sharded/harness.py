"""A model with known gradients and awkward shapes, and one rank's training of it in each layout."""

from functools import lru_cache

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from grace_dl.dist import enable
from updates.harness import SECONDS, UNIT_SGD, arrays, noise, tensors

#: Uneven among two, three and four ranks. Some ranks hold nothing of `few` and `one`.
SHAPES = {"few": (5, 3, 4), "inner.matrix": (27, 40), "inner.bias": (130,), "inner.one": (1, 33)}


def gradients(step, rank):
    return noise(step, rank, shapes=SHAPES)


def mean_gradients(step, ranks=range(4)):
    return {name: np.mean([gradients(step, rank)[name].astype(float) for rank in ranks], 0) for name in SHAPES}


class Part(nn.Module):
    def __init__(self, prefix):
        super().__init__()
        self.prefix = prefix
        for name, value in tensors(noise("start", shapes=SHAPES)).items():
            if name.rpartition(".")[0] == prefix.rstrip("."):
                self.register_parameter(name[len(prefix) :], nn.Parameter(value))
        self.inner = None if prefix else Part("inner.")

    def forward(self, total, wanted):
        for name, each in self.named_parameters(recurse=False):
            total = total + (each * wanted[self.prefix + name]).sum() if self.prefix + name in wanted else total
        return self.inner(total, wanted) if self.inner else total


@lru_cache(maxsize=None)
def meshes(layout):
    """That of the shards, and the group of the replicas. None on a rank that is left out."""
    if layout in ("2x2", "4x1", "1x4"):
        mesh = init_device_mesh("cpu", tuple(map(int, layout.split("x"))), mesh_dim_names=("replicate", "shard"))
        return mesh["shard"], mesh["replicate"].get_group()
    ranks = list(range(int(layout[-1])))
    group = dist.new_group(ranks)
    if dist.get_rank() in ranks:
        return (DeviceMesh.from_group(group, "cpu"), None) if layout.startswith("fsdp") else (None, group)
    return None


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Run:
    """`layout` is replicas by shards, such as "2x2", or "fsdp" or "ddp" with a number of ranks."""

    def __init__(self, spec, layout, optimizer=UNIT_SGD, **options):
        self.model = self.module = Part("")
        self.steps, (mesh, replicas) = 0, meshes(layout)
        self.ranks = range(4 if "x" in layout else int(layout[-1]))
        self.everyone = None if "x" in layout else replicas or mesh.get_group()
        if mesh is None:
            self.model = nn.parallel.DistributedDataParallel(self.module, process_group=replicas)
        else:
            fully_shard(self.module.inner, mesh=mesh, **options)
            fully_shard(self.module, mesh=mesh, **options)
        self.optimizer = optimizer(self.module.parameters())
        spec = f"{spec},timeout={SECONDS}" if isinstance(spec, str) and spec != "off" else spec
        self.grace = enable(self.model, spec, self.optimizer, replicas)

    def backward(self, step, leaving_out=(), factor=1.0):
        wanted = {
            name: each for name, each in tensors(gradients(step, dist.get_rank())).items() if name not in leaving_out
        }
        (self.model(torch.zeros((), requires_grad=True), wanted) * factor).backward()

    def train(self, steps=1, leaving_out=()):
        for self.steps in range(self.steps + 1, self.steps + steps + 1):  # noqa: B020
            self.optimizer.zero_grad()
            self.backward(self.steps - 1, leaving_out)
            self.optimizer.step()
        return self

    def weights(self):
        return arrays({name: whole(each) for name, each in self.module.named_parameters()})

    def gradients(self):
        return arrays({name: whole(each.grad) for name, each in self.module.named_parameters()})

    def drained(self):
        """The weights, once all that is unsent has arrived."""
        if self.grace.exchanges_updates:
            self.grace.settle()
        else:
            self.grace.skip = "*"
            self.optimizer.zero_grad()
            self.backward(0, factor=0.0)
            self.optimizer.step()
        return self.weights()

    def _state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "grace": self.grace.stateful()}

    def save(self, folder):
        dcp.save(self._state(), checkpoint_id=folder, process_group=self.everyone)

    def start_saving(self, folder):
        """Its thread needs a process group that training does not use."""
        return dcp.async_save(self._state(), checkpoint_id=folder, process_group=dist.new_group())

    def load(self, folder, steps):
        state = self._state()
        dcp.load(state, checkpoint_id=folder, process_group=self.everyone)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.steps = steps
        return self


def dense_weights(ranks_by_step):
    """After plain SGD at a rate of 1."""
    weights = {name: each.astype(float) for name, each in noise("start", shapes=SHAPES).items()}
    for step, ranks in enumerate(ranks_by_step):
        weights = {name: weights[name] - each for name, each in mean_gradients(step, ranks).items()}
    return weights

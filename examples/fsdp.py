"""Trains a model that is sharded within pairs of ranks, and compresses across the pairs. It resumes if it can.

torchrun --standalone --nproc-per-node 4 examples/fsdp.py --checkpoint saved
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from grace_dl.dist import enable

parser = argparse.ArgumentParser()
parser.add_argument("--grace", default="topk:0.01,bits=2,every=1")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint", type=Path)
args = parser.parse_args()

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("replicate", "shard"))
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
for module in (model[0], model):
    fully_shard(module, mesh=mesh["shard"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
grace = enable(model, args.grace, optimizer, group=mesh["replicate"].get_group())


def training_state(steps: int) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "grace": grace.stateful(), "steps": steps}


done = 0
if args.checkpoint and args.checkpoint.exists():
    state = training_state(0)
    dcp.load(state, checkpoint_id=args.checkpoint)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    done = state["steps"]

for step in range(done, done + args.steps):
    batches = torch.randint(1500, (dist.get_world_size(), 32), generator=torch.Generator().manual_seed(step))
    batch = batches[dist.get_rank()]
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
    optimizer.step()
    optimizer.zero_grad()

if args.checkpoint:
    dcp.save(training_state(done + args.steps), checkpoint_id=args.checkpoint)

# A forward pass gathers the shards, so every rank takes part.
with grace.shared_weights(), torch.no_grad():
    loss = nn.functional.cross_entropy(model(images[1500:]), labels[1500:])
if dist.get_rank() == 0:
    print(f"{done + args.steps} steps, loss {loss:.3f}, {grace.stats()}")
dist.destroy_process_group()

"""Whole training loops on NCCL, with two ranks on one real GPU. The last case leaves a collective unanswered."""

import datetime
import os
import sys
import time
import warnings
from functools import partial

# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")

import pytest
import torch
import torch.distributed as dist
from torch import nn

from grace_dl import GraceError
from grace_dl.dist import register_hook
from support.launch import serve
from support.promises import fingerprint

warnings.filterwarnings("error", ".*gradients are copied from the GPU")
torch.cuda.set_device(0)
torch.backends.cudnn.allow_tf32 = False
dist.init_process_group("nccl")
RANK, STEPS = dist.get_rank(), 30


def network():
    torch.manual_seed(0)
    features = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(16 * 6 * 6, 300), nn.Tanh(), nn.Linear(300, 4)).cuda()


def batch(step):
    images = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(2 * step + RANK)).cuda()
    return images, images.mean((1, 2))[:, :4].argmax(1)


def train(spec, before=lambda model: model, after=lambda model: model, scaled=False, **options):
    """The weights' digest, and the loss at each step."""
    module = before(network())
    wrapped = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.1, **options)
    grace = register_hook(wrapped, spec and f"{spec},bucket_mb=0.1")
    scaler = torch.amp.GradScaler(enabled=scaled, init_scale=2.0**20, growth_interval=7)
    if scaled:
        grace.use_scaler(scaler)
    model, optimizer, losses = after(wrapped), torch.optim.SGD(module.parameters(), lr=0.05), []
    for step in range(STEPS):
        images, labels = batch(step)
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=scaled):
            loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach().clone())
    return fingerprint([{name: each.detach().cpu() for name, each in module.named_parameters()}]), torch.stack(
        losses
    ).tolist()


def graphed(model):
    return torch.cuda.make_graphed_callables(model, batch(0)[:1])


LOOPS = {
    "plain": {},
    "bucket views": {"gradient_as_bucket_view": True},
    "static graph": {"static_graph": True},
    "unused parameters": {"find_unused_parameters": True},
    "channels last": {"before": lambda model: model.to(memory_format=torch.channels_last)},
    "SyncBatchNorm": {"before": nn.SyncBatchNorm.convert_sync_batchnorm},
    "GradScaler": {"scaled": True},
    "graphed callables": {"before": graphed},
    "reduce-overhead": {"after": partial(torch.compile, mode="reduce-overhead")},
}


def a_rank_that_stays_away():
    group = dist.new_group(timeout=datetime.timedelta(seconds=20))
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).cuda(), process_group=group)
    register_hook(model, "topk:0.5")
    for _ in range(3):
        model(torch.ones(4).cuda()).sum().backward()
    torch.cuda.synchronize()
    if RANK:
        return time.sleep(19)
    with pytest.raises(GraceError) as caught:
        model(torch.ones(4).cuda()).sum().backward()
    return str(caught.value)


cases = {f"{loop} dense": partial(train, None, **options) for loop, options in LOOPS.items()}
cases.update({f"{loop} {spec}": partial(train, spec, **LOOPS[loop]) for loop in LOOPS for spec in sys.argv[1:]})
serve({**cases, "stays away": a_rank_that_stays_away}, RANK)
os._exit(0)

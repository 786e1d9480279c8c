"""Small models and loops, and their comparison with plain DDP."""

import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from grace_dl.dist import register_hook
from support.promises import fingerprint

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
#: It takes the whole compressed path, in many buckets, and must change nothing.
LOSSLESS = "topk:1,bucket_mb=1e-4,timeout=120"
LOSSY = "topk:0.1,bucket_mb=1e-4,timeout=120"


def mlp(*widths):
    return nn.Sequential(*(layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh())))


def batch(step, rank=RANK):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def square_loss(model, step):
    return model(batch(step)).abs().square().mean()


def train(model, steps=range(4), loss=square_loss, set_to_none=True):
    # Weight decay and momentum tell a gradient of zeros from none.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)
    for step in steps:
        optimizer.zero_grad(set_to_none)
        loss(model, step).backward()
        optimizer.step()


def like_plain_ddp(build, program=train, grace=LOSSLESS, **options):
    weights = []
    for each in (None, grace):
        torch.manual_seed(0)
        model = DDP(build(), **{"bucket_cap_mb": 1e-4, **options})
        hooked = register_hook(model, each)
        program(model)
        weights.append(model.module.state_dict())
    torch.testing.assert_close(*weights)
    assert hooked.stats()["steps"]
    return fingerprint(weights[1:])


class Heads(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.trunk, self.heads = mlp(8, 8), nn.ModuleList(nn.Linear(8, 8) for _ in range(count))

    def forward(self, inputs, head=None):
        hidden = self.trunk(inputs)
        return [each(hidden) for each in self.heads] if head is None else self.heads[head](hidden)

"""The model, data and optimizer of a generated program."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from programs.generator import HEADS

WIDTH = 12
# A large epsilon keeps the adaptive ones from turning a difference in rounding into one of direction.
_OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.2),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.05, eps=1e-2),
    "adam": partial(torch.optim.Adam, lr=0.03, eps=1e-2, amsgrad=True),
    "adamw": partial(torch.optim.AdamW, lr=0.03, eps=1e-2, weight_decay=0.2),
    "fused_adamw": partial(torch.optim.AdamW, lr=0.03, eps=1e-2, weight_decay=0.2, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.01, eps=1e-2, momentum=0.5),
}
_TYPES = {"bfloat16": torch.bfloat16, "float64": torch.float64, "complex": torch.complex64}


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.embedding = nn.Embedding(10, WIDTH, sparse="sparse" in features)
        self.conv = nn.Conv2d(2, 3, 3, bias=False)
        self.norm = nn.BatchNorm2d(3) if "batch_norm" in features else nn.Identity()
        self.trunk = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.typed = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=_TYPES[name]) for name in _TYPES if name in features)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 5) for _ in range(HEADS))
        self.is_checkpointed = "checkpointed" in features
        if "tied" in features:
            self.trunk[1].weight = self.trunk[0].weight
        if "frozen" in features:
            self.trunk[0].requires_grad_(False)
        if "channels_last" in features:
            self.conv.to(memory_format=torch.channels_last)

    def forward(self, images, tokens, heads):
        # Without the factor both terms would share one gradient, which plain DDP divides in place if it is sparse.
        hidden = self.norm(self.conv(images)).flatten(1) + 0.5 * self.embedding(tokens)
        for layer in self.trunk:
            hidden = (checkpoint(layer, hidden, use_reentrant=True) if self.is_checkpointed else layer(hidden)).tanh()
        for layer in self.typed:
            change = layer(hidden.to(layer.weight.dtype))
            hidden = hidden + (change.abs() if change.is_complex() else change).float().tanh()
        return sum(self.heads[head](hidden) for head in heads)


def batch(seed, number, rank):
    """Images, tokens and labels."""
    generator = torch.Generator().manual_seed(seed * 1000 + number * 10 + rank)
    draw = partial(torch.randint, size=(6,), generator=generator)
    return torch.randn(6, 2, 4, 4, generator=generator), draw(10), draw(5)


def optimizer_of(program, module):
    parameters = list(module.parameters())
    groups = [{"params": parameters[1::2]}, {"params": parameters[::2], "lr": 0.02}]
    return _OPTIMIZERS[program.optimizer](groups if program.groups else parameters)

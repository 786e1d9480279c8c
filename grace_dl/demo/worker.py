"""One rank of `grace-dl demo`."""

from __future__ import annotations

import time
from statistics import mean
from typing import Any

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from torch import nn

from grace_dl.local_ranks import serve
from grace_dl.torch import grace_from_params

_BATCH = 32
_TRAINING_IMAGES = 1408


def _train(spec: str, epochs: int, images: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
    torch.manual_seed(0)
    shuffled = torch.randperm(len(labels))
    train, test = shuffled[:_TRAINING_IMAGES], shuffled[_TRAINING_IMAGES:]
    model = nn.Sequential(nn.Linear(64, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10))
    grace = grace_from_params(spec)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.0003 if grace.is_vote else 0.001)
    optimizer = hvd.DistributedOptimizer(adamw, grace, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    times = []
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].view(-1, hvd.size(), _BATCH)[:, hvd.rank()]:
            start = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            times.append(1000 * (time.perf_counter() - start))
    with grace.shared_weights():
        accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean().item()
    # The first epoch compiles kernels. A mean, since with `every` most steps send nothing.
    figures = {"accuracy": accuracy, "step_ms": mean(times[len(times) // epochs * (epochs > 1) :]), **grace.stats()}
    grace.settle()
    return {"method": spec, **figures}


def work(methods: list[str], epochs: int) -> list[dict[str, Any]] | None:
    hvd.init()
    images, labels = load_digits(return_X_y=True)
    rows = []
    for spec in methods:
        if hvd.rank() == 0:
            print(spec, flush=True)
        rows.append(_train(spec, epochs, torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)))
    return rows if hvd.rank() == 0 else None


if __name__ == "__main__":
    serve(work)

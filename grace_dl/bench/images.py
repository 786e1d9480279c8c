"""Fashion-MNIST as tensors, shared out among the ranks."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import nn

from grace_dl.bench import fashion_mnist
from grace_dl.bench.training import join


class Images:
    def __init__(self, folder: str, part: str, most: int | None = None) -> None:
        pixels, labels = fashion_mnist.load(folder, part)
        self._pixels, self._labels = torch.tensor(pixels[:most]), torch.tensor(labels[:most], dtype=torch.int64)

    def _pick(self, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (self._pixels[places].float().unsqueeze(1) - 73) / 90, self._labels[places]

    def batches(self, steps: int, batch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """This rank's. The order is drawn now, from torch's generator, which the ranks have seeded alike."""
        wanted, count = steps * join().size * batch, len(self._labels)
        order = torch.cat([torch.randperm(count) for _ in range(-(-wanted // count))])[:wanted]
        return map(self._pick, order.view(steps, -1, batch)[:, join().rank])

    def share(self, most: int | None = None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """This rank's part of the first so many images, in batches."""
        return map(self._pick, torch.arange(len(self._labels))[join().rank : most : join().size].split(250))

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        """In percent. Called on all ranks."""
        right = sum(int((model(inputs).argmax(1) == want).sum()) for inputs, want in self.share())
        return 100 * sum(join().gather(right)) / len(self._labels)

"""What `grace-dl bench quality` trains: a model, its data, its optimizer and its validation."""

from __future__ import annotations

import abc
from typing import Callable, Iterator, Tuple

import torch
from torch import nn

from grace_dl.bench import gcide
from grace_dl.bench.images import Images
from grace_dl.bench.training import join

Batch = Tuple[torch.Tensor, torch.Tensor]
_BYTES, _WIDTH, _HEADS, _BLOCKS = 256, 80, 4, 2
_SEQUENCES, _LENGTH = 16, 48
_IMAGES = 64


class Workload(abc.ABC):
    @abc.abstractmethod
    def model(self) -> nn.Module: ...

    @abc.abstractmethod
    def optimizer(self, model: nn.Module, rate: float) -> torch.optim.Optimizer: ...

    @abc.abstractmethod
    def batches(self, steps: int) -> Iterator[Batch]:
        """This rank's. They are drawn now, from torch's generator, which the ranks have seeded alike."""

    @abc.abstractmethod
    def held_out(self, whole: bool) -> Iterator[Batch]:
        """This rank's share of the validation data, or of the part of it that a curve can afford."""

    @torch.no_grad()
    def validate(self, model: nn.Module, whole: bool) -> tuple[float, float]:
        """The mean loss, and the accuracy in percent. Called on all ranks."""
        model.eval()
        loss, right, count = 0.0, 0, 0
        for inputs, labels in self.held_out(whole):
            scores = model(inputs)
            loss += float(nn.functional.cross_entropy(scores, labels, reduction="sum"))
            right += int((scores.argmax(1) == labels).sum())
            count += len(labels)
        model.train()
        total = sum(join().gather(count))
        return sum(join().gather(loss)) / total, 100 * sum(join().gather(right)) / total


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.merge = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.project(states).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class ByteTransformer(nn.Module):
    """Causal. It returns the scores of the next byte, with a row for each place of each sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(_BYTES, _WIDTH), nn.Parameter(torch.empty(_LENGTH, _WIDTH))
        for table in (self.embed.weight, self.places):
            nn.init.normal_(table, std=_WIDTH**-0.5)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _BYTES))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embed(tokens) + self.places)).flatten(0, 1)


def _next_bytes(sequences: torch.Tensor) -> Batch:
    return sequences[:, :-1].long(), sequences[:, 1:].flatten().long()


class _TransformerOnText(Workload):
    def __init__(self, path: str) -> None:
        text = torch.frombuffer(bytearray(gcide.load(path)), dtype=torch.uint8)
        sequences = text.unfold(0, _LENGTH + 1, _LENGTH + 1)
        # A dictionary's last pages are not like the rest, so validation draws on all of it.
        sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]
        self._held, self._train = sequences.tensor_split([min(2048, len(sequences) // 10)])

    def model(self) -> nn.Module:
        return ByteTransformer()

    def optimizer(self, model: nn.Module, rate: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=rate, fused=True)

    def batches(self, steps: int) -> Iterator[Batch]:
        drawn = torch.randint(len(self._train), (steps, join().size, _SEQUENCES))
        return (_next_bytes(self._train[places]) for places in drawn[:, join().rank])

    def held_out(self, whole: bool) -> Iterator[Batch]:
        return map(_next_bytes, self._held[join().rank : None if whole else 256 : join().size].split(32))


class _CnnOnImages(Workload):
    def __init__(self, folder: str) -> None:
        self._train, self._test = Images(folder, "train"), Images(folder, "t10k")

    def model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    def optimizer(self, model: nn.Module, rate: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9, weight_decay=5e-4)

    def batches(self, steps: int) -> Iterator[Batch]:
        return self._train.batches(steps, _IMAGES)

    def held_out(self, whole: bool) -> Iterator[Batch]:
        return self._test.share(None if whole else 1000)


WORKLOADS: dict[str, Callable[[str], Workload]] = {"transformer": _TransformerOnText, "cnn": _CnnOnImages}

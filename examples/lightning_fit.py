"""Trains on scikit-learn's digits with Lightning.

torchrun --standalone --nproc-per-node 2 examples/lightning_fit.py
"""

import argparse
import os

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from grace_dl.integrations.lightning import GraceCallback

parser = argparse.ArgumentParser()
parser.add_argument("--grace", default="topk:0.01,bits=2,every=1")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.003)


pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
lightning.seed_everything(0)
model, compression = Classifier(), GraceCallback(args.grace)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    max_epochs=args.epochs,
    callbacks=[compression],
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=32, shuffle=True))

if trainer.is_global_zero:
    accuracy = (model.layers(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"accuracy {accuracy:.3f}, {compression.grace.stats()}")

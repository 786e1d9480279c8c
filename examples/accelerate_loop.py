"""Trains on scikit-learn's digits with Accelerate.

torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py
"""

import argparse

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from grace_dl.integrations.accelerate import enable

parser = argparse.ArgumentParser()
parser.add_argument("--grace", default="topk:0.01,bits=2,every=1")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
batches = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=32, shuffle=True)

accelerator = Accelerator(cpu=True)
model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
grace = enable(accelerator, model, args.grace, optimizer)

for _ in range(args.epochs):
    for inputs, targets in batches:
        accelerator.backward(nn.functional.cross_entropy(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
grace.settle()

accuracy = (accelerator.unwrap_model(model)(images[1500:]).argmax(1) == labels[1500:]).float().mean()
accelerator.print(f"accuracy {accuracy:.3f}, {grace.stats()}")
accelerator.end_training()

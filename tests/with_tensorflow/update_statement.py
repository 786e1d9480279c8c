"""In NumPy alone: a normalisation and a dense layer under momentum SGD, whose ranks exchange updates."""

import numpy as np

from support.known_gradients import gradient

BATCH, INPUTS, OUTPUTS, STEPS, RANKS = 8, 4, 6, 7, 2
RATE, MOMENTUM, DECAY, EPSILON = 0.1, 0.5, 0.8, 1e-3
KERNEL, MEAN, VARIANCE = range(3)


def batch(rank, step):
    return gradient((BATCH, INPUTS), rank, 2 * step), gradient((BATCH, OUTPUTS), rank, 2 * step + 1)


def first_kernel(rank):
    return gradient((INPUTS, OUTPUTS), rank, 99)


def largest_quarter(values):
    threshold = np.sort(np.abs(values), axis=None)[-values.size // 4]
    return np.where(np.abs(values) >= threshold, values, 0)


class Job:
    def __init__(self, every=2, outer_lr=0.7, outer_momentum=0.0, overlap=False, accumulates=1):
        self.every, self.outer_lr, self.outer_momentum = every, outer_lr, outer_momentum
        self.overlap, self.accumulates = overlap, accumulates
        self.ranks = [[first_kernel(rank), np.zeros(INPUTS), np.ones(INPUTS)] for rank in range(RANKS)]
        self.velocities, self.sums = np.zeros((2, RANKS, INPUTS, OUTPUTS))
        self.batches = 0
        self.shared, self.buffer, self.in_flight = first_kernel(0), 0, None

    def start_from(self, kernel):
        self.shared, self.buffer, self.in_flight = kernel.astype(np.float64), 0, None
        for weights in self.ranks:
            weights[KERNEL] = self.shared.copy()
        return self

    def train(self, steps, skipped=()):
        """`skipped` has pairs of a rank and a step."""
        for step in steps:
            self.batches += 1
            updates = self.batches % self.accumulates == 0
            for rank, weights in enumerate(self.ranks):
                x, y = batch(rank, step)
                weights[MEAN] = DECAY * weights[MEAN] + (1 - DECAY) * x.mean(0)
                weights[VARIANCE] = DECAY * weights[VARIANCE] + (1 - DECAY) * x.var(0)
                if (rank, step) in skipped:
                    continue
                x = (x - x.mean(0)) / np.sqrt(x.var(0) + EPSILON)
                self.sums[rank] += 2 * x.T @ (x @ weights[KERNEL] - y) / y.size
                if self.batches == self.accumulates:
                    # Rank 0's weights come just before the first optimizer step, so after its gradient.
                    weights[KERNEL] = self.shared
                if updates:
                    self.velocities[rank] = MOMENTUM * self.velocities[rank] - RATE * self.sums[rank] / self.accumulates
                    weights[KERNEL] = weights[KERNEL] + self.velocities[rank]
                    self.sums[rank] = 0
            if self.batches % (self.accumulates * self.every) == 0:
                self._round()
        return self

    def _round(self):
        if self.in_flight:
            self._apply(self.in_flight)
        sent = [largest_quarter(weights[KERNEL] - self.shared) for weights in self.ranks]
        if self.overlap:
            self.in_flight = sent
        else:
            self._apply(sent)
            self._average(MEAN, VARIANCE)

    def _apply(self, sent):
        mean = np.mean(sent, axis=0)
        if self.outer_momentum:
            self.buffer = self.outer_momentum * self.buffer + mean
            mean = mean + self.outer_momentum * self.buffer
        self.shared = self.shared + self.outer_lr * mean
        for weights, own in zip(self.ranks, sent):
            weights[KERNEL] = weights[KERNEL] + self.outer_lr * mean - own

    def _average(self, *kinds):
        for kind in kinds:
            mean = np.mean([weights[kind] for weights in self.ranks], axis=0)
            for weights in self.ranks:
                weights[kind] = mean

    def settle(self):
        self._average(KERNEL, MEAN, VARIANCE)
        return self

"""The defaults of an exchange of updates, on ranks that are threads."""

import numpy as np
import pytest
import torch

from grace_dl.compat.updates import exchange_of
from grace_dl.dist import grace_from_params
from grace_dl.transports.in_process import Cluster
from grace_dl.updates.model import Model, Tensors

SIZES = {"matrix": 4000, "bias": 20, "scalar": 1}


class Bowl(Model):
    """Each round of 30 steps closes all of the gap to the optimum, which is where too long an outer step diverges."""

    normalises = True

    def __init__(self, rank):
        self.weights = {name: torch.ones(size) for name, size in SIZES.items()}
        self._tensors, self._noise = Tensors(self.weights, {}, {}), np.random.default_rng(rank)

    def tensors(self):
        return self._tensors

    def names_of(self, tensors):
        return []

    def read(self, tensor, on_host):
        return tensor.numpy()

    def commit(self, array, tensor):
        pass

    def descend(self):
        for each in self.weights.values():
            each.numpy()[:] = 0.01 * self._noise.standard_normal(len(each))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("method", ["topk:0.03,bits=2", "topk:0.125", "topk:0.5", "none", "efsignsgd", "diloco"])
def test_they_are_stable_on_eight_ranks_with_thirty_steps_a_round(method, overlap):
    cluster = Cluster(8)

    def work(rank):
        grace, model = grace_from_params(f"{method},every=30,overlap={overlap}"), Bowl(rank)
        grace.bind(cluster.transports[rank])
        exchange = exchange_of(grace)
        exchange.follow(model)
        for step in range(1, 2401):
            exchange.before_step()
            if step % 30 == 0:
                model.descend()
            exchange.after_step()
        with grace.shared_weights():
            return max(float(each.square().mean().sqrt()) for each in model.weights.values())

    assert max(cluster.run(work)) < 0.1

"""Past a limit there is an error at once, and the object goes on working."""

import pytest
import torch

from grace_dl import GraceError
from grace_dl.dist import grace_from_params
from grace_dl.state import ledger
from grace_dl.transports.in_process import Cluster
from support.threads import on_ranks


@pytest.mark.parametrize("call", ["step", "register"])
def test_a_tensor_of_too_many_values(call):
    def work(me):
        grace, huge = me.make("topk"), torch.ones(1).expand(2**16, 2**15)
        with pytest.raises(GraceError, match="'huge' has shape .* above the limit of 2147483647 values"):
            grace.step(huge, "huge") if call == "step" else grace.register([("huge", huge)])
        grace.register([("largest", torch.ones(1).expand(2**31 - 1))])
        return grace.step(torch.ones(1), "huge").tolist()

    assert on_ranks(2, work) == [[1], [1]]


def test_too_many_tensors(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_TENSORS", 3)

    def work(me):
        grace = me.make("topk")
        with pytest.raises(GraceError, match="3 tensors at most"):
            grace.register((name, torch.ones(1)) for name in "wxyz")
        for name in "abc":
            grace.step(torch.ones(1), name)
        with pytest.raises(GraceError, match="3 tensors at most. Give a tensor the same name at every step"):
            grace.step(torch.ones(1), "d")
        return grace.step(torch.ones(1), "a").tolist()

    assert on_ranks(2, work) == [[1], [1]]


def test_too_many_ranks():
    cluster, grace = Cluster(1), grace_from_params("topk")
    cluster.size = 2**20 + 1
    with pytest.raises(GraceError, match="1048577 ranks, above the limit of 1048576"):
        grace.bind(cluster.transports[0])

"""`report()`: on one rank a result is what its own payload stands for, which gives the error independently."""

import copy

import numpy as np
import pytest
import torch

from grace_dl.compat.communicator import session_of
from grace_dl.compat.updates import exchange_of
from grace_dl.dist import Communicator, Compressor, grace_from_params
from grace_dl.dist.communicator.all_to_all import AllToAll
from grace_dl.dist.communicator.allgather import Allgather
from grace_dl.dist.memory.residual import ResidualMemory
from grace_dl.methods.catalogue import example_specs
from grace_dl.methods.gauge import Gauge
from grace_dl.torch.weights import TorchModel
from support.threads import on_ranks

SHAPES = {"matrix": (40, 50), "empty": (0, 4), "bias": (300,), "conv": (8, 6, 3, 3)}
CHECK_BYTES = 16


def gradients(step, rank=0):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return {name: 0.02 * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def column(report, key):
    return {row["name"]: row[key] for row in report}


def relative_error(values, decoded):
    return float((values - decoded).norm() / values.norm()) if values.numel() else 0


class Rounding(Compressor):
    def compress(self, tensor, name):
        return [(tensor * 100).round().to(torch.int8)], None

    def decompress(self, tensors, ctx):
        return tensors[0] / 100


class Alone(Communicator):
    def send_receive(self, tensors, name, ctx):
        return self.compressor.decompress(tensors, ctx)


@pytest.mark.parametrize("spec", [spec for spec in example_specs() if spec != "signum"])
def test_the_error_and_the_bytes_of_every_method(spec):
    def work(me):
        grace = me.bind(grace_from_params(spec))
        grace.register(gradients(0))
        assert set(column(grace.report(), "error").values()) == {None}
        return grace.step_all(gradients(0)), grace.report(), grace.stats()

    ((results, report, stats),) = on_ranks(1, work)
    assert [list(row) for row in report] == [["name", "method", "dense_bytes", "sent_bytes", "error"]] * len(SHAPES)
    assert column(report, "dense_bytes") == {name: 4 * np.prod(shape) for name, shape in SHAPES.items()}
    for (name, gradient), result in zip(gradients(0).items(), results):
        assert column(report, "error")[name] == pytest.approx(relative_error(gradient, result), rel=1e-4, abs=1e-7)
    # A bucket adds a length, or pads a sum to whole words.
    assert 0 <= stats["sent_bytes"] - CHECK_BYTES - sum(column(report, "sent_bytes").values()) <= 8
    assert report[0]["method"].startswith(spec)


def test_the_error_is_of_this_ranks_gradient_with_its_residual():
    def work(me):
        grace = me.bind(grace_from_params("topk:0.1"))
        grace.step_all(gradients(0, me.rank))
        before, asked = grace.memory.residuals["matrix"].clone(), grace.report() if me.rank else None
        grace.step_all(gradients(1, me.rank))
        expected = float(grace.memory.residuals["matrix"].norm() / (before + gradients(1, me.rank)["matrix"]).norm())
        grace.step_all(gradients(2, me.rank))
        return asked, column(grace.report(), "error")["matrix"], expected

    (_, unasked, _), (asked, measured, expected) = on_ranks(2, work)
    assert unasked is None and asked[0]["error"] is None and measured == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("spec", [*example_specs(), "qsgd:15,memory=residual,communicator=alltoall"])
def test_asking_changes_no_result(spec):
    def work(me):
        quiet, asked = (me.bind(grace_from_params(spec)) for _ in range(2))
        for step in range(3):
            asked.report()
            for first, second in zip(*(each.step_all(gradients(step, me.rank)) for each in (quiet, asked))):
                assert torch.equal(first, second)
        return quiet.stats() == asked.stats()

    assert all(on_ranks(2, work))


def test_only_the_step_after_a_call_measures(monkeypatch):
    measured = []
    monkeypatch.setattr(Gauge, "add", lambda self, name, *arrays: measured.append(name))

    def work(me):
        grace = me.bind(grace_from_params("topk:0.1"))
        grace.step_all(gradients(0))
        assert not measured
        grace.report()
        for step in range(3):
            grace.step_all(gradients(step))

    on_ranks(1, work)
    assert sorted(measured) == ["bias", "conv", "matrix"]


def test_each_tensor_shows_its_own_method_and_the_table_adds_up():
    def work(me):
        grace = me.bind(grace_from_params("topk:0.01,bits=2,skip=bias", layers={"conv": "qsgd:15"}))
        grace.report()
        for name, gradient in gradients(0).items():
            grace.step(gradient, name)
        return grace.report()

    (report,) = on_ranks(1, work)
    assert list(column(report, "method").values()) == ["topk:0.01,bits=2", "none", "none", "qsgd:15"]
    assert (report[2]["sent_bytes"], report[2]["error"]) == (1200, 0) and 0.9 < report[0]["error"] < 1
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in str(report).splitlines()]
    assert [line[0] for line in lines[2:]] == [*SHAPES, "all"] and lines[-1][2] == "10,928"
    assert copy.deepcopy(report) == report


@pytest.mark.parametrize("kind", [Allgather, AllToAll, Alone])
def test_a_users_parts(kind):
    def work(me):
        grace = me.bind(kind(Rounding(), ResidualMemory()))
        grace.report()
        grace.step_all(gradients(0, me.rank))
        return grace.report()

    for rank, report in enumerate(on_ranks(2, work)):
        gradient = gradients(0, rank)["matrix"]
        assert list(column(report, "name")) == list(SHAPES) and report[0]["method"] == "Rounding"
        assert report[0]["sent_bytes"] == (3000 if kind is AllToAll else 2000)
        assert report[0]["error"] == pytest.approx(relative_error(gradient, (gradient * 100).round() / 100), rel=1e-5)


@pytest.mark.parametrize("spec", ["topk:0.1,bits=2", "efsignsgd", "fp16", "powersgd:2"])
def test_updates(spec):
    def work(me):
        grace, model = me.bind(grace_from_params(f"{spec},every=2,outer_lr=1")), torch.nn.Linear(50, 40)
        optimizer, exchange = torch.optim.SGD(model.parameters(), 1.0), exchange_of(grace)
        exchange.follow(TorchModel(grace.framework, [optimizer], module=model))
        start, before = model.weight.detach().clone(), grace.report()
        for step in range(2):
            exchange.before_step()
            model.weight.data -= gradients(step)["matrix"]
            drift = model.weight.detach() - start
            exchange.after_step()
        with grace.shared_weights():
            expected = relative_error(drift, model.weight.detach() - start)
        assert column(before, "sent_bytes") == column(grace.report(), "sent_bytes")
        assert sum(column(before, "sent_bytes").values()) == session_of(grace).ledger.sent_bytes - CHECK_BYTES
        return grace.report()[0]["error"], expected

    ((error, expected),) = on_ranks(1, work)
    assert error == pytest.approx(expected, rel=0.01)

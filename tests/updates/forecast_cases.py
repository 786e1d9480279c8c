"""`will_it_pay` and `report()` on each transport. What is timed is not asserted, but for a link that is made up."""

import contextlib
import copy
import io
import random
from unittest import mock

import numpy as np
import torch
from torch import nn

import grace_dl.dist
import grace_dl.torch
from grace_dl.auto.link import Link, Meter
from grace_dl.torch.forecast import SPECS
from updates.harness import ADAMW, Cases, Net, Run, arrays, assert_identical, error_of

cases = Cases()


def will_it_pay(site, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        found = (grace_dl.torch if site.is_upstream else grace_dl.dist).will_it_pay(*arguments, **options)
    return found, printed.getvalue()


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


class WithAnAttribute(torch.optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.calls = []

    def step(self):
        self.calls.append(None)
        return super().step()


@cases.on("ddp", "horovod", "byteps")
def will_it_pay_leaves_everything_as_it_was(site):
    module = Net()
    model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True) if site.way == "ddp" else module
    optimizer = WithAnAttribute(module.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(0, site.rank).backward()
    optimizer.step()

    def everything():
        moments = {f"{key}{index}": each[key] for index, each in enumerate(optimizer.state.values()) for key in each}
        gradients = {f"{name}.grad": each.grad for name, each in module.named_parameters() if each.grad is not None}
        return arrays({**module.state_dict(), **moments, **gradients})

    outside = nn.Parameter(torch.ones(()))

    def loss(model):
        return model(1, site.rank) * outside * torch.rand(()) * random.random() * np.random.rand()

    before, drawn, schedule = everything(), random_state(), copy.deepcopy(scheduler.state_dict())
    found, printed = will_it_pay(site, model, loss, optimizer)
    assert_identical(everything(), before)
    assert outside.grad is None
    assert random_state() == drawn and scheduler.state_dict() == schedule and len(optimizer.calls) == 1
    assert list(found.seconds) == ["off", *SPECS] and all(each == found for each in site.gather(found))
    assert (f'Use "{found.spec}"' in printed) == (site.rank == 0)
    model(2, site.rank).backward()


@cases.on("plain")
def will_it_pay_follows_the_link(site):
    model, inputs = nn.Linear(500, 500), torch.ones(4, 500)
    arguments = model, lambda model: model(inputs).sum(), ADAMW(model.parameters())
    with mock.patch.object(Meter, "measure_link", lambda *_: Link(latency=0.0, rate=100.0)):
        found, _ = will_it_pay(site, *arguments)
    # A ring of three sends four thirds of the gradient, and a gather takes in two payloads.
    dense = 4 * 250_500
    np.testing.assert_allclose(
        [found.seconds[spec] * 100 for spec in ("off", "fp16")], [dense * 4 / 3, dense * 2 / 3], 1e-3
    )
    np.testing.assert_allclose(found.seconds[SPECS[1]] * 100, 2 * dense / 296, 0.05)
    assert found.spec == SPECS[-1]


@cases.on("plain", "horovod")
def will_it_pay_refuses_by_name(site):
    model = Net()
    optimizer = ADAMW(model.parameters())

    def refusal(loss=lambda model: model(0, 0), optimizer=optimizer, **options):
        return error_of(lambda: will_it_pay(site, model, loss, optimizer, **options))

    assert "which is a copy" in refusal(loss=lambda copy: model(0, 0))
    assert all(each.grad is None for each in model.parameters())
    assert "without calling backward" in refusal(loss=lambda model: model(0, 0).backward())
    assert "one number" in refusal(loss=lambda model: model(0, 0).expand(3))
    assert "LBFGS" in refusal(optimizer=torch.optim.LBFGS(model.parameters()))
    assert "no shape yet" in error_of(lambda: will_it_pay(site, nn.LazyLinear(3), None))
    uncopyable = nn.Linear(2, 2)
    uncopyable.doubled = uncopyable.weight * 2
    assert "deepcopy fails" in error_of(lambda: will_it_pay(site, uncopyable, None))
    assert "Pass the optimizer" in refusal(optimizer=None, specs=["topk:0.1,every=2"])
    assert all("without auto" in refusal(specs=[spec]) for spec in ("auto", "topk:0.1,every=auto"))
    assert "SettingsError" in refusal(specs=["tpok"])
    if site.is_upstream:
        assert "before the optimizer is wrapped" in refusal(optimizer=Run(site, "fp16").optimizer)


@cases.on("ddp", "horovod", "byteps", each=["topk:0.1", "topk:0.1,every=1"])
def a_report_has_the_models_order(site, spec):
    run = Run(site, spec, nn.Sequential(*(nn.Linear(12, 12) for _ in range(3))))
    before = run.grace.report()
    for _ in range(3):
        run.optimizer.zero_grad()
        run.model(torch.randn(4, 12)).square().sum().backward()
        run.optimizer.step()
        after = run.grace.report()
        assert [row["name"] for row in after] == [name for name, _ in run.module.named_parameters()]
        assert all(0 < row["error"] < 1 for row in after)
    # Those optimizers name their gradients at the first backward pass.
    is_known_ahead = not site.is_upstream or run.grace.exchanges_updates
    assert before == [{**row, "error": None} for row in after if is_known_ahead]

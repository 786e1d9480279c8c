"""Kernels that give other results than the CPU's are not used."""

import pytest
import torch

from grace_dl import gpu_check
from grace_dl.dist import grace_from_params
from grace_dl.engine import self_check
from grace_dl.framework import warn_of_copies
from grace_dl.kernels.cuda import gpu, launcher
from grace_dl.transports.in_process import Cluster
from grace_dl.upstream import cuda, doctor, installed
from support.gpus import FIRST, needs_gpu, on_gpu, to_gpu
from support.promises import exchange, fingerprint
from support.threads import on_ranks


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    warn_of_copies.cache_clear()


def results(spec, where):
    def work(me):
        grace = where(me).make(spec)
        return fingerprint([exchange(grace, me.gradients(step)) for step in range(2)])

    return on_ranks(1, work)


def does_nothing(*arguments):
    pass


def raises(*arguments):
    raise RuntimeError("ptxas failed")


@pytest.mark.parametrize(
    "spec, kernel, fault, symptom",
    [
        ("topk:0.1", "scatter_rising", does_nothing, "in the result for the matrix"),
        ("dgc:0.1", "clear_at", does_nothing, "in the residuals for the matrix"),
        ("natural", "decode_powers", raises, "RuntimeError: ptxas failed"),
    ],
)
def test_a_faulty_kernel_costs_one_warning_and_no_wrong_result(spec, kernel, fault, symptom, monkeypatch):
    monkeypatch.setitem(gpu._KERNELS, kernel, fault)
    with pytest.warns(UserWarning, match=f"kernels of {spec.split(':')[0]} .*{symptom}.*report.*Triton 3") as caught:
        assert results(spec, on_gpu) == results(spec, on_gpu) == results(spec, lambda me: me)
    assert len(caught) == 1
    assert results("u8bit", on_gpu) == results("u8bit", lambda me: me)


@pytest.mark.parametrize("kernel", ["subtract", "add_momentum", "outer_step", "select_largest_drift", "outer_step_at"])
def test_a_faulty_kernel_of_updates_sends_them_to_the_cpu(kernel, monkeypatch):
    monkeypatch.setattr(self_check, "fault_of", lambda *arguments: "")
    monkeypatch.setitem(gpu._KERNELS, kernel, does_nothing)
    weights = torch.nn.Parameter(to_gpu(torch.zeros(4)))
    optimizer, grace = torch.optim.SGD([weights], lr=1), grace_from_params("topk:0.5,every=1,outer_lr=1")
    grace.bind(Cluster(1).transports[0])
    grace.follow(optimizer)
    weights.grad = to_gpu(torch.tensor([1.0, 4, 2, 3]))
    with pytest.warns(UserWarning, match="kernels of every failed .*an error of.*report"):
        optimizer.step()
    with grace.shared_weights():
        assert weights.tolist() == [0, -4, 0, -3]


def test_the_kernels_of_updates_pass():
    assert self_check.fault_of_outer_step(True, FIRST, gpu.Gpu) == ""


def test_a_full_gpu_is_no_verdict(monkeypatch):
    def full(*arguments):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):
        patch.setattr(launcher.Launcher, "counters", full)
        results("u8bit", on_gpu)
    assert self_check._verdicts == {}


def test_the_check_of_all_methods_names_the_faulty_ones(monkeypatch):
    monkeypatch.setitem(gpu._KERNELS, "decode_powers", does_nothing)
    monkeypatch.setitem(gpu._KERNELS, "outer_step_at", does_nothing)
    of_gradients, of_updates = gpu_check.faults(to_gpu(torch.ones(4, 4)))
    assert "kernels of natural" in of_gradients and "kernels of every" in of_updates


def gpu_findings(monkeypatch):
    monkeypatch.setattr(cuda, "has_driver", lambda: True)
    monkeypatch.setattr(doctor, "_upstream", lambda name: [])
    return [finding for finding in doctor._findings() if finding.subject == "GPU kernels"]


def test_the_doctor_takes_a_fault_for_a_problem(monkeypatch):
    monkeypatch.setattr(installed, "gpu_check", lambda: {"gpu": "H100", "faults": ["one", "two"]})
    assert [(each.text, bool(each.cure)) for each in gpu_findings(monkeypatch)] == [("one", True), ("two", True)]


def test_the_doctor_says_when_torch_finds_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_findings(monkeypatch) == [("GPU kernels", "were not checked, since torch finds no GPU", "")]


@needs_gpu
def test_the_doctor_checks_the_gpu(monkeypatch):
    (finding,) = gpu_findings(monkeypatch)
    assert torch.cuda.get_device_name() in finding.text and not finding.cure

import json
import math
import re
from functools import partial

import pytest
import torch
from torch import nn

from grace_dl import GraceError
from grace_dl.bench import cuda_work, host, resnet50, resnet50_model, run_suite
from grace_dl.engine import self_check
from grace_dl.torch import tensors
from support.gpus import FIRST, REAL
from support.launch import ROOT


def test_the_model_is_that_of_the_gradient():
    with torch.device("meta"):
        model = resnet50_model.build()
        features = model[:-3](torch.empty(2, *resnet50_model.IMAGE))
    assert [tuple(parameter.shape) for parameter in model.parameters()] == resnet50.shapes()
    assert features.shape == (2, 2048, 7, 7)


def test_the_suite_times_the_kernels_and_judges_the_targets(tmp_path, monkeypatch, capsys):
    from grace_dl.kernels.cuda import launcher

    monkeypatch.setattr(self_check, "fault_of", lambda *arguments: "")
    launches, start = [], launcher.start
    monkeypatch.setattr(launcher, "start", lambda kernel, *more: launches.append(kernel) or start(kernel, *more))
    monkeypatch.setattr(resnet50, "shapes", lambda: [(30, 40), (9,)])
    monkeypatch.setattr(resnet50_model, "IMAGE", (2,))
    monkeypatch.setattr(resnet50_model, "build", lambda: nn.Linear(2, resnet50_model.CLASSES))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if not REAL:
        monkeypatch.setattr(tensors, "gpu_of", lambda tensor: FIRST)
        monkeypatch.setattr(cuda_work, "find_gpu", lambda: cuda_work.Machine(FIRST, "no GPU", "gloo", lambda: None))
    assert run_suite("cuda", ["signsgd", "--steps", "1", "--json", str(tmp_path / "figures.json")]) == 0
    figures, printed = json.loads((tmp_path / "figures.json").read_text()), capsys.readouterr().out
    (local,) = figures["local"]
    assert 0 < local["host_ms"] <= local["ms"] and f"1: {'met' if local['ms'] <= 1 else 'missed'}" in printed
    assert [row["method"] for row in figures["step"]] == ["plain DDP", "PyTorch fp16", "PyTorch PowerSGD", "signsgd"]
    assert sum(kernel.__name__ == "_pack_signs" for kernel in launches) == 2 * (cuda_work.WARM_UP_STEPS + 1)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(GraceError, match="needs a GPU"):
        run_suite("cuda", [])


def test_a_steady_step_keeps_to_its_launches_and_downloads_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(host, "transformer_shapes", partial(host.transformer_shapes, 2, 64, 100))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert run_suite("host", ["--against", str(ROOT), "--steps", "1", "--json", str(tmp_path / "host.json")]) == 0
    *fixed, varying = json.loads((tmp_path / "host.json").read_text())["host"]
    for row in fixed:
        assert row["few"]["buckets"] < row["few"]["launches"] == row["many"]["launches"] <= 64, row["method"]
        assert row["few"]["downloads"] == 0 and row["against"]["ms"] > 0
    assert fixed[-1]["method"] == fixed[-1]["few"]["spec"] == "topk:0.01,bits=2,every=1"
    assert varying["few"]["downloads"] == varying["many"]["downloads"] == 2 * varying["few"]["buckets"]
    verdicts = re.findall(r"\| (?:met|missed) *\|$", capsys.readouterr().out, re.MULTILINE)
    assert len(verdicts) == 5 * len(fixed) + 1


def test_the_transformer_has_1_3_billion_parameters():
    assert round(sum(map(math.prod, host.transformer_shapes())) / 1e9, 1) == 1.3


@pytest.mark.parametrize(
    "words, message",
    [
        (["adaq"], "bench cuda"),
        (["auto"], "bench cuda"),
        (["none,every=auto"], "a number"),
        (["--against", "/"], "not a checkout"),
    ],
)
def test_what_cannot_be_timed_on_the_host_is_refused(words, message):
    with pytest.raises(GraceError, match=message):
        run_suite("host", words)

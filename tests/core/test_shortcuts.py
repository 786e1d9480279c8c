"""What saves a pass over memory, or suits one processor, changes no bit of a result."""

import json
import platform
import sys
from pathlib import Path

import pytest
import torch
from core.test_released import RECORDED

from grace_dl.dist import grace_from_params
from grace_dl.kernels.host import Host
from support.launch import run
from support.threads import on_ranks

SPECS = ["efsignsgd", "onebit", "powersgd:2", "powersgd:5,memory=residual,beta=0.5", "topk:0.1", "threshold:1"]
SHAPES = [(70, 129), (33,), (40, 8, 3, 3), (64, 64), (20, 300)]


def gradients(rank, step):
    generator = torch.Generator().manual_seed(100 * rank + step)
    return [(str(index), torch.randn(shape, generator=generator)) for index, shape in enumerate(SHAPES)]


def train(spec, between_steps=lambda grace, step: None):
    def work(me):
        grace, results = me.make(spec), []
        for step in range(4):
            results += grace.step_all(gradients(me.rank, step))
            between_steps(grace, step)
        return results + [residual for _, residual in sorted(grace.memory.residuals.items())]

    return on_ranks(2, work)[0]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("spec", SPECS)
def test_fused_passes_give_what_separate_ones_do(spec, monkeypatch):
    fused, read_between = train(spec), train(spec, lambda grace, step: step == 1 and grace.state_dict())
    monkeypatch.setattr(Host, "takes_feeds", False)
    assert_same(fused, train(spec))
    assert_same(read_between, fused)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("spec", SPECS)
def test_spans_and_threads_change_nothing(spec, threads, monkeypatch):
    expected = train(spec)
    monkeypatch.setattr(Host, "span_values", 3000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_same(train(spec), expected)


@pytest.mark.parametrize("spec", SPECS[:3])
def test_a_residual_that_a_script_keeps_stays_true(spec):
    def work(me):
        grace = me.make(spec)
        grace.step_all(gradients(me.rank, 0))
        kept = grace.memory.residuals["0"]
        grace.step_all(gradients(me.rank, 1))
        assert_same(kept.clone(), grace.memory.residuals["0"])

    on_ranks(2, work)


@pytest.mark.filterwarnings("ignore:The memory that was replaced")
@pytest.mark.parametrize("spec", SPECS[:3])
def test_a_memory_that_is_put_aside_keeps_its_residuals(spec):
    def work(me):
        grace, twin = me.make(spec), me.make(spec)
        for each in (grace, twin):
            each.step_all(gradients(me.rank, 0))
        put_aside, grace.memory = grace.memory, grace_from_params(spec).memory
        grace.step_all(gradients(me.rank, 1))
        assert_same(dict(put_aside.residuals), dict(twin.memory.residuals))

    on_ranks(2, work)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("processor", "features", "specs"),
    [("haswell", "+avx,+avx2", ["threshold:0.03", "u8bit"]), ("x86-64", "", ["threshold:0.03"])],
)
def test_older_processors_give_the_same_bits(processor, features, specs):
    script = f"import json; from released import digests; print(json.dumps([digests(spec) for spec in {specs}]))"
    variables = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    found = run([sys.executable, "-c", script], env=variables, cwd=Path(__file__).parent)
    assert json.loads(found.stdout) == [RECORDED[spec] for spec in specs]

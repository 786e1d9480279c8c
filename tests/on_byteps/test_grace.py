"""Grace objects on BytePS: every method against Horovod, and the optimizer against one process."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from grace_dl.methods.catalogue import CODECS
from support import torch_contract, torch_loops, torch_scenarios
from support.byteps_cluster import cluster
from support.launch import ROOT, horovodrun, run_cases

HERE = Path(__file__).parent
#: Three ranks' sums may be added in another order. Gathers are decoded in rank order, so the rest must be equal.
ROUNDING = {"none": 1e-6, "randomk": 1e-6, "fp16": 2e-3, "bf16": 2e-2, "powersgd": 1e-4}


@pytest.fixture(scope="module")
def on_byteps():
    return run_cases(lambda command: cluster(3, command, servers=2), HERE / "methods_worker.py", "byteps")


@pytest.fixture(scope="module")
def on_horovod():
    return run_cases(lambda command: horovodrun(3, command), HERE / "methods_worker.py", "horovod")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("working")
    return run_cases(lambda command: cluster(2, command, cwd=folder), HERE / "optimizer_worker.py")


@pytest.mark.parametrize("case", [*CODECS, "broadcast", "nothing to send", "above the partition size"])
def test_every_method_gives_what_it_gives_on_horovod(on_byteps, on_horovod, case):
    first, *others = on_byteps[case]
    assert np.isfinite(first).all() and first.any() == (case != "nothing to send")
    for other in others:
        np.testing.assert_array_equal(other, first)
    np.testing.assert_allclose(first, on_horovod[case][0], rtol=0, atol=ROUNDING.get(case, 0))


@pytest.mark.parametrize(
    "scenario", [*(each.__name__ for each in torch_scenarios.ON_EVERY_UPSTREAM), "sparse_gradients_as_dense"]
)
def test_the_workers_end_where_one_process_does(job, scenario):
    (first, expected), (second, _) = job[scenario]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, expected, rtol=0, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("name", torch_loops.NAMES)
def test_a_loop_ends_as_it_does_unwrapped(job, name):
    torch_loops.check(name, job[name])


@pytest.mark.parametrize("check", torch_contract.CHECKS)
def test_the_wrapped_optimizer_keeps_its_contract(job, check):
    assert len(job[check.__name__]) == 2


def test_a_string_an_object_and_two_methods_all_average_as_stock_does(job):
    for arguments, stock, forms in job["forms_of_call"]:
        assert arguments == ["optimizer", "grace", "named_parameters", "backward_passes_per_step"]
        np.testing.assert_allclose(forms, [stock] * 3, rtol=0, atol=1e-6, equal_nan=False)


def test_an_object_finds_byteps_by_itself(job):
    assert job["step_without_an_optimizer"] == [[0.5] * 3] * 2


def test_a_bfloat16_model_is_broadcast_and_trains(job):
    exact, weights, loss_ratios = zip(*job["bfloat16_model"])
    np.testing.assert_array_equal(*weights)
    assert all(exact) and loss_ratios[0] < 0.7


def test_both_workers_skip_the_step_that_overflowed_on_one(job):
    np.testing.assert_array_equal(*job["overflow_on_one_rank"])
    first, skipped, next_step = job["overflow_on_one_rank"][0]
    assert np.array_equal(skipped, first) and np.isfinite(next_step).all() and not np.array_equal(next_step, first)


def test_stats_agree_with_what_ps_lite_sends(job):
    for counts in job["counted_bytes"]:
        for spec, (stated, on_the_wire) in counts.items():
            assert 0 < on_the_wire - stated < 4 * 1000, spec
        assert counts["topk:0.01"][1] < counts["none"][1] / 40


def test_what_cannot_work_with_grace_is_refused_by_name(job):
    for named, message in job["refusals"][0].items():
        assert message.startswith("SettingsError") and named in message, message


def test_workers_that_disagree_all_get_an_error(job):
    for message in job["disagreement"]:
        assert message.startswith("DisagreementError") and "topk" in message, message


def test_the_example_learns_and_sends_less():
    output = cluster(2, [sys.executable, ROOT / "examples" / "byteps_torch.py"]).stdout
    accuracy, share = map(float, re.search(r"accuracy ([\d.]+)%, sending ([\d.]+)%", output).groups())
    assert accuracy > 88 and share < 5

"""Horovod 0.18.2 with torch 1.4, on two ranks."""

from pathlib import Path

import numpy as np
import pytest

from grace_dl.methods.catalogue import CODECS
from support import torch_contract, torch_loops, torch_scenarios
from support.launch import BIN, horovodrun, run, run_cases, stack_python

HERE = Path(__file__).parent


def on_two_ranks(command):
    return horovodrun(2, command, timeout=900)


@pytest.fixture(scope="module")
def job():
    return run_cases(on_two_ranks, HERE / "torch_worker.py")


@pytest.fixture(scope="module")
def today():
    return run_cases(on_two_ranks, HERE / "methods_worker.py", python=stack_python("torch"))


@pytest.mark.parametrize("method", [*CODECS, "broadcast"])
def test_a_method_gives_what_it_gives_on_todays_stack(job, today, method):
    (means, sent), (other_ranks_means, _) = job[method]
    expected, sent_today = today[method][0]
    assert means == other_ranks_means and sent == sent_today
    means, expected = (np.frombuffer(values, np.float32) for values in (means, expected))
    assert means.any()
    np.testing.assert_allclose(means, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("scenario", [*torch_scenarios.ON_EVERY_UPSTREAM, torch_scenarios.sparse_gradients_as_dense])
def test_ranks_end_where_one_process_does(job, scenario):
    (first, expected), (second, _) = job[scenario.__name__]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, expected, rtol=0, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("name", torch_loops.NAMES)
def test_a_loop_ends_as_it_does_unwrapped(job, name):
    torch_loops.check(name, job[name])


@pytest.mark.parametrize("check", torch_contract.CHECKS)
def test_the_wrapped_optimizer_keeps_its_contract(job, check):
    assert len(job[check.__name__]) == 2


def test_stock_and_grace_calls_agree(job):
    first, second = job["calls"]
    for weights in first + second:
        np.testing.assert_allclose(weights, first[0], rtol=0, atol=1e-6, equal_nan=False)


def test_what_cannot_work_is_refused_by_name(job):
    compression, alltoall, every = job["refusals"][0]
    assert "compression" in compression and "alltoall" in alltoall and "every" in every


def test_the_ddp_front_end_names_the_torch_that_it_needs():
    outcome = run([BIN / "python", "-c", "import grace_dl.dist"], check=False)
    assert "GraceError: grace_dl.dist needs torch 1.13 or later" in outcome.stdout


def test_doctor_finds_both_plugins_patched():
    assert run([BIN / "grace-dl", "doctor"]).stdout.count("patched, and loads") == 2


def test_a_wait_leaves_the_interpreter_to_other_threads(job):
    assert job["threads"] == [0.5, 0.5]

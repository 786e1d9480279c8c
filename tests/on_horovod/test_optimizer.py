"""horovod.torch.DistributedOptimizer on the really patched build, against one process computing the same steps."""

import functools
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from support import torch_contract, torch_loops, torch_scenarios
from support.launch import ROOT, horovodrun, run_cases

COMPARED = [scenario.__name__ for scenario in torch_scenarios.ON_EVERY_UPSTREAM] + [
    "sparse_gradients",
    "sparse_as_dense",
    "summed",
    "closure",
    "gradients_kept_between_steps",
    "state_broadcast_and_loaded_on_one_rank",
]


@functools.lru_cache(maxsize=None)
def launch(ranks):
    return run_cases(lambda command: horovodrun(ranks, command), Path(__file__).with_name("optimizer_worker.py"), ranks)


@pytest.fixture(params=[2, 3])
def job(request):
    return launch(request.param)


def assert_identical(by_rank):
    for weights in by_rank:
        assert np.isfinite(weights).all()
        np.testing.assert_array_equal(weights, by_rank[0])


def assert_close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("scenario", COMPARED)
def test_ranks_end_where_one_process_does(job, scenario):
    results, expected = zip(*job[scenario])
    assert_identical(results)
    assert_close(results[0], expected[0])


@pytest.mark.parametrize("name", torch_loops.NAMES)
def test_a_loop_ends_as_it_does_unwrapped(name):
    torch_loops.check(name, launch(2)[name])


@pytest.mark.parametrize("check", torch_contract.CHECKS)
def test_the_wrapped_optimizer_keeps_its_contract(check):
    assert len(launch(2)[check.__name__]) == 2


def test_every_form_of_call_averages(job):
    for by_form, expected in job["calls"]:
        for form, weights in by_form.items():
            assert_close(weights, expected, 1e-4 if "fp16" in form else 1e-6)
        assert not np.array_equal(by_form["stock with fp16"], by_form["stock"])


def test_grace_is_the_second_argument(job):
    assert job["signature"][0] == ["optimizer", "grace", "named_parameters", "backward_passes_per_step"]


def test_an_object_with_two_methods_is_enough(job):
    names = ["0.weight", "0.bias", "2.weight", "2.bias"]
    for kept, during_backward, during_step in job["minimal_object"]:
        assert kept
        assert sorted(during_backward) == [("send", name) for name in sorted(names)]
        assert during_step == [("receive", name) for name in names]


def test_sends_overlap_backward_from_the_second_step(job):
    assert job["sends_overlap_backward"][0] == [0, 8, 12]


def test_a_step_has_one_exchange_and_broadcasting_state_has_none(job):
    for before, after, gradient_bytes in job["one_exchange_a_step"]:
        assert (before["steps"], before["sent_bytes"]) == (0, 0)
        assert (after["steps"], after["dense_bytes"]) == (3, 3 * gradient_bytes)


def test_what_cannot_work_is_refused_by_name(job):
    for named, (kind, message) in job["refusals"][0].items():
        assert kind == "SettingsError" and named in message, (named, kind, message)


def test_it_works_without_grace_dl(job):
    weights, errors = zip(*job["without_grace_dl"])
    assert_identical(weights)
    assert errors[0][0] == "ValueError" and "not installed" in errors[0][1]


def test_misuse_is_reported(job):
    for (early_zero_grad, extra_backward), warnings in job["misuse"]:
        assert "before optimizer.step()" in early_zero_grad[1]
        assert "backward_passes_per_step" in extra_backward[1]
        assert len(warnings) == 1 and "before you clip" in warnings[0]


def test_optimizers_share_an_object_unless_names_clash(job):
    for weights, expected, clash in job["one_object_for_two_optimizers"]:
        assert_close(weights, expected)
        assert "its own grace object" in clash[1]


def test_a_replaced_optimizer_stops_sending(job):
    weights, steps = zip(*job["replaced_optimizer"])
    assert_identical(weights)
    assert steps[0] == torch_scenarios.STEPS


def test_a_layer_unfrozen_in_mid_step_stays_in_sync(job):
    for weights in zip(*job["unfrozen_in_mid_step"]):
        assert_identical(weights)


def test_a_layer_frozen_on_one_rank_is_an_error_on_all(job):
    assert {kind for kind, _ in job["ranks_train_different_parameters"]} == {"DisagreementError"}


def test_sparse_adam_moves_only_rows_that_were_used(job):
    used = {0, 1, 18, 19} | ({2, 17} if len(job["sparse_adam"]) == 3 else set())
    by_sparse_path, as_dense = zip(*job["sparse_adam"])
    for results in (by_sparse_path, as_dense):
        assert_identical([weights for weights, _ in results])
    assert set(by_sparse_path[0][1]) == used
    assert set() < set(as_dense[0][1]) <= used


@pytest.mark.parametrize("kind", ["bfloat16", "bfloat16 without grace", "float16"])
def test_half_precision_models_are_broadcast_and_train(job, kind):
    weights, exact, loss_ratios = zip(*(results[kind] for results in job["low_precision"]))
    assert_identical(weights)
    assert all(exact) and loss_ratios[0] < 0.7


def test_any_tensor_of_a_state_dict_can_be_broadcast(job):
    assert all(all(arrived) for arrived in job["broadcast_of_awkward_tensors"])


@pytest.mark.parametrize("style", ["synchronize", "plain"])
def test_every_rank_skips_the_step_that_overflowed_on_one(job, style):
    assert_identical([runs[style][0] for runs, _, _ in job["grad_scaler"]])
    for runs, two_steps, _ in job["grad_scaler"]:
        history, scale = runs[style]
        assert_close(history[1], two_steps)
        assert np.array_equal(history[2], history[1]) and not np.array_equal(history[3], history[2])
        assert scale == 512


def test_unscaling_before_the_exchange_is_an_error(job):
    assert all("before scaler.unscale_" in error[1] for _, _, error in job["grad_scaler"])


def test_the_wrapper_keeps_class_and_state_and_takes_a_scheduler(job):
    assert job["scheduler_and_earlier_state"][0] == (True, 0.25, 2)


def test_steady_steps_allocate_nothing_of_a_gradients_size(job):
    assert max(job["steady_allocations"]) < 0.25


def test_a_process_set_leaves_other_ranks_out():
    (first, expected), (outsider, _), (last, _) = launch(3)["process_set"]
    assert_identical([first, last])
    assert_close(first, expected)
    assert not np.allclose(outsider, first)
    for weights, expected in launch(3)["all_ranks_again"]:
        assert_close(weights, expected)


def test_the_example_learns_and_sends_less():
    output = horovodrun(2, [sys.executable, ROOT / "examples" / "horovod_torch.py", "--epochs", "5"]).stdout
    accuracy, share = map(float, re.search(r"accuracy ([\d.]+)%, sent ([\d.]+)%", output).groups())
    assert accuracy > 88 and share < 5

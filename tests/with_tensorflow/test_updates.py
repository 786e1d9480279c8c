"""Keras 3 with `every`, on two ranks of each upstream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from with_tensorflow.update_statement import KERNEL, STEPS, Job, first_kernel

ALL, EARLY, LATE = range(STEPS), range(3), range(3, STEPS)


def assert_close(actual, expected, way=""):
    for one, other in zip(actual, expected, strict=True):
        assert_allclose(one, other, atol=1e-5, equal_nan=False, err_msg=way)


def kernels(job):
    return [weights[KERNEL] for weights in job.ranks]


def test_every_way_of_training_follows_the_rule(outcomes):
    plain, after_broadcast = Job().train(ALL), Job().start_from(first_kernel(0)).train(ALL)
    for rank, results in enumerate(outcomes["updates_every_way"]):
        for way, weights in results.items():
            assert_close(weights, (after_broadcast if "callback" in way else plain).ranks[rank], way)


def test_overlap_and_outer_momentum(outcomes):
    assert_close(outcomes["updates_overlapped"], kernels(Job(overlap=True, outer_momentum=0.6).train(ALL)))


def test_shared_weights_and_settle(outcomes):
    job = Job().train(ALL)
    first, second = outcomes["updates_shared_and_settled"]
    assert_equal((first[1], first[3]), (second[1], second[3]))
    for before, shared, after, _, steps in (first, second):
        assert_equal(after, before)
        assert_close(shared, job.shared)
        assert steps == STEPS
    assert_close(first[3], job.settle().ranks[0])


def test_a_rank_that_overflows_skips_alone_and_stays_in_phase(outcomes):
    weights, scales = zip(*outcomes["updates_one_rank_overflows"])
    assert_close([each[KERNEL] for each in weights], kernels(Job().train(ALL, skipped=[(1, 3)])))
    assert scales == (4, 2)


def test_accumulated_batches_are_one_step(outcomes):
    for results in zip(*outcomes["updates_accumulated"]):
        assert_close(results, kernels(Job(accumulates=3).train(ALL)))


def test_ranks_that_accumulate_skip_an_overflow_together(outcomes):
    expected = kernels(Job(accumulates=3).train(step for step in ALL if step != 2))
    assert_close(outcomes["updates_accumulated_with_an_overflow"], expected)


def test_the_shared_weights_start_anew_from_loaded_or_broadcast_ones(outcomes):
    job = Job().train(EARLY).start_from(first_kernel(5)).train(LATE)
    for results, expected in zip(outcomes["updates_after_new_weights"], kernels(job)):
        for way, kernel in results.items():
            assert_close(kernel, expected, way)


@pytest.mark.parametrize("how", ["load_model", "load_weights", "tf.train.Checkpoint"])
def test_a_resume_with_a_round_in_flight_is_bit_identical(outcomes, how):
    for never_stopped, resumed in outcomes["updates_resume"]:
        assert_equal(resumed[how], never_stopped)


def test_ranks_go_on_together_from_the_file_of_rank_0(outcomes):
    results, other_rank = outcomes["updates_from_the_file_of_rank_0"]
    for who, (shared, _) in results.items():
        assert_equal(shared, other_rank[who][0])
        assert np.abs(shared - Job().train(ALL).shared).max() < np.abs(shared - first_kernel(0)).max()


def test_wrapping_again_with_the_same_object_goes_on(outcomes):
    for (weights, (_, message)), expected in zip(outcomes["updates_wrapped_again"], kernels(Job().train(ALL))):
        assert_close(weights[KERNEL], expected)
        assert "follows one optimizer" in message


def test_unfrozen_layers_join(outcomes):
    (frozen, unfrozen), other_rank = outcomes["updates_after_unfreezing"]
    assert_close(frozen + unfrozen, other_rank[0] + other_rank[1])
    assert all((before != after).any() for before, after in zip(frozen[::2], unfrozen[::2]))


def test_what_cannot_work_is_refused_by_name(outcomes):
    for refusals in outcomes["updates_refused"]:
        for name, failures in refusals.items():
            for kinds, message in failures:
                assert name in message and "ValueError" in kinds, message


def test_an_elastic_state_rolls_back_in_mid_round(launched):
    for first, again in launched("horovod")["updates_elastic_rollback"]:
        assert_equal(again, first)


def test_a_local_variable_stays_local(launched):
    (kernel, bias), (other_kernel, other_bias) = launched("horovod")["updates_local_variable"]
    assert_close(kernel, other_kernel)
    assert (bias != other_bias).all()

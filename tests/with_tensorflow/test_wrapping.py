"""A wrapped Keras optimizer stays the user's optimizer, on two ranks of each upstream."""

from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from support.known_gradients import STEPS, gradient


def test_weights_and_state_equal_those_of_the_unwrapped_optimizer(outcomes):
    for results in outcomes["wrapped_equals_unwrapped"]:
        assert len(results) == 7 * 2 * 2
        for label, (wrapped, unwrapped) in results.items():
            assert_array_equal(wrapped, unwrapped, err_msg=str(label))


def test_a_variable_that_the_user_gave_the_optimizer_stays_the_users(outcomes):
    for before, after in outcomes["shared_with_the_user"]:
        assert_array_equal(after, before)


def test_a_new_optimizer_serves_several_models_and_stays_usable(outcomes):
    for by_optimizer in outcomes["one_optimizer_for_two_models"]:
        for *results, expected in by_optimizer:
            assert_array_equal(results, [expected] * 3)


def test_only_the_last_or_outermost_wrapping_exchanges(outcomes):
    for results, steps in outcomes["wrapped_twice"]:
        assert_array_equal(results["twice"], results["once"])
        assert steps == [0, 4, 4]


def test_a_trained_model_exchanges_without_a_new_compile(outcomes):
    results, other_rank = outcomes["wrapped_after_fit"]
    assert_equal(results, other_rank)
    assert [updates for _, updates in results.values()] == [2 * STEPS] * 3


def test_what_would_be_ignored_or_lost_warns(outcomes):
    for by_words in outcomes["warnings_of_what_would_be_ignored"]:
        assert by_words["keeping"] == []
        for words in ("now lost", "has no effect", "taken as a name"):
            assert [words in message for message in by_words[words]] == [True]


def test_a_loaded_model_trains_on_and_can_be_saved_again(outcomes):
    for expected, results in outcomes["loaded_then_wrapped"]:
        assert_equal(results, {"stock": expected, "grace": expected})


def test_slots_that_wait_in_a_checkpoint_arrive(outcomes):
    for never_stopped, unwrapped, wrapped in outcomes["restored_then_wrapped"]:
        assert_array_equal([unwrapped, wrapped], [never_stopped] * 2)


def test_an_optimizer_that_is_built_for_other_variables_starts_anew(outcomes):
    for inherited, new in outcomes["wrapped_for_other_variables"]:
        assert_array_equal(inherited, new)


def test_a_registered_class_keeps_its_name_and_loads_as_itself(outcomes):
    assert outcomes["registered_class"] == [("Registered", True)] * 2


def test_all_ranks_skip_an_overflow_around_several_wrapped_optimizers(outcomes):
    assert outcomes["overflow_inside_several"] == [(2.0, True)] * 2


def test_the_second_argument_may_be_a_dict_or_off(outcomes):
    mean = (gradient((4, 8), 0, 0) + gradient((4, 8), 1, 0)) / 2
    for results, taped, failures in outcomes["second_argument"]:
        assert_equal(results["dict"], results["string"])
        assert all(steps == 1 and 8 <= (update != 0).sum() <= 16 for update, steps in results["dict"])
        assert all(steps is not None for off in ("empty", "off") for _, steps in results[off])
        dense = [update for off in ("None", "empty", "off") for update, _ in results[off]]
        assert_allclose(dense + taped, [mean] * 16, atol=1e-6)
        assert ["would lose its memory" in message for _, message in failures] == [True, True]


def test_what_is_no_optimizer_is_named(outcomes):
    for _, message in outcomes["no_optimizer"]:
        assert "Expected a Keras optimizer" in message


def test_backward_passes_count_as_iterations_and_start_the_average_at_the_weights(launched):
    assert_allclose(launched("horovod")["backward_passes_with_ema"], [(7, 7.5, 4)] * 2)

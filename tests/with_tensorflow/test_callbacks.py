"""The callbacks of Keras 3, on two ranks of each upstream."""

from numpy.testing import assert_allclose, assert_array_equal, assert_equal


def test_the_broadcast_comes_before_the_first_update(outcomes):
    for results in outcomes["broadcast_comes_first"]:
        assert len(results) == 4
        for label, (started_apart, started_alike) in results.items():
            assert_array_equal(started_apart, started_alike, err_msg=label)


def test_all_ranks_go_on_from_what_only_the_root_loaded(outcomes):
    for never_stopped, results in outcomes["broadcast_after_loading_on_the_root"]:
        assert_equal(results, dict.fromkeys(["load_model", "not built", "tf.train.Checkpoint"], never_stopped))


def test_ranks_that_no_broadcast_can_make_equal_all_raise(outcomes):
    parts = {"weights": "model's weights."}
    for failures in outcomes["broadcast_between_unlike_ranks"]:
        assert len(failures) == 6
        for label, (_, message) in failures.items():
            assert f"ranks [1] differ from rank 0 in the {parts.get(label, 'optimizer.')}" in message


def test_one_callback_broadcasts_each_model(outcomes):
    assert_array_equal(*outcomes["one_callback_for_two_models"])


def test_a_model_that_would_exchange_nothing_warns(outcomes):
    assert outcomes["broadcast_with_a_plain_optimizer"] == [1, 1]


def test_weights_that_cannot_be_built_ahead_are_broadcast_with_a_warning(outcomes):
    first, second = outcomes["broadcast_of_weights_that_come_late"]
    assert_equal(first, second)
    assert first[1] == 1


def test_the_broadcast_works_without_fit(outcomes):
    first, second = outcomes["broadcast_in_a_loop_of_ones_own"]
    assert_equal(first, second)
    before, roots, after = second
    assert (before == roots).all() and (after != before).any()


def test_other_callbacks_see_the_roots_rate_and_refuse_a_schedule(outcomes):
    for rates, (_, message) in outcomes["rate_callbacks"]:
        assert_allclose(rates, [0.1, 0.1, 0.05], rtol=1e-6)
        assert "comes from a schedule" in message


def test_local_layers_keep_their_weights_and_slots(launched):
    (shared, local, slots), (other_shared, other_local, other_slots) = launched("horovod")["local_layers"]
    assert_equal((shared, slots[:2]), (other_shared, other_slots[:2]))
    assert (local != other_local).any() and (slots[3] != other_slots[3]).all()
    assert slots[2].max() < 1e3 < other_slots[2].min()


def test_best_model_checkpoint_keeps_the_best_epoch(launched):
    for rank, ((best, last), saved) in enumerate(launched("horovod")["best_model_checkpoint"]):
        assert (best != last).any()
        assert_equal(saved, dict.fromkeys([f"best_model_rank{rank}.keras", "given.keras", "later.weights.h5"], best))

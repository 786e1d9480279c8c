import warnings

import pytest
import torch

from grace_dl import GraceError
from grace_dl.dist import grace_from_params
from support.threads import on_ranks


@pytest.mark.parametrize(
    "spec", ["", "off", None, " Off\r\n", '""', "'off'", False, "off,seed=1", {"compressor": "off"}]
)
def test_it_needs_no_transport(spec):
    grace = grace_from_params(spec)
    assert grace.is_off is True
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        grace.use_scaler(torch.amp.GradScaler("cpu"))
        assert grace.choice is grace.choose_again() is None
        for state in (grace.state_dict(), grace.gather_state_dict(), {}, None):
            grace.load_state_dict(state)
    assert grace.stats() == {"steps": 0, "dense_bytes": 0, "sent_bytes": 0}
    with pytest.raises(GraceError, match="not a grace checkpoint"):
        grace.load_state_dict({"weight": torch.ones(2)})


def test_its_steps_give_the_plain_mean():
    def work(me):
        grace, gradient = me.bind(grace_from_params("off")), torch.arange(6.0) + 2 * me.rank
        (together,) = grace.step_all([("b", gradient)])
        return grace.step(gradient, "a"), together, grace.receive_step(*grace.send_step(gradient, "c"))

    for means in on_ranks(2, work):
        assert all(torch.equal(mean, torch.arange(6.0) + 1) for mean in means)


def state_after_a_step(spec):
    def work(me):
        grace = me.bind(grace_from_params(spec))
        grace.step(torch.arange(10.0), "weight")
        return grace.gather_state_dict()

    return on_ranks(2, work)[0]


def test_it_warns_only_of_a_state_with_unsent_gradient():
    with pytest.warns(UserWarning, match="the saved run had not sent yet, such as that of 'weight'"):
        grace_from_params("off").load_state_dict(state_after_a_step("topk:0.1"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for spec in ("topk:1", "qsgd", "signum", "off"):
            grace_from_params("off").load_state_dict(state_after_a_step(spec))


@pytest.mark.parametrize("spec", ["topk:0.5", "auto"])
def test_a_run_that_was_off_resumes_with_compression(spec):
    def work(me):
        resumed, fresh = me.make(spec), me.make(spec)
        resumed.load_state_dict(grace_from_params("off").gather_state_dict())
        return [grace.step(torch.arange(10.0), "weight") for grace in (resumed, fresh)]

    assert all(torch.equal(*results) for results in on_ranks(2, work))

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from grace_dl import GraceError
from grace_dl.transports.torch_distributed import _Staged
from support.gpus import FIRST, needs_gpu
from support.promises import exchange
from support.threads import on_ranks


def test_a_new_stream_waits_for_the_last_and_shares_its_memory(monkeypatch):
    from grace_dl.kernels.cuda import streams

    made, current = {1: mock.Mock(), 2: mock.Mock()}, 1
    monkeypatch.setattr(streams, "driver", SimpleNamespace(active=mock.Mock(get_current_stream=lambda index: current)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda place: made[current])
    order, early, late = streams.Streams(FIRST), mock.Mock(), mock.Mock()
    order.protect(early)
    for current in (1, 2, 2):  # noqa: B007
        order.follow()
    order.protect(late)
    current = 1
    order.follow()
    assert [made[1].mock_calls, made[2].mock_calls] == [[mock.call.wait_stream(made[other])] for other in (2, 1)]
    assert [early.mock_calls, late.mock_calls] == [[mock.call.record_stream(made[other])] for other in (2, 1)]


@needs_gpu
def test_each_gradient_may_come_late_on_a_stream_of_its_own():
    def work(me):
        grace, twin = me.make("topk:0.1"), me.make("topk:0.1")
        grace.register(me.gradients(0).items())
        for step in range(3):
            ready, sent = {name: each.to(FIRST) for name, each in me.gradients(step).items()}, {}
            for name, values in ready.items():
                with torch.cuda.stream(torch.cuda.Stream()):
                    torch.cuda._sleep(10**8)
                    sent[name] = grace.send_step(values.clone(), name)
            for name, expected in exchange(twin, me.gradients(step)).items():
                assert torch.equal(grace.receive_step(*sent[name]).cpu(), expected), name

    on_ranks(1, work)


def test_a_wait_on_nccl_ends_before_its_watchdog_would():
    unanswered = mock.Mock(is_completed=lambda: False)
    with mock.patch("torch.cuda.stream", contextlib.nullcontext):
        check = _Staged(SimpleNamespace(device="cpu"), 1.0, "check", lambda words: unanswered, np.zeros(4), [])
    assert not check.wait(0)
    with pytest.raises(GraceError, match="limit of 1 s.*init_process_group"):
        check.wait(1800)

"""Backward pauses for the ranks' check only on a link that has answered quickly."""

from grace_dl.dist import pause


def waits(monkeypatch, answers):
    """How long backward stands still in each step, if the check is answered after so many seconds."""
    now, decide, waited = [0.0], pause.Pause(), []
    monkeypatch.setattr(pause, "monotonic", lambda: now[0])

    def passes_within(seconds):
        waited.append(min(seconds, answer))
        now[0] += waited[-1]
        return answer <= seconds

    for answer in answers:
        assert decide(passes_within) == (waited[-1] == answer)
    return waited


def test_a_long_round_trip_soon_stops_holding_up_backward(monkeypatch):
    assert waits(monkeypatch, [0.04] * 8) == [0.04] * 5 + [0] * 3


def test_a_rank_that_is_often_late_on_a_near_link_is_still_waited_for(monkeypatch):
    assert waits(monkeypatch, [3, 0.001] + [0.03] * 8) == [0.05, 0.001] + [0.03] * 8

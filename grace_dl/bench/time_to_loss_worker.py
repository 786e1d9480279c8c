"""One rank of `grace-dl bench time-to-loss`."""

from __future__ import annotations

from grace_dl.bench import rounds
from grace_dl.bench.learner import Learner
from grace_dl.bench.outputs import Rows
from grace_dl.bench.round_timer import STEPS_A_TURN, RoundTimer, time_in_turns
from grace_dl.bench.training import join
from grace_dl.bench.turns import progress
from grace_dl.bench.workloads import WORKLOADS
from grace_dl.local_ranks import serve

_POINTS_A_REPORT = 5
_SECONDS_EACH = 10


def _enough_steps(name: str, timed_steps: int) -> int:
    """For the warm-up and all turns, each of which has an untimed round and may overshoot by another."""
    return (timed_steps // STEPS_A_TURN + 3) * (STEPS_A_TURN + 2 * rounds.steps_a_round(name))


def work(
    link: str, data: str, rates: dict[str, float], timed_steps: int, run_out: list[str], steps: int, goal: float
) -> Rows | None:
    """Every contender's step is timed first, which also compiles the kernels of those that then run out."""
    ranks, workload = join(), WORKLOADS["transformer"](data)
    label = ranks.report(f"transformer on {link}")
    if label:
        progress(f"{label}: warming up")
    timers = {
        name: RoundTimer(name, Learner(name, workload, rate, 0, _enough_steps(name, timed_steps)).step, timed_steps)
        for name, rate in rates.items()
    }
    rows = time_in_turns(timers, timed_steps, _SECONDS_EACH, label)
    for row in (row for row in rows if row["method"] in run_out):
        row["curve"] = []
        for step, seconds, loss in Learner(row["method"], workload, rates[row["method"]], 0, steps).curve():
            row["curve"].append((step, seconds, loss))
            if label and len(row["curve"]) % _POINTS_A_REPORT == 0:
                progress(f"{label}, {row['method']}: step {step}, {seconds:.0f} s, loss {loss:.3f} of {goal:.3f}")
            if loss <= goal:
                break
    return None if ranks.rank else rows


if __name__ == "__main__":
    serve(work)

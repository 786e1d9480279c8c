"""One rank of `grace-dl bench quality`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from grace_dl.bench import kept_runs
from grace_dl.bench.learner import Learner
from grace_dl.bench.outputs import Row, Rows
from grace_dl.bench.rate_search import Search, Wanted
from grace_dl.bench.training import join
from grace_dl.bench.turns import progress
from grace_dl.bench.workloads import WORKLOADS, Workload
from grace_dl.local_ranks import serve

_STEPS_A_REPORT = 500


def _train(setup: kept_runs.Setup, workload: Workload, wanted: Wanted) -> Row:
    label = join().report(f"{setup}, {wanted.method}, rate {wanted.rate:g}, seed {wanted.seed}")
    learner, curve = Learner(wanted.method, workload, wanted.rate, wanted.seed, setup.steps), []
    for step, _, loss in learner.curve():
        curve.append((step, loss))
        if label and step % _STEPS_A_REPORT == 0 and step < setup.steps:
            progress(f"{label}: step {step} of {setup.steps}, loss {loss:.3f}")
    run: Row = {**wanted._asdict(), **learner.finish(), "curve": curve}
    if label:
        progress(f"{label}: finished with loss {run['loss']:.4f}, accuracy {run['accuracy']:.2f}%")
    return run


def work(
    setup: list[Any], data: str, methods: list[str], seeds: int, fixed_rate: bool, runs: Rows, folder: str
) -> Rows | None:
    """All ranks see the same results, so they choose the same run next."""
    common = kept_runs.Setup(*setup)
    workload, search = WORKLOADS[common.workload](data), Search(common.workload, runs, seeds, fixed_rate)
    for wanted in iter(lambda: search.next_run(methods), None):
        runs.append(_train(common, workload, wanted))
        if not join().rank:
            kept_runs.keep(Path(folder), runs[-1])
    return None if join().rank else runs


if __name__ == "__main__":
    serve(work)

"""One rank of `grace-dl bench forecast`."""

from __future__ import annotations

import contextlib
import io
from functools import partial
from time import perf_counter

import torch
from torch import nn

import grace_dl.dist
import grace_dl.torch
from grace_dl.bench import links, rivals
from grace_dl.bench.models import MODELS, Model
from grace_dl.bench.outputs import Rows
from grace_dl.bench.round_timer import RoundTimer, time_in_turns
from grace_dl.bench.training import Training, join
from grace_dl.local_ranks import serve
from grace_dl.torch.forecast import DENSE

_SECONDS_FOR_EACH = 4


def _rows(link: str, name: str, model: Model, specs: list[str] | None, steps: int) -> Rows:
    ranks, on_horovod = join(), links.launcher() == "horovod"
    module, (inputs, labels) = model.build(), model.batch(torch.Generator().manual_seed(ranks.rank))
    optimizer, start = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9), perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        expected = (grace_dl.torch if on_horovod else grace_dl.dist).will_it_pay(
            module, lambda copy: nn.functional.cross_entropy(copy(inputs), labels), optimizer, specs
        )
    common = {"model": name, "link": link, "seconds_to_forecast": perf_counter() - start}
    dense = rivals.HOROVOD if on_horovod else rivals.DDP
    seconds = {dense if spec == DENSE else spec: each for spec, each in expected.seconds.items()}
    # It shows how much of a miss is the machine's own change of speed.
    seconds[rivals.PLAIN_MODEL] = expected.computing
    timers = {
        spec: RoundTimer(spec, partial(Training(spec, model.build).step, inputs, labels), steps) for spec in seconds
    }
    rows = time_in_turns(timers, steps, _SECONDS_FOR_EACH, ranks.report(f"{name} on {link}"))
    return [{**common, **row, "expected_ms": 1000 * seconds[row["method"]]} for row in rows]


def work(link: str, models: list[str], specs: list[str] | None, steps: int) -> Rows | None:
    rows = [row for name in models for row in _rows(link, name, MODELS[name], specs, steps)]
    return None if join().rank else rows


if __name__ == "__main__":
    serve(work)

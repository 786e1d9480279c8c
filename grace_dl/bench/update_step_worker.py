"""One rank of `grace-dl bench step`, for the specs that exchange updates."""

from __future__ import annotations

import torch

from grace_dl.bench.models import MODELS, Model
from grace_dl.bench.outputs import Row, Rows
from grace_dl.bench.round_timer import RoundTimer, time_in_turns
from grace_dl.bench.training import Training, join
from grace_dl.bench.turns import progress
from grace_dl.local_ranks import serve

_BATCHES = 16


class _Contender:
    def __init__(self, name: str, model: Model, steps: int) -> None:
        data = torch.Generator().manual_seed(join().rank)
        self._training, self._steps = Training(name, model.build), 0
        self._batches = [model.batch(data) for _ in range(_BATCHES)]
        self.timer = RoundTimer(name, self._step, steps)
        self._steps_before, self._sent_before = self._steps, self._training.sent_bytes()

    def _step(self) -> None:
        self._training.step(*self._batches[self._steps % _BATCHES])
        self._steps += 1

    def figures(self) -> Row:
        sent = (self._training.sent_bytes() - self._sent_before) // (self._steps - self._steps_before)
        return {"sent_bytes": sent or None, "same_weights": self._training.same_on_all_ranks()}


def work(link: str, models: list[str], names: list[str], steps: int, seconds: float) -> Rows | None:
    ranks, rows = join(), []
    for model in models:
        label = ranks.report(f"{model} on {link}, with updates")
        if label:
            progress(f"{label}: warming up")
        contenders = {name: _Contender(name, MODELS[model], steps) for name in names}
        for row in time_in_turns({name: each.timer for name, each in contenders.items()}, steps, seconds, label):
            rows.append({"model": model, "link": link, "ranks": ranks.size, **row})
            rows[-1].update(contenders[row["method"]].figures())
    return None if ranks.rank else rows


if __name__ == "__main__":
    serve(work)

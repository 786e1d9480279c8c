"""One rank of `grace-dl bench step`."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

import torch

from grace_dl.bench.models import MODELS, Model
from grace_dl.bench.training import Training, join
from grace_dl.bench.turns import progress, take_turns
from grace_dl.local_ranks import serve


class _Contender:
    def __init__(self, name: str, model: Model) -> None:
        self._training, self._model = Training(name, model.build), model
        self._data = torch.Generator().manual_seed(join().rank)
        self._training.warm_up(lambda: model.batch(self._data))
        self._busy: list[float] = []
        self._sent_before = self._training.sent_bytes()

    def __call__(self) -> float:
        batch, start = self._model.batch(self._data), time.process_time()
        elapsed = join().slowest(lambda: self._training.step(*batch))
        self._busy.append(1000 * (time.process_time() - start))
        return elapsed

    def figures(self, times: list[float]) -> dict[str, Any]:
        return {
            "method": self._training.name,
            "ms": median(times),
            "busy_ms": median(self._busy),
            "sent_bytes": (self._training.sent_bytes() - self._sent_before) // len(times) or None,
            "same_weights": self._training.same_on_all_ranks(),
            "times": times,
            **self._training.choice(),
        }


def work(link: str, models: list[str], names: list[str], steps: int, seconds: float) -> list[dict[str, Any]] | None:
    ranks, rows = join(), []
    for model in models:
        label = ranks.report(f"{model} on {link}")
        if label:
            progress(f"{label}: warming up")
        contenders = {name: _Contender(name, MODELS[model]) for name in names}
        for name, times in take_turns(contenders, steps, seconds=seconds, label=label).items():
            rows.append({"model": model, "link": link, "ranks": ranks.size, **contenders[name].figures(times)})
    return None if ranks.rank else rows


if __name__ == "__main__":
    serve(work)

"""One rank's training of a workload on DDP with any contender, under a warm-up and a cosine schedule."""

from __future__ import annotations

import contextlib
import math
from typing import Iterator

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import grace_dl.dist
from grace_dl.bench import rivals
from grace_dl.bench.training import as_ddp, hook_up_powersgd, join
from grace_dl.bench.workloads import Workload

_WARM_UP = 100
_STEPS_A_POINT = 50


def share_of_rate(step: int, steps: int) -> float:
    warm_up = min(_WARM_UP, math.ceil(steps / 10))
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / max(steps - warm_up, 1))) / 2


class _Dense:
    """Plain DDP. The others say how they differ from it."""

    def __init__(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        self._weights = list(ddp.parameters())
        self.bytes_of_weights = sum(weight.numel() * weight.element_size() for weight in self._weights)

    def after_step(self) -> None:
        pass

    def sent_bytes(self, steps: int) -> int:
        return steps * self.bytes_of_weights

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        yield

    def settle(self) -> None:
        pass


class _PowerSGD(_Dense):
    def __init__(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        super().__init__(ddp)
        self._state = hook_up_powersgd(ddp)

    def sent_bytes(self, steps: int) -> int:
        _, before, after = self._state.compression_stats()
        return super().sent_bytes(steps) - (before - after) * self._weights[0].element_size()


class _PostLocalSGD(_Dense):
    """It is local from the first step, since on a slow link a dense opening would take longer than all the rest."""

    def __init__(self, ddp: nn.parallel.DistributedDataParallel, period: int) -> None:
        super().__init__(ddp)
        state = post_localSGD_hook.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
        ddp.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        self._averager = PeriodicModelAverager(period, warmup_steps=period - 1)

    def after_step(self) -> None:
        self._averager.average_parameters(self._weights)

    def sent_bytes(self, steps: int) -> int:
        return super().sent_bytes(steps // self._averager.period)

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        own = nn.utils.parameters_to_vector(self._weights).detach()
        self.settle()
        yield
        nn.utils.vector_to_parameters(own, self._weights)

    def settle(self) -> None:
        mean = nn.utils.parameters_to_vector(self._weights).detach() / join().size
        torch.distributed.all_reduce(mean)
        nn.utils.vector_to_parameters(mean, self._weights)


class _Ours(_Dense):
    def __init__(self, ddp: nn.parallel.DistributedDataParallel, spec: str, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(ddp)
        self._grace = grace_dl.dist.enable(ddp, spec, optimizer=optimizer)

    def sent_bytes(self, steps: int) -> int:
        return self._grace.stats()["sent_bytes"]

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        with self._grace.shared_weights():
            yield

    def settle(self) -> None:
        self._grace.settle()


def _exchange(name: str, ddp: nn.parallel.DistributedDataParallel, optimizer: torch.optim.Optimizer) -> _Dense:
    if name == rivals.DDP:
        return _Dense(ddp)
    if name == rivals.TORCH_POWERSGD:
        return _PowerSGD(ddp)
    if name in rivals.POST_LOCAL:
        return _PostLocalSGD(ddp, rivals.POST_LOCAL[name])
    return _Ours(ddp, name, optimizer)


class Learner:
    """Contenders with the same seed start from the same weights, and see the same data."""

    def __init__(self, name: str, workload: Workload, rate: float, seed: int, steps: int) -> None:
        torch.manual_seed(seed)
        self._workload, self._model, self._batches = workload, workload.model(), workload.batches(steps)
        self._ddp, self._optimizer = as_ddp(self._model, name), workload.optimizer(self._model, rate)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, lambda step: share_of_rate(step, steps))
        self._exchange = _exchange(name, self._ddp, self._optimizer)
        self._steps, self._done = steps, 0

    def step(self) -> None:
        inputs, labels = next(self._batches)
        self._optimizer.zero_grad()
        nn.functional.cross_entropy(self._ddp(inputs), labels).backward()
        self._optimizer.step()
        self._exchange.after_step()
        self._schedule.step()
        self._done += 1

    def _to_next_point(self) -> None:
        for _ in range(min(_STEPS_A_POINT, self._steps - self._done)):
            self.step()

    def curve(self) -> Iterator[tuple[int, float, float]]:
        """Trains, and yields the steps, the seconds and the validation loss. The clock stops for validation."""
        seconds = 0.0
        while self._done < self._steps:
            seconds += join().slowest(self._to_next_point) / 1000
            with self._exchange.shared_weights():
                loss, _ = self._workload.validate(self._model, whole=False)
            yield self._done, seconds, loss

    def finish(self) -> dict[str, float]:
        """The bytes leave out the one exchange that makes the ranks' weights equal."""
        sent, dense = self._exchange.sent_bytes(self._done), self._done * self._exchange.bytes_of_weights
        self._exchange.settle()
        loss, accuracy = self._workload.validate(self._model, whole=True)
        return {"loss": loss, "accuracy": accuracy, "sent_bytes": sent, "dense_bytes": dense}

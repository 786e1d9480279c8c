"""One rank's training with any contender, on DDP or on Horovod, whichever launched it."""

from __future__ import annotations

import abc
import atexit
import contextlib
import inspect
import os
from functools import lru_cache
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook

import grace_dl.dist
from grace_dl.bench import links, rivals, rounds
from grace_dl.bench.turns import milliseconds
from grace_dl.dist import register_hook
from grace_dl.local_ranks import require

#: DDP regroups its buckets after the first step, and PyTorch's PowerSGD can start no earlier than the third.
_OPENING_STEPS = 2
_ONE_BUCKET_MB = 2**16


def opening_steps(name: str) -> int:
    """After these, every step or round does the same work."""
    return _OPENING_STEPS * (2 if name == rivals.TORCH_POWERSGD else 1)


def as_ddp(model: nn.Module, name: str) -> nn.parallel.DistributedDataParallel:
    options: dict[str, Any] = {"gradient_as_bucket_view": True}
    # The ranks share a seed, and a broadcast of the weights takes seconds on a slow link.
    if "init_sync" in inspect.signature(nn.parallel.DistributedDataParallel).parameters:
        options["init_sync"] = False
    # With several buckets that hook can hang on Gloo.
    if name == rivals.TORCH_POWERSGD:
        options["bucket_cap_mb"] = _ONE_BUCKET_MB
    return nn.parallel.DistributedDataParallel(model, **options)


def hook_up_powersgd(ddp: nn.parallel.DistributedDataParallel) -> powerSGD_hook.PowerSGDState:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=_OPENING_STEPS)
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return state


def hook_up(ddp: nn.parallel.DistributedDataParallel, name: str) -> Any:
    """Returns the grace object if the contender is ours."""
    if name == rivals.NOTHING:
        ddp.register_comm_hook(None, debugging_hooks.noop_hook)
    elif name == rivals.TORCH_FP16:
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name == rivals.TORCH_POWERSGD:
        hook_up_powersgd(ddp)
    return None if name in rivals.ALL else register_hook(ddp, name)


class Ranks(abc.ABC):
    rank: int
    size: int

    @abc.abstractmethod
    def gather(self, value: float) -> list[float]:
        """Every rank's value. It lines the ranks up too."""

    @abc.abstractmethod
    def distribute(self, name: str, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any, Any]:
        """The model to call, the optimizer to step, and the grace object if the contender is ours."""

    def slowest(self, work: Callable[[], object]) -> float:
        """All ranks start together. The ms that the last one needs."""
        self.gather(0)
        return max(self.gather(milliseconds(work)))

    def report(self, text: str) -> str | None:
        return None if self.rank else text


class _OnDDP(Ranks):
    def __init__(self) -> None:
        meeting = os.environ.get(links.MEETING_FILE)
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", f"file://{meeting}" if meeting else None, rank=self.rank, world_size=self.size)
        atexit.register(dist.destroy_process_group)

    def gather(self, value: float) -> list[float]:
        values = torch.zeros(self.size, dtype=torch.float64)
        values[self.rank] = value
        dist.all_reduce(values)
        return values.tolist()

    def distribute(self, name: str, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any, Any]:
        if name == rivals.PLAIN_MODEL:
            return model, optimizer, None
        ddp = as_ddp(model, name)
        if rounds.sends_updates(name):
            return ddp, optimizer, grace_dl.dist.enable(ddp, name, optimizer=optimizer)
        return ddp, optimizer, hook_up(ddp, name)


class _OnHorovod(Ranks):
    def __init__(self) -> None:
        require("horovod")
        import horovod.torch as hvd

        hvd.init()
        self._hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()

    def gather(self, value: float) -> list[float]:
        return self._hvd.allgather(torch.tensor([value], dtype=torch.float64), name="bench").tolist()

    def distribute(self, name: str, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any, Any]:
        if name in rivals.SILENT:
            return model, optimizer, None
        stock = {rivals.HOROVOD: {}, rivals.HOROVOD_FP16: {"compression": self._hvd.Compression.fp16}}
        options = stock.get(name, {"grace": name})
        optimizer = self._hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters(name), **options)
        return model, optimizer, getattr(optimizer, "grace", None)


@lru_cache(maxsize=None)
def join() -> Ranks:
    return _OnHorovod() if links.launcher() == "horovod" else _OnDDP()


class Training:
    """SGD with momentum. Contenders with the same seed start from the same weights."""

    def __init__(self, name: str, build: Callable[[], nn.Module], rate: float = 0.01, seed: int = 0) -> None:
        torch.manual_seed(seed)
        self.name, self.model = name, build()
        plain = torch.optim.SGD(self.model.parameters(), lr=rate, momentum=0.9)
        self._distributed, self._optimizer, self.grace = join().distribute(name, self.model, plain)

    def step(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        self._optimizer.zero_grad()
        nn.functional.cross_entropy(self._distributed(inputs), labels).backward()
        self._optimizer.step()

    def warm_up(self, batch: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Steps until every further step does the same work."""
        while self.is_choosing:
            self.step(*batch())
        for _ in range(opening_steps(self.name)):
            self.step(*batch())

    @property
    def is_choosing(self) -> bool:
        """Whether it is `auto`, and still measures. It would take a pause between steps for a part of the step."""
        return getattr(self.grace, "choice", True) is None

    def choice(self) -> dict[str, Any]:
        """For `auto`, what it chose, why, and after how many steps."""
        choice = getattr(self.grace, "choice", None)
        return {"choice": {"spec": choice.spec, "reason": choice.reason, "steps": choice.steps}} if choice else {}

    def sent_bytes(self) -> int:
        """Only ours count them."""
        return self.grace.stats()["sent_bytes"] if self.grace else 0

    @torch.no_grad()
    def same_on_all_ranks(self) -> bool:
        """False too if a weight is not finite."""
        with self.grace.shared_weights() if rounds.sends_updates(self.name) else contextlib.nullcontext():
            sums = join().gather(sum(float(parameter.abs().sum()) for parameter in self.model.parameters()))
        return max(sums) - min(sums) == 0

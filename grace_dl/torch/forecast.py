"""Will it pay? Times a copy of the user's model, each method's work on it, and the link, and adds them up."""

from __future__ import annotations

import copy
import math
import random
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import nn

from grace_dl.auto.communicator import Auto
from grace_dl.auto.link import Link, Meter
from grace_dl.compat.communicator import session_of
from grace_dl.compat.updates import exchange_of
from grace_dl.errors import SettingsError
from grace_dl.table import table
from grace_dl.torch.stand_in import StandIn
from grace_dl.torch.weights import TorchModel, local_part

DENSE = "off"
#: By what they cost in loss under AdamW, the least first.
SPECS = ("fp16", "topk:0.01,bits=2,every=1", "powersgd:4", "topk:0.03,bits=2,every=10,overlap=true")
#: A harsher method must beat a gentler one by this factor.
_WORTH_IT = 1.15
#: The seconds and the most repeats for a timing. A shared machine's speed wanders, and the step weighs most.
_FOR_THE_STEP, _FOR_A_METHOD = (15.0, 120), (1.5, 20)
_SECONDS_FOR_A_SUM = 0.2
#: DDP's, in which gradients leave during backward. Horovod's are of the same order.
_BUCKET_BYTES = 25 * 2**20
#: The ranks' check and PowerSGD's two sums. Buckets go through their rounds side by side.
_MOST_ROUNDS = 3


@dataclass(frozen=True)
class Forecast:
    """The result of `will_it_pay`, the same on all ranks. It prints as a table.

    Attributes:
        spec: The recommended spec, or "off" if compression will not pay.
        seconds: The expected time of a training step, for "off" and for each spec.
        computing: The time of a step without any communication, in seconds.
        link: The measured network: `rate` in bytes a second, and `latency` in seconds.
    """

    spec: str
    seconds: dict[str, float]
    computing: float
    link: Link

    def __str__(self) -> str:
        rows = [
            [spec if spec != DENSE else "off (dense)", f"{1000 * seconds:,.1f}", f"{self.seconds[DENSE] / seconds:.2f}"]
            for spec, seconds in self.seconds.items()
        ]
        advice = f'Use "{self.spec}".' if self.spec != DENSE else 'Compression will not pay here. Use "off".'
        return (
            f"The link carries {8e-6 * self.link.rate:,.0f} Mb/s, with a latency of {1000 * self.link.latency:.2g} ms. "
            f"A step that sends nothing takes {1000 * self.computing:,.1f} ms.\n\n"
            f"{table(['spec', 'expected ms a step', 'times as fast as dense'], rows)}\n\n{advice}"
        )


class _Work(NamedTuple):
    """Of one exchange."""

    seconds: float
    moved: Sequence[float]

    def on_the_wire(self, link: Link) -> float:
        """A single rank moves nothing, and its link has no rate."""
        return sum(self.moved) / link.rate if link.rate else 0.0


def forecast(
    grace_from_params: Callable[[Any], Any],
    model: nn.Module,
    loss: Callable[[nn.Module], torch.Tensor],
    optimizer: Any,
    specs: Sequence[str] | None,
    **options: Any,
) -> Forecast:
    takes_updates = hasattr(optimizer, "register_step_pre_hook")
    specs = [each for each in SPECS if takes_updates or "every" not in each] if specs is None else specs
    graces = {spec: grace_from_params(spec) for spec in ([specs] if isinstance(specs, str) else specs)}
    graces = {DENSE: grace_from_params("none"), **{spec: each for spec, each in graces.items() if not each.is_off}}
    _require_measurable(model, optimizer, graces)
    real = grace_from_params("none")
    real.bind(None, **options)
    with _random_state_kept(), torch.enable_grad():
        twin = _Twin(model, loss, optimizer, real)
        computing, backward = twin.time_steps()
        link = twin.meter.measure_link(twin.dense_bytes // 4, _SECONDS_FOR_A_SUM)
        seconds = {}
        for spec in list(graces):
            # Each takes its memory with it.
            grace = graces.pop(spec)
            if grace.exchanges_updates:
                seconds[spec] = _with_updates(grace.every, grace.overlap, twin.time_round(grace), computing, link)
            else:
                hidden = backward, math.ceil(twin.dense_bytes / _BUCKET_BYTES)
                seconds[spec] = computing + _with_gradients(twin.time_exchange(grace), link, *hidden)
    seconds = dict(zip(seconds, twin.slowest(list(seconds.values()))))
    best = next(spec for spec, each in seconds.items() if each <= _WORTH_IT * min(seconds.values()))
    found = Forecast(best, seconds, computing, link)
    if twin.transport.rank == 0:
        print(found, flush=True)
    return found


def _with_gradients(work: _Work, link: Link, backward: float, buckets: int) -> float:
    """All buckets but the last can travel during backward."""
    wire = work.on_the_wire(link)
    rounds = min(len(work.moved), _MOST_ROUNDS)
    return work.seconds + rounds * link.latency + wire - min(wire, backward) * (1 - 1 / buckets)


def _with_updates(every: int, overlap: bool, work: _Work, computing: float, link: Link) -> float:
    wire = 2 * link.latency + work.on_the_wire(link)
    return computing + (work.seconds + (max(0.0, wire - every * computing) if overlap else wire)) / every


def _require_measurable(model: nn.Module, optimizer: Any, graces: dict[str, Any]) -> None:
    if not (isinstance(model, nn.Module) and any(each.requires_grad for each in model.parameters())):
        raise SettingsError(
            "will_it_pay takes a module that has parameters to train, and then a function that returns the loss."
        )
    if any(local_part(each) is not each or hasattr(each, "_is_flat_param") for each in model.parameters()):
        raise SettingsError(
            "will_it_pay times a copy of the model, so it cannot take a sharded one. Call it before the model is "
            "sharded."
        )
    if any(type(each).__name__ == "UninitializedParameter" for each in model.parameters()):
        raise SettingsError("The model has parameters with no shape yet. Run one forward pass before will_it_pay.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise SettingsError(
            "An LBFGS step runs the model many times, so its time cannot be predicted. Leave the optimizer out."
        )
    if hasattr(optimizer, "synchronize") or not isinstance(optimizer, (torch.optim.Optimizer, type(None))):
        raise SettingsError("will_it_pay takes a plain torch optimizer. Call it before the optimizer is wrapped.")
    for spec, grace in graces.items():
        if grace.exchanges_updates and optimizer is None:
            raise SettingsError(f"{spec!r} exchanges an optimizer's updates. Pass the optimizer too.")
        if isinstance(grace, Auto) or getattr(grace, "every", None) == "auto":
            raise SettingsError(f"{spec!r} measures and chooses by itself. Give will_it_pay specs without auto.")


@contextmanager
def _random_state_kept() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)


@contextmanager
def _gradients_kept(tensors: list[torch.Tensor]) -> Iterator[None]:
    gradients = [each.grad for each in tensors]
    try:
        for tensor in tensors:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in zip(tensors, gradients):
            tensor.grad = gradient


class _Twin:
    """A copy of the model and its optimizer, which no hook of a wrapper sees. All ranks time it in step."""

    def __init__(self, model: Any, loss: Callable[[nn.Module], torch.Tensor], optimizer: Any, real: Any) -> None:
        wrapped = getattr(model, "_orig_mod", model)
        model = wrapped.module if isinstance(wrapped, nn.parallel.DistributedDataParallel) else model
        copies: dict[int, Any] = {}
        try:
            self._model, self._loss, self._framework = copy.deepcopy(model, copies), loss, real.framework
        except (RuntimeError, TypeError) as cause:
            raise SettingsError(
                f"will_it_pay times a copy of the model, and copy.deepcopy fails on it: {cause}"
            ) from cause
        self._optimizer = copy.deepcopy(optimizer, copies)
        for key, value in vars(optimizer).items() if optimizer else ():
            # An optimizer's copy lacks a subclass's attributes. A scheduler's `step` would step the original.
            if key not in vars(self._optimizer) and key != "step":
                setattr(self._optimizer, key, copy.deepcopy(value, copies))
        self._named = [(name, each) for name, each in self._model.named_parameters() if each.requires_grad]
        self.dense_bytes = sum(each.numel() * each.element_size() for _, each in self._named)
        self.transport = session_of(real).channel.transport
        self.meter = Meter(session_of(real), self._named[0][1])

    def slowest(self, seconds: Sequence[float]) -> list[float]:
        return list(map(max, zip(*self.meter.share(seconds))))

    def _timed(self, action: Callable[[], Any]) -> float:
        self._framework.wait(self._named[0][1])
        start = perf_counter()
        action()
        self._framework.wait(self._named[0][1])
        return perf_counter() - start

    def _medians(self, run: Callable[[], list[float]], budget: float, most: int) -> list[float]:
        """The first run compiles and allocates, so it does not count."""
        run()
        runs = [self.slowest(run())]
        runs += [self.slowest(run()) for _ in range(min(int(budget / sum(runs[0])), most) - 1)]
        return list(map(median, zip(*runs)))

    def time_steps(self) -> tuple[float, float]:
        """The seconds of a step, and of its backward pass."""

        def step() -> list[float]:
            self._model.zero_grad()
            losses: list[Any] = []
            forward = self._timed(lambda: losses.append(self._loss(self._model)))
            with _gradients_kept(self._leaves_outside(losses[0])):
                return [forward, self._timed(losses[0].backward), self._timed(self._step)]

        seconds = self._medians(step, *_FOR_THE_STEP)
        return sum(seconds), seconds[1]

    def _leaves_outside(self, loss: Any) -> list[torch.Tensor]:
        """The tensors beside the copy's that backward would give a gradient."""
        nodes, seen = [getattr(loss, "grad_fn", None)], set()
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [each for each, _ in node.next_functions]
        leaves = [node.variable for node in seen if hasattr(node, "variable")]
        own = {id(each) for _, each in self._named}
        if own.isdisjoint(map(id, leaves)) or loss.numel() != 1:
            raise SettingsError(
                "loss must compute one number with the model that it is given, which is a copy, and return it without "
                "calling backward(), as in `lambda model: model(inputs).square().mean()`."
            )
        return [each for each in leaves if id(each) not in own]

    def _step(self) -> None:
        if self._optimizer:
            self._optimizer.step()

    def _time_work(self, grace: Any, prepare: Callable[[], None], work: Callable[[], None]) -> _Work:
        stand_in = StandIn(self.transport)
        grace.bind(stand_in)

        def run() -> list[float]:
            prepare()
            stand_in.moved.clear()
            return [self._timed(work)]

        return _Work(self._medians(run, *_FOR_A_METHOD)[0], stand_in.moved)

    def time_exchange(self, grace: Any) -> _Work:
        named = [(name, each.grad) for name, each in self._named if each.grad is not None and not each.grad.is_sparse]
        buckets = [(name, torch.empty_like(gradient)) for name, gradient in named]
        grace.warmup_steps = 0
        grace.register(buckets)

        def exchange() -> None:
            for (_, gradient), (_, bucket) in zip(named, buckets):
                bucket.copy_(gradient)
            for sent in [grace.send_step(bucket, name) for name, bucket in reversed(buckets)]:
                grace.receive_step(*sent)

        return self._time_work(grace, lambda: None, exchange)

    def time_round(self, grace: Any) -> _Work:
        grace.every, grace.overlap, grace.warmup_steps = 1, False, 0
        exchange, followed = exchange_of(grace), TorchModel(self._framework, [self._optimizer], module=self._model)
        exchange.follow(followed)

        def step() -> None:
            exchange.before_step()
            self._step()

        work = self._time_work(grace, step, exchange.after_step)
        followed.remove_hooks()
        return work

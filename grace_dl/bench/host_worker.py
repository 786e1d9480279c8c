"""What `grace-dl bench host` times: DDP's hook, or a round of updates, with launches only counted.

Host tensors pass for a GPU's. No value is ever read or written, and so a model's memory stays virtual. It also runs
against other checkouts, so it imports at its top nothing that they may lack.
"""

from __future__ import annotations

import inspect
import json
import sys
from collections import Counter
from contextlib import suppress
from typing import Any, Callable
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from grace_dl.bench.local_work import Done
from grace_dl.bench.turns import milliseconds
from grace_dl.dist import grace_from_params, register_hook
from grace_dl.errors import SettingsError
from grace_dl.kernels import torch_arrays
from grace_dl.kernels.arrays import Array, place_of
from grace_dl.kernels.cuda import launcher
from grace_dl.methods.job import runs
from grace_dl.torch import tensors
from grace_dl.transports.base import Pending, Transport

_PLACE = torch.device("cpu", 0)
#: DDP's default of 25 MiB.
_VALUES_IN_A_BUCKET = 25 * 2**18
#: By then a step is recorded.
_WARM_UP_STEPS = 4
_counts: Counter[str] = Counter()


def _on_gpu(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    return torch_arrays.device_array(torch.empty(shape, dtype=dtype), _PLACE)


class _Absent(Transport):
    """One of many ranks. What the others would send lies in memory already."""

    name = "benchmark's transport"
    ordered, ragged = True, False
    has_broadcast = has_alltoall = True
    summable = Transport.summable | {"bfloat16"}
    rank = size = 0

    def __init__(self, size: int) -> None:
        self.size, self.scope = size, object()
        self._rooms: dict[str, Array] = {}
        self.names: set[str] = set()

    def reaches(self, place: Any) -> bool:
        return True

    def sum(self, name: str, buffer: Array) -> Pending:
        self.names.add(name)
        return Done(buffer)

    def broadcast(self, name: str, words: Array, root: int) -> Pending:
        return self.sum(name, words)

    def alltoall(self, name: str, words: Array) -> Pending:
        return self.sum(name, words)

    def gather(self, name: str, words: Array) -> Pending:
        if place_of(words) is None:
            return Done(np.tile(words, self.size))
        if name not in self._rooms:
            self._rooms[name] = _on_gpu((self.size * len(words),), torch.int32)
        return self.sum(name, self._rooms[name])


class _Bucket:
    """As DDP's `GradBucket`, which also makes its views anew for each caller."""

    def __init__(self, index: int, parameters: list[torch.Tensor], is_last: bool) -> None:
        self._sizes = [each.numel() for each in parameters]
        buffer = torch.empty(sum(self._sizes))
        self.index, self.is_last = lambda: index, lambda: is_last
        self.buffer, self.parameters = lambda: buffer, parameters.copy
        for gradient in self.gradients():
            if gradient.dim() == 1:
                gradient.fill_(1)  # The hook looks for a small gradient that is not zero.

    def gradients(self) -> list[torch.Tensor]:
        return [flat.view_as(each) for flat, each in zip(self.buffer().split(self._sizes), self.parameters())]


class _Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        pass


def _backward_of(spec: str, shapes: list[list[int]], transport: Transport) -> Callable[[], None]:
    module, wrapper = nn.ParameterList(torch.empty(shape) for shape in shapes), nn.parallel.DistributedDataParallel
    untouched: Any = {"init_sync": False} if "init_sync" in inspect.signature(wrapper).parameters else {}
    model = wrapper(module, **untouched)
    model._has_rebuilt_buckets = True
    with mock.patch.object(model, "register_comm_hook") as registered:
        register_hook(model, spec).bind(transport)
    (state, hook), parameters = registered.call_args[0], list(module)[::-1]
    cuts = runs([each.numel() for each in parameters], _VALUES_IN_A_BUCKET)
    buckets = [_Bucket(index, parameters[cut], cut == cuts[-1]) for index, cut in enumerate(cuts)]

    def backward(alive: Any = model) -> None:
        for bucket in buckets:
            hook(state, bucket)

    return backward


def _step_of(spec: str, shapes: list[list[int]], transport: Transport) -> Callable[[], None]:
    """The hooks around the step of an optimizer that itself does nothing."""
    from grace_dl.compat.updates import exchange_of
    from grace_dl.torch.updates import Follower
    from grace_dl.torch.weights import TorchModel

    grace: Any = grace_from_params(spec)
    grace.bind(transport)
    # Each of ResNet's convolutions has a BatchNorm, whose statistics a round averages too.
    norms = [nn.BatchNorm2d(shape[0], affine=False) for shape in shapes if len(shape) == 4]
    module = nn.ModuleList([nn.ParameterList(torch.empty(shape) for shape in shapes), *norms])
    optimizer = _Idle(module.parameters(), {})
    Follower(exchange_of(grace), TorchModel(grace.framework, [optimizer], module=module))
    # The first step would compare and copy all weights.
    with mock.patch("grace_dl.updates.alignment.checksum_of", lambda array: 0):
        with mock.patch("grace_dl.updates.state.widened", lambda array: _on_gpu(array.shape, torch.float32)):
            optimizer.step()

    def steps(alive: Any = module) -> None:
        for _ in range(grace.every):
            optimizer.step()

    return steps


def _measure(spec: str, shapes: list[list[int]], ranks: int, steps: int) -> dict[str, Any]:
    transport, times = _Absent(ranks), []
    try:
        grace_from_params(spec)
    except SettingsError:  # An older checkout lacks one of its settings.
        spec = spec.partition(",")[0]
    of_updates = getattr(grace_from_params(spec), "exchanges_updates", False)
    step = (_step_of if of_updates else _backward_of)(spec, shapes, transport)
    for _ in range(_WARM_UP_STEPS + steps):
        _counts.clear()
        times.append(milliseconds(step))
    buckets = len({name.split(".")[3 if of_updates else 1] for name in transport.names})
    counts = {name: _counts[name] for name in ("launches", "downloads")}
    return {"spec": spec, "ms": min(times[_WARM_UP_STEPS:]), "buckets": buckets, **counts}


def _launch(*arguments: Any) -> None:
    _counts["launches"] += 1


def _download(array: Array) -> np.ndarray:
    _counts["downloads"] += 1
    return np.zeros(array.shape, array.dtype)


def main() -> None:
    for owner, name, stand_in in [
        (tensors, "gpu_of", lambda tensor: _PLACE),
        (launcher, "start", _launch),
        (torch_arrays, "download", _download),
        (launcher.Launcher, "zeros", launcher.Launcher.empty),
    ]:
        setattr(owner, name, stand_in)
    with suppress(ImportError, AttributeError):  # An older checkout does not try its kernels first.
        for check in ("fault_of", "fault_of_updates"):
            mock.patch(f"grace_dl.engine.self_check.{check}", lambda *arguments: "").start()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(json.dumps([_measure(**case) for case in json.load(sys.stdin)]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

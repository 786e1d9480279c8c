"""The collectives of torch.distributed, on any process group."""

from __future__ import annotations

import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist

from grace_dl.errors import SettingsError, TransportError
from grace_dl.kernels.arrays import Array, place_of
from grace_dl.kernels.torch_arrays import device_array, tensor_of
from grace_dl.transports.base import Pending, Transport

#: Python handles Ctrl-C only between two calls into C.
_LONGEST_CALL_SECONDS = 0.5
#: Of a process group's time limit, at which NCCL's watchdog ends the process with no word of the cause.
_SHARE_OF_LIMIT = 0.9
_LEFT_BEHIND = "left behind"
#: Starts a collective on an output tensor and any inputs, and returns its `Work`.
Collective = Callable[..., Any]


class _Started(Pending):
    def __init__(self, name: str, collective: Collective, result: Array, inputs: Sequence[Array]) -> None:
        self._name, self._result = name, result
        self._work = self._call(collective, *self._tensors([result, *inputs]))

    def _tensors(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        return [tensor_of(array) for array in arrays]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except RuntimeError as failure:
            raise TransportError(f"torch.distributed failed in {self._name}: {failure}") from failure

    def done(self) -> bool:
        return self._work.is_completed()

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            # Whatever it raises other than running out of time, `result` raises again. Zero would mean for ever.
            with suppress(RuntimeError):
                self._work.wait(timedelta(seconds=min(max(seconds, 0.001), _LONGEST_CALL_SECONDS)))
                return True
            seconds = deadline - time.monotonic()
            if self.done() or seconds <= 0:
                return self.done()

    def result(self) -> Array:
        self._call(self._work.wait)
        return self._result


class _OnStream(_Started):
    """NCCL on a GPU's arrays. `result` makes the current stream wait, so the host need not."""

    def done(self) -> bool:
        return True

    def wait(self, seconds: float) -> bool:
        return True


class _Staged(_Started):
    """NCCL on the host's arrays. Their copies have a stream of their own, where they do not wait for backward."""

    def __init__(self, stream: Any, limit: float, *arguments: Any) -> None:
        self._stream, self._limit, self._deadline = stream, limit, time.monotonic() + _SHARE_OF_LIMIT * limit
        with torch.cuda.stream(stream):
            super().__init__(*arguments)

    def _tensors(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        self._copies = [tensor.to(self._stream.device, copy=True) for tensor in super()._tensors(arrays)]
        return self._copies

    def wait(self, seconds: float) -> bool:
        # NCCL takes a wait that runs out for a reason to abort, so this polls.
        seconds_left = self._deadline - time.monotonic()
        is_done = Pending.wait(self, min(seconds, seconds_left))
        if not is_done and seconds_left < seconds:
            raise TransportError(
                f"No answer from the other ranks in {self._name}, and NCCL is about to end this process at its limit "
                f"of {self._limit:g} s. One of them has stopped, or makes other calls than this one. If it is only "
                "slow, raise the `timeout` of init_process_group()."
            )
        return is_done

    def result(self) -> Array:
        with torch.cuda.stream(self._stream):
            tensor_of(super().result()).copy_(self._copies[0])
        return self._result


def _backends(group: Any) -> dict[str, str]:
    """By the type of device."""
    if not hasattr(dist, "get_backend_config"):  # Before torch 2.0.
        return dict.fromkeys(("cpu", "cuda"), dist.get_backend(group))
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def time_limit(group: Any, device: torch.device) -> timedelta:
    backend = group._get_backend(device) if hasattr(group, "_get_backend") else group
    return getattr(getattr(backend, "options", None), "_timeout", dist.distributed_c10d.default_pg_timeout)


class TorchDistributedTransport(Transport):
    name = "torch.distributed"
    ordered = has_broadcast = has_alltoall = True
    ragged = False
    # Older Gloo cannot sum bfloat16, which then travels as float32.
    summable = Transport.summable | ({"bfloat16"} if torch.__version__ >= "2.1" else set())

    def __init__(self, process_group: Any = None) -> None:
        if not dist.is_initialized():
            raise SettingsError(
                "torch.distributed has not been started. Call init_process_group() before the first step."
            )
        self._given_group = process_group
        self._backends = _backends(process_group)
        if not self._backends.keys() & {"cpu", "cuda"}:
            config = ",".join(map(":".join, self._backends.items()))
            raise SettingsError(
                "The process group carries neither CPU nor CUDA tensors, so it cannot carry payloads. Start it with "
                f"init_process_group('cpu:gloo,{config}')."
            )
        self._staging_stream: Any = None
        self.scope = object()
        self._receiving: dict[tuple[str, Any], Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A model that is copied or pickled may hold its grace object, and a process group can be neither."""
        group = self._given_group and _LEFT_BEHIND
        return {**vars(self), "_given_group": group, "_staging_stream": None, "_receiving": {}}

    @property
    def _group(self) -> Any:
        if self._given_group == _LEFT_BEHIND:
            raise SettingsError("This is a copy of a grace object, with no process group. Pass it to register_hook.")
        return self._given_group

    @property
    def line(self) -> Any:
        return self._group or dist.group.WORLD

    @property
    def rank(self) -> int:
        return dist.get_rank(self._group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self._group)

    def reaches(self, place: Any) -> bool:
        return self._backends.get(place.type) in ("nccl", "gloo")

    def _room(self, name: str, length: int, like: Array) -> Array:
        place = place_of(like)
        room = self._receiving.get((name, place))
        if room is None or len(room) < length:
            with torch.inference_mode(False):
                tensor = torch.empty(length, dtype=torch.int32, device=place or "cpu")
            room = self._receiving[name, place] = tensor.numpy() if place is None else device_array(tensor, place)
        return room if len(room) == length else room[:length]

    def _start(self, name: str, collective: Collective, result: Array, *inputs: Array, **options: Any) -> Pending:
        call = name, partial(collective, group=self._group, async_op=True, **options), result, inputs
        place = place_of(result)
        if place is not None:
            return (_OnStream if self._backends[place.type] == "nccl" else _Started)(*call)
        if self._backends.get("cpu", "nccl") != "nccl":
            return _Started(*call)
        self._staging_stream = self._staging_stream or torch.cuda.Stream()
        limit = time_limit(self.line, self._staging_stream.device)
        return _Staged(self._staging_stream, limit.total_seconds(), *call)

    def sum(self, name: str, buffer: Array) -> Pending:
        return self._start(name, dist.all_reduce, buffer)

    def gather(self, name: str, words: Array) -> Pending:
        return self._start(name, self._all_gather, self._room(name, len(words) * self.size, words), words)

    def _all_gather(self, output: torch.Tensor, words: torch.Tensor, **options: Any) -> Any:
        if self._backends[output.device.type] == "nccl":
            # Given a list, it would allocate a second buffer.
            return (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, words, **options)
        return dist.all_gather(list(output.chunk(self.size)), words, **options)

    def broadcast(self, name: str, words: Array, root: int) -> Pending:
        source = dist.get_global_rank(self._group, root) if self._group else root
        return self._start(name, dist.broadcast, words, src=source)

    def alltoall(self, name: str, words: Array) -> Pending:
        return self._start(name, dist.all_to_all_single, self._room(name, len(words), words), words)

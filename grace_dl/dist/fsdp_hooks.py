"""Takes the gradients of `fully_shard`'s modules through a grace object."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from grace_dl.compat.communicator import Communicator, session_of
from grace_dl.dist.autograd import after_backward
from grace_dl.errors import SettingsError
from grace_dl.torch.eager import eager
from grace_dl.torch.weights import local_part

Named = Sequence[tuple]


class Unit:
    """A module that FSDP reduces as one.

    The hooks are public, but they get a flat buffer, and only FSDP's private state says what lies in it. All that we
    read of that state is read here.
    """

    def __init__(self, module: Any, names: Mapping[int, str]) -> None:
        if not hasattr(module, "set_custom_reduce_scatter"):
            raise SettingsError(
                f"Compressing fully_shard needs torch 2.9 or later, and this is {torch.__version__}. Upgrade torch."
            )
        self.module, self._group = module, module._get_fsdp_state()._fsdp_param_group
        self.names = [names[id(each.sharded_param)] for each in self._group.fsdp_params] if self._group else []

    @property
    def parameters(self) -> Named:
        """In the buffer's order. Loading with `assign=True` replaces them."""
        return [(name, each.sharded_param) for name, each in zip(self.names, self._group.fsdp_params)]

    @property
    def reduce_scatter(self) -> Any:
        return self._group._reduce_scatter_comm

    @property
    def has_users_hook(self) -> bool:
        hook = self._group._all_reduce_hook
        return hook is not None and not isinstance(hook, _AllReduceHook)

    @property
    def requires_all_reduce(self) -> bool:
        return bool(self._group.all_reduce_grads)

    def hook_up(self, replicas: int, note: Callable[[Unit, torch.Tensor], None] | None) -> None:
        """Has `note` called with each reduce-scatter's result."""
        self.module.set_all_reduce_hook(_AllReduceHook(self._after_reduce_scatter, replicas, note))

    @eager
    def _after_reduce_scatter(self, replicas: int, note: Any, reduced: torch.Tensor) -> None:
        if self._group.gradient_divide_factor is not None:
            # On torch's own hybrid mesh that factor divides the sum over the replicas too, of which we take the mean.
            reduced.mul_(replicas)
        if note:
            note(self, reduced)

    def remove_hooks(self) -> None:
        if isinstance(self.reduce_scatter, ReduceScatter):
            self.module.set_custom_reduce_scatter(self.reduce_scatter.stock)
        if not self.has_users_hook:
            self.module.set_all_reduce_hook(None)


class _Averager:
    """Replaces tensors by the ranks' means. They share buckets for as long as their names stay the same."""

    def __init__(self, grace: Communicator) -> None:
        self._grace = grace
        self._names: list[str] = []

    def __call__(self, named: Named) -> None:
        grace, names = self._grace, [name for name, _ in named]
        if names != self._names:
            grace.register(named)
            self._names = names
        sent = [(tensor, grace.send_step(tensor, name)) for name, tensor in reversed(named)]
        for tensor, handles in sent:
            mean = grace.receive_step(*handles)
            if mean is not tensor:
                tensor.copy_(mean.reshape(tensor.shape))


class ReduceScatter:
    """For `set_custom_reduce_scatter`. Its input has a row for each rank, with that rank's padded chunks."""

    def __init__(self, grace: Communicator, unit: Unit) -> None:
        self._grace, self._unit, self._average = grace, unit, _Averager(grace)
        self.stock = unit.reduce_scatter
        self.allocate = self.stock.allocate

    @eager
    @torch.no_grad()
    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, op: Any, async_op: bool = False) -> Any:
        ranks, rank = group.size(), group.rank()
        named = [(name, each) for name, each in self._unit.parameters if each.requires_grad]
        widths = [-(-len(each) // ranks) * each.shape[1:].numel() for _, each in named]
        if sum(widths) != len(output_tensor):
            session_of(self._grace).warn_once(
                f"A parameter of the module that holds {named[0][0]!r} got no gradient, and FSDP does not say which. "
                "So that module's gradients go uncompressed. Freeze the parameter, or call "
                "set_reduce_scatter_unused_params(True) on the model."
            )
            return self.stock(output_tensor, input_tensor, group, op, async_op)
        padded = [chunks.contiguous() for chunks in input_tensor.view(ranks, -1).split(widths, 1)]
        self._average(
            [(name, own.view(-1)[: each.numel()].view(each.shape)) for (name, each), own in zip(named, padded)]
        )
        torch.cat([chunks[rank] for chunks in padded], out=output_tensor)
        if op != dist.ReduceOp.AVG:
            output_tensor.mul_(ranks if op == dist.ReduceOp.SUM else ranks * op.factor)
        return None


class _AllReduceHook(partial):
    """A class of its own, by which it is told from a user's."""


class Replicas:
    """Averages the shards' gradients across the replicas, once backward has ended."""

    def __init__(self, grace: Communicator, names: Sequence[str]) -> None:
        self._average, self._names = _Averager(grace), names
        #: The units that have reduced since the last exchange, each with the stream on which it has.
        self._reduced: dict[Unit, Any] = {}

    def note(self, unit: Unit, reduced: torch.Tensor) -> None:
        self._reduced[unit] = torch.cuda.current_stream(reduced.device) if reduced.is_cuda else None
        if unit.requires_all_reduce:
            after_backward(self._exchange, 0)

    @torch.no_grad()
    def _exchange(self) -> None:
        reduced, self._reduced = self._reduced, {}
        for stream in filter(None, set(reduced.values())):
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        gradients = {name: each.grad for unit in reduced for name, each in unit.parameters if each.grad is not None}
        if gradients:
            self._average([(name, local_part(gradients[name])) for name in self._names if name in gradients])

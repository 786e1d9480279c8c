"""Parameters that no rank has used. DDP leaves their `.grad` alone, so their exchange must leave no trace."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist

from grace_dl.dist.autograd import before_accumulating


class UnusedParameters:
    """Which they are is known only after backward. So whatever this rank has not used is sent, and may be undone.

    Make it before the first backward pass, or pass `watch=False`: a parameter then counts as used if it has a `.grad`.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], watch: bool) -> None:
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._device = parameters[0].device
        self._watched = {index for index, parameter in enumerate(parameters) if watch and parameter.requires_grad}
        self._used: set[int] = set()
        self._undo: dict[int, list[Callable[[], Any]]] = {}
        #: DDP holds a static graph to what the ranks used in its first step.
        self._is_final = False
        for index in self._watched:
            before_accumulating(parameters[index], partial(_note_use, self._used, index, parameters[index]))

    def before_sending(self, parameter: torch.Tensor, gradient: torch.Tensor, name: str, grace: Any) -> None:
        index = self._index[id(parameter)]
        if not self._is_final and index not in self._watched and parameter.grad is not None:
            self._used.add(index)
        if index not in self._used:
            # With gradient_as_bucket_view, `.grad` is the very memory that the result goes into.
            restore = gradient.zero_ if parameter.grad is None else partial(gradient.copy_, gradient.clone())
            self._undo[index] = [restore, *([grace.undo_for(name)] if hasattr(grace, "undo_for") else [])]

    def start_counting(self, group: Any) -> None:
        if not self._is_final:
            used = [index in self._used for index in range(len(self._index))]
            self._users = torch.tensor(used, dtype=torch.int32, device=self._device)
            self._counting: Any = dist.all_reduce(self._users, group=group, async_op=True)

    def undo_their_exchange(self, static_graph: bool) -> None:
        undo, self._undo, used = self._undo, {}, self._used
        if not self._is_final:
            self._counting.wait()
            self._used.clear()
            # On a GPU, reading the counts makes the host wait.
            counts = self._users.tolist() if undo or static_graph else []
            used = {index for index, users in enumerate(counts) if users}
        for index in undo.keys() - used:
            for restore in undo[index]:
                restore()
        if static_graph:
            self._is_final, self._used = True, used


def _note_use(used: set[int], index: int, parameter: torch.Tensor, gradients: tuple[Any]) -> None:
    # DDP's own rule. The gradient is None if the loss leaves out the output that the parameter leads to.
    if gradients[0] is not None or parameter.grad is not None:
        used.add(index)

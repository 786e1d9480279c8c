"""Calls from autograd into the hook."""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import Any, Callable

import torch

from grace_dl.torch.eager import eager


@eager
def _call(function: Callable[..., None], *arguments: Any) -> None:
    function(*arguments)


def before_accumulating(parameter: torch.Tensor, function: Callable[[Any], None]) -> None:
    """Calls `function((gradient,))` whenever a backward pass is about to add that, or None, to the parameter's `.grad`.

    The hook lies on the autograd node that DDP keeps alive, so a copy or a pickle of the parameter has none.
    """
    with torch.enable_grad():
        view: Any = parameter.expand_as(parameter)
    view.grad_fn.next_functions[0][0].register_prehook(partial(_call, function))


class _Calls(list):
    def run(self) -> None:
        calls, self[:] = sorted(self, key=lambda call: call[0]), []
        for _, function in calls:
            function()


def _pass_id_before_torch_2() -> int:
    """Only a running pass takes callbacks. A pass within another, as of a checkpoint, counts as the same."""
    try:
        torch.autograd.Variable._execution_engine.queue_callback(lambda: None)
    except RuntimeError:
        return -1
    return threading.get_ident()


#: Identifies the running backward pass, or returns -1 outside one.
_pass_id = getattr(torch._C, "_current_graph_task_id", _pass_id_before_torch_2)
#: Autograd owns the lists, so that they end with a backward pass that fails.
_by_pass: weakref.WeakValueDictionary[int, _Calls] = weakref.WeakValueDictionary()


def after_backward(function: Callable[[], None], turn: int) -> None:
    """Calls `function` when the running backward pass has computed all its gradients, after those of earlier turns."""
    calls = _by_pass.setdefault(_pass_id(), _Calls())
    calls.append((turn, function))
    torch.autograd.Variable._execution_engine.queue_callback(partial(_call, calls.run))


def is_in_backward() -> bool:
    return _pass_id() != -1

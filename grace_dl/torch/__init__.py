"""PyTorch on Horovod or BytePS, with GRACE's module paths: `compressor`, `memory`, `communicator` and `helper`.

**The wrapped optimizer.** The patched `DistributedOptimizer` returns an instance of a subclass of your optimizer's
class, which shares all its attributes with yours. The following also holds without compression.

- Your subclass, optimizer state and schedulers work as before, whether they were made before or after wrapping.
- Step hooks run once per step. A pre-hook sees the averaged gradient, except that it runs before a closure.
- The original optimizer sees the same groups and state, but its `step()` exchanges nothing.
- In `step(closure)`, an exchange follows each call of the closure. `LBFGS` gets the ranks' mean loss. For another
  optimizer that decides by the loss, average the loss in the closure.
- Under `torch.compile`, the graph breaks at the exchange, and the update is compiled.
- A deep copy or a pickle keeps the state, and refuses to step until you wrap it.
- A new wrapped optimizer for any of the same parameters replaces the old one's hooks. Give it `old.grace` to keep the
  residuals. To use the old one again, call its `zero_grad()` before `backward()`. From then on, both exchange what they
  find in `.grad`, and only in `step()` or `synchronize()`.
- `broadcast_optimizer_state` gives every rank the root's state and hyperparameters, without taking a step.

**Gradients.** They are sent during the backward pass, except in the first step, in a step where the trainable
parameters change, and after `model.to(...)`. A lasting change of dtype after the first step is an error, so wrap the
optimizer again.

- On Horovod, sparse gradients use its sparse all-gather, uncompressed, unless `sparse_as_dense` is set. If no rank uses
  the parameter in its first step, it is sent dense from then on, except under `SparseAdam`.
- Complex parameters are averaged uncompressed. bfloat16 and `channels_last` models work. Without compression, bfloat16
  is reduced as float32.
- A single rank still compresses, so that a local run behaves like the real one.
- Two optimizers can share a grace object only if their parameters' names differ.
- A step has one exchange, however often you call `synchronize()`. The next is due after `step()`, a backward pass,
  cleared or replaced gradients, or a change to the weights, so `torch.autograd.grad` and manual updates work. Changing
  `.grad` in place does not start a new step. In a loop that never calls `backward()`, a repeated `synchronize()` tells
  the two apart by comparing the ranks' gradients.

**An object of your own** works as `grace`, even without grace_dl installed, if it has two methods. `handles, ctx =
send_step(gradient, name)` is called when a local gradient is ready, in an order that may differ between ranks. `mean =
receive_step(handles, ctx)` is called in `synchronize()`, in the order of `named_parameters`. The optional
`bind("horovod", framework="torch")` and `register(named_parameters)` are called before the first send. An elastic state
neither broadcasts such an object nor rolls it back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Sequence

import torch
from torch import nn

from grace_dl.compat.front_end import FrontEnd, calls_of_grace_objects
from grace_dl.torch.forecast import Forecast, forecast
from grace_dl.torch.tensors import TorchOnUpstreams
from grace_dl.torch.untraced import keep_from_dynamo
from grace_dl.versions import warn_if_untested

warn_if_untested("torch", torch.__version__)
keep_from_dynamo(calls_of_grace_objects())

_front_end = FrontEnd(__name__, TorchOnUpstreams())
if TYPE_CHECKING:
    from grace_dl.torch._types import Communicator, Compressor, Memory
    from grace_dl.torch.helper import grace_from_params
else:
    Compressor, Memory, Communicator = _front_end.Compressor, _front_end.Memory, _front_end.Communicator
    grace_from_params = _front_end.grace_from_params


def will_it_pay(
    model: nn.Module,
    loss: Callable[[Any], torch.Tensor],
    optimizer: Any = None,
    specs: Sequence[str] | None = None,
) -> Forecast:
    """Predicts whether compression will speed up your training on Horovod or BytePS, and which spec to use.

    Call it on all ranks, after `init()` and before `DistributedOptimizer`. It works like `grace_dl.dist.will_it_pay`,
    which has the details and an example.

    Args:
        model: The model. It is copied, and does not change.
        loss: A function that takes the copy, runs it on one batch and returns the loss, without calling `backward()`.
        optimizer: The torch optimizer, not wrapped yet. Specs with `every` need it.
        specs: The specs to try, in your order of preference.

    Returns:
        The recommended spec and the expected times, the same on all ranks.

    Raises:
        SettingsError: Neither Horovod nor BytePS is running, or an argument is refused as by
            `grace_dl.dist.will_it_pay`.
    """
    return forecast(grace_from_params, model, loss, optimizer, specs)


__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params", "will_it_pay"]

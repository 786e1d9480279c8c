"""Registers the compression hook on a DistributedDataParallel model, or refuses a mode that allows no hook.

DDP compares a hook's annotations with real classes, so this module does not postpone them.

These options of DDP work with the hook:

- With `find_unused_parameters`, a parameter that only some ranks use counts as zero on the others. A parameter that no
  rank uses keeps its `.grad` and its residual. With `static_graph`, the same holds for the parameters that no rank used
  in the first step.
- With `skip_all_reduce_unused_params`, skipped buckets are not sent, and the others are sent after the backward pass.
- Under `join()`, a rank that has joined contributes zeros, plus what is left in its residuals. With
  `divide_by_initial_world_size=False`, gradients are sent after the backward pass.
- `gradient_as_bucket_view`, `batched_grad_copy`, DDP's bucket sizes and activation checkpointing do not change the
  result. Compression uses buckets of its own, whose size is `bucket_mb`.
- With `process_group` or `device_mesh`, the exchange runs among that group's ranks.
- Parameters in `delay_all_reduce_named_params` and ignored parameters are left to DDP. Sparse embeddings and complex
  parameters use PyTorch's all-reduce. None of these is compressed or counted in `stats()`.

A copy of the model, as made by `copy.deepcopy`, `AveragedModel` or `torch.save(model)`, has no hook and loads without
grace_dl. If the model holds its grace object, that is copied too, and works once you pass it to `register_hook`.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from grace_dl.compat.communicator import Communicator, session_of
from grace_dl.dist.hook import Hook
from grace_dl.errors import GraceError, SettingsError
from grace_dl.torch.eager import eager
from grace_dl.torch.updates import end_updates_of

if not hasattr(dist, "get_global_rank"):
    raise GraceError(
        f"grace_dl.dist needs torch 1.13 or later with torch.distributed, and this is {torch.__version__}. "
        "Upgrade it, or use grace_dl.torch on Horovod."
    )

_served: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@eager
def _run(hook: Hook, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return hook.take(bucket)


def refuse_unserved_modes(model: DistributedDataParallel, what: str) -> None:
    reasons = {
        "DDP's mixed_precision, which takes the model's only hook. Use torch.autocast": (
            getattr(model, "mixed_precision", None) is not None
        ),
        "apply_optimizer_in_backward, which takes the model's only hook. Call the optimizer's step()": (
            any(hasattr(parameter, "_in_backward_optimizers") for parameter in model.parameters())
        ),
        "optimize_ddp='python_reducer', which has no buckets and no futures. Leave that Dynamo setting as it is": (
            getattr(model, "_use_python_reducer", False)
        ),
        "delay_all_reduce_named_params when it names every parameter, since DDP then calls no hook. Name fewer": (
            getattr(model, "_delay_all_reduce_all_params", False)
        ),
    }
    for reason, applies in reasons.items():
        if applies:
            raise SettingsError(f"{what} cannot be combined with {reason}, or train without compression.")


def uncompiled(model: Any) -> Any:
    while not isinstance(model, DistributedDataParallel) and hasattr(model, "_orig_mod"):
        model = model._orig_mod
    return model


def is_served_by(model: Any, grace: Any) -> bool:
    return _served.get(uncompiled(model)) is grace


def attach(model: Any, grace: Any) -> Any:
    if getattr(grace, "exchanges_updates", False):
        raise SettingsError(
            "The setting every needs the optimizer, which register_hook lacks. Call enable(model, spec, optimizer)."
        )
    model = uncompiled(model)
    if not isinstance(model, DistributedDataParallel):
        raise SettingsError(
            f"register_hook takes a DistributedDataParallel model, not {type(model).__name__}. Wrap it first."
        )
    if getattr(grace, "is_off", False):
        return grace
    if isinstance(grace, type) or not (hasattr(grace, "step") or hasattr(grace, "send_step")):
        raise SettingsError(f"register_hook takes a grace object, or a string such as 'topk:0.01', not {grace!r}.")
    if any(other is grace and served.module is not model.module for served, other in _served.items()):
        raise SettingsError("This grace object is used by another model already. Give each model its own.")
    refuse_unserved_modes(model, "register_hook")
    end_updates_of(model)
    hook = Hook(model, grace)
    try:
        model.register_comm_hook(hook, _run)
    except RuntimeError as failure:
        raise SettingsError(
            "DDP takes one hook for each model, and refused this one. Turn compression on only once, and register no "
            f"other communication hook. DDP says: {failure}"
        ) from failure
    finally:
        # Only the Python reducer reads this list, but copies and pickles of the model would include it.
        if hasattr(model, "_comm_hooks"):
            model._comm_hooks = [each for each in model._comm_hooks if each[1] is not hook]
    _served[model] = grace
    if isinstance(grace, Communicator):
        session_of(grace).expect([pair for pair in model.module.named_parameters() if pair[1].requires_grad])
    return grace

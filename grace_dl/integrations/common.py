"""What the trainers have in common: turning compression on, the entries for their logs, and wrapping their calls."""

from __future__ import annotations

from functools import wraps
from typing import Any, Callable, NoReturn

from torch.nn.parallel import DistributedDataParallel

from grace_dl import dist
from grace_dl.compat.updates import exchange_of
from grace_dl.dist.registration import is_served_by, uncompiled
from grace_dl.errors import SettingsError
from grace_dl.torch.updates import allow_other_optimizers, follows


def refuse(set_up: str) -> NoReturn:
    raise SettingsError(
        f"grace_dl cannot compress under {set_up}. In a trainer it supports only DistributedDataParallel, so launch "
        "with that, or turn compression off. For fully_shard, call grace_dl.dist.enable in a loop of your own."
    )


def require_data_parallel(accelerator: Any) -> None:
    """Takes Accelerate's object, which Transformers has too."""
    kind, mesh = accelerator.distributed_type.value, getattr(accelerator, "parallelism_config", None)
    if kind != "NO" and not kind.startswith("MULTI_"):
        refuse({"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(kind, kind))
    if mesh is not None and mesh.total_size != mesh.dp_replicate_size:
        refuse("tensor, context or sequence parallelism")


def turn_on(grace: Any, model: Any, optimizers: list[Any], scaler: Any) -> None:
    if not isinstance(uncompiled(model), DistributedDataParallel):
        refuse(f"a {type(model).__name__} that is not wrapped in DistributedDataParallel")
    grace.use_scaler(scaler)
    optimizers = list(map(_innermost, optimizers))
    if not (is_served_by(model, grace) or (grace.exchanges_updates and follows(exchange_of(grace), optimizers))):
        dist.enable(model, grace, optimizers)


def end_training(grace: Any, model: Any) -> None:
    """The model may go on to a trainer without compression."""
    grace.settle()
    allow_other_optimizers(model)


def _innermost(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap it."""
    while type(optimizer).__module__.startswith(("accelerate.", "lightning.", "pytorch_lightning.")):
        optimizer = optimizer.optimizer
    return optimizer


def log_entries(grace: Any) -> dict[str, float]:
    """Of this rank, since training began."""
    stats = grace.stats()
    return {"grace_sent_bytes": stats["sent_bytes"], "grace_saved_bytes": stats["dense_bytes"] - stats["sent_bytes"]}


def wrap(owner: Any, method: str, around: Callable[..., Any]) -> None:
    """Has calls of one object's method go to `around`, with the original as its first argument."""
    original = getattr(owner, method)
    setattr(owner, method, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def use_shared_weights(grace: Any, owner: Any, *methods: str) -> None:
    def with_shared_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with grace.shared_weights():
            return original(*args, **kwargs)

    for method in methods:
        wrap(owner, method, with_shared_weights)

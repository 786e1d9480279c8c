"""Compression for a training loop on Accelerate."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Callable

import torch
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel

from grace_dl.dist import grace_for
from grace_dl.dist.registration import uncompiled
from grace_dl.errors import SettingsError
from grace_dl.integrations import common, resuming
from grace_dl.torch.weights import parameters_of

if TYPE_CHECKING:
    from grace_dl.dist._types import GraceObject


def enable(accelerator: Accelerator, model: torch.nn.Module, spec: Any = None, optimizer: Any = None) -> GraceObject:
    """Turns compression on for a model under Accelerate. On a single process it does nothing.

    Call it on all ranks, after `accelerator.prepare` and before `accelerator.load_state`.

    Args:
        accelerator: The accelerator. Its `save_state` and `load_state` then include every rank's compression state, and
            its `log` adds the bytes sent and saved.
        model: The model that `prepare` returned.
        spec: A spec such as "topk:0.01,bits=2,every=1", a dict of settings, or a grace object. With None, the spec is
            read from the environment variable `GRACE_DL`, and compression is off if that is unset.
        optimizer: For a spec with `every`: the optimizer, or a list of them. The default is the prepared optimizers
            that train the model.

    Returns:
        The grace object.

    Raises:
        SettingsError: The spec is invalid, the model has not been prepared, or the accelerator uses something other
            than DDP, such as DeepSpeed or FSDP.

    Examples:
        >>> from accelerate import Accelerator
        >>> from grace_dl.integrations.accelerate import enable
        >>> accelerator = Accelerator()
        >>> model = accelerator.prepare(torch.nn.Linear(4, 2))
        >>> enable(accelerator, model, "topk:0.01").is_off  # This is one process.
        True
    """
    grace = grace_for(spec)
    if grace.is_off:
        return grace
    common.require_data_parallel(accelerator)
    if accelerator.num_processes == 1:
        return grace_for("off")
    ddp, prepared = uncompiled(model), list(map(uncompiled, accelerator._models))
    if not isinstance(ddp, DistributedDataParallel):
        raise SettingsError("enable takes the model that accelerator.prepare() has returned. Call that first.")
    own = set(map(id, model.parameters()))
    found = [each for each in accelerator._optimizers if not own.isdisjoint(map(id, parameters_of(each)))]
    given = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
    common.turn_on(grace, model, found if optimizer is None else list(given), accelerator.scaler)
    index = next((index for index, each in enumerate(prepared) if each in (ddp, ddp.module)), 0)
    _Calls(grace, str(index or "")).wrap(accelerator)
    return grace


class _Calls:
    """What the accelerator's methods do in addition. `suffix` keeps a second model's files and log entries apart."""

    def __init__(self, grace: Any, suffix: str) -> None:
        self._grace, self._suffix = grace, suffix
        self._folder: Any = None

    def wrap(self, accelerator: Accelerator) -> None:
        accelerator.register_save_state_pre_hook(self._before_saving)
        accelerator.register_load_state_pre_hook(self._before_loading)
        common.use_shared_weights(self._grace, accelerator, "save_state", "save_model")
        for method in ("load_state", "get_state_dict", "log"):
            common.wrap(accelerator, method, getattr(self, method))

    def _before_saving(self, models: Any, weights: Any, folder: str) -> None:
        resuming.save(self._grace, folder, resuming.STEM + self._suffix)

    def _before_loading(self, models: Any, folder: str) -> None:
        self._folder = folder

    def load_state(self, load_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = load_state(*args, **kwargs)
        resuming.load(self._grace, self._folder, resuming.STEM + self._suffix)
        return result

    def get_state_dict(self, get_state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._grace.exchanges_updates:
            return get_state_dict(*args, **kwargs)
        with self._grace.shared_weights():
            # The model's memory is about to hold its own weights again. A deep copy keeps tied weights tied.
            return copy.deepcopy(get_state_dict(*args, **kwargs))

    def log(self, log: Callable[..., Any], values: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        entries = {key + self._suffix: value for key, value in common.log_entries(self._grace).items()}
        return log({**values, **entries}, *args, **kwargs)

"""Compression for Hugging Face's `Trainer` and its subclasses."""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from grace_dl.dist import grace_for
from grace_dl.errors import SettingsError
from grace_dl.integrations import common, resuming

if TYPE_CHECKING:
    from grace_dl.dist._types import GraceObject


def enable(trainer: Trainer, spec: Any = None) -> GraceObject:
    """Turns compression on for a Hugging Face `Trainer`. Call it on all ranks, before `trainer.train()`.

    Args:
        trainer: The trainer. On a single process it is left unchanged.
        spec: A spec such as "topk:0.01,bits=2,every=1", a dict of settings, or a grace object. With None, the spec is
            read from the environment variable `GRACE_DL`, and compression is off if that is unset.

    Returns:
        The grace object.

    Raises:
        SettingsError: The spec is invalid, compression is on for this trainer already, or the trainer uses something
            other than DDP, such as DeepSpeed or FSDP.

    Examples:
        >>> import tempfile, transformers
        >>> from grace_dl.integrations.transformers import enable
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     trainer = transformers.Trainer(torch.nn.Linear(4, 2), transformers.TrainingArguments(folder))
        >>> enable(trainer, "topk:0.01,bits=2,every=1").is_off  # This is one process.
        True
    """
    grace = grace_for(spec)
    if not isinstance(trainer, Trainer):
        raise SettingsError(f"enable takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if any(isinstance(each, _GraceCallback) for each in trainer.callback_handler.callbacks):
        raise SettingsError("Compression is on for this trainer already. For another spec, build a new trainer.")
    if grace.is_off:
        return grace
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        common.refuse("DeepSpeed" if trainer.is_deepspeed_enabled else "the trainer's FSDP")
    common.require_data_parallel(trainer.accelerator)
    if trainer.accelerator.num_processes == 1:
        return grace_for("off")
    callback = _GraceCallback(trainer, grace)
    trainer.add_callback(callback)
    common.use_shared_weights(grace, trainer, "evaluate", "predict", "save_model")
    for method in ("train", "save_model", "log"):
        common.wrap(trainer, method, getattr(callback, method))
    return grace


class _GraceCallback(TrainerCallback):
    """Callbacks see neither a checkpoint's folder nor a log before it is kept, so it also wraps three methods."""

    def __init__(self, trainer: Trainer, grace: Any) -> None:
        self._trainer, self._grace = weakref.proxy(trainer), grace
        self._model: Any = None
        self._resumed_from: Any = None

    def train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.model_wrapped is self._trainer.model:
            # An evaluate() before train() marks the model as prepared, and Accelerate would then not wrap it in DDP.
            vars(self._trainer.model).pop("_is_accelerate_prepared", None)
        is_latest = resume_from_checkpoint is True
        self._resumed_from = get_last_checkpoint(self._trainer.args.output_dir) if is_latest else resume_from_checkpoint
        if resume_from_checkpoint is None and not args:
            return train(**kwargs)
        return train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, save_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        folder = next(iter(args), kwargs.get("output_dir"))
        is_checkpoint = kwargs.get("_internal_call") and Path(folder or "").name.startswith(PREFIX_CHECKPOINT_DIR)
        if is_checkpoint and not self._trainer.args.save_only_model:
            resuming.save(self._grace, folder)
        return save_model(*args, **kwargs)

    def log(self, log: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        is_of_training = "loss" in logs or "train_loss" in logs
        logs.update(common.log_entries(self._grace) if is_of_training else {})
        return log(logs, *args, **kwargs)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if self._model not in (None, trainer.model):
            raise SettingsError(
                "The trainer has built a new model, as model_init does for each run, but a grace object serves one "
                "model. Build a new trainer for each run."
            )
        self._model = trainer.model
        common.turn_on(self._grace, trainer.model_wrapped, [trainer.optimizer], trainer.accelerator.scaler)
        if self._resumed_from:
            resuming.load(self._grace, self._resumed_from)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        common.end_training(self._grace, self._model)

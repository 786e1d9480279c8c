"""Compression for Lightning's `Trainer`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, XLAStrategy

from grace_dl.dist import grace_for, snapshots
from grace_dl.errors import SettingsError
from grace_dl.integrations import common, resuming
from grace_dl.torch.updates import leave_unscaling_to

if TYPE_CHECKING:
    from grace_dl.dist._types import GraceObject

_KEY = "grace_dl"
#: By name, since older releases lack the first.
_AVERAGING = {"WeightAveraging", "StochasticWeightAveraging"}


class GraceCallback(Callback):
    """A Lightning callback that turns compression on during `fit`. On a single process it does nothing.

    Args:
        spec: A spec such as "topk:0.01,bits=2,every=1", a dict of settings, or a grace object. With None, the spec is
            read from the environment variable `GRACE_DL`, and compression is off if that is unset.

    Attributes:
        grace: The grace object.

    Raises:
        SettingsError: The spec is invalid. `fit` raises it if the strategy is something other than DDP, such as
            DeepSpeed or FSDP, or if a spec with `every` meets a callback that averages weights (EMA or SWA).

    Examples:
        >>> import lightning
        >>> from grace_dl.integrations.lightning import GraceCallback
        >>> callback = GraceCallback("topk:0.01,bits=2,every=1")
        >>> trainer = lightning.Trainer(callbacks=[callback], logger=False)
        >>> callback.grace.every
        1
    """

    def __init__(self, spec: Any = None) -> None:
        self.grace: GraceObject = grace_for(spec)
        self._is_on = False
        self._module: LightningModule | None = None
        self._loaded: list[snapshots.Snapshot] = []
        self._validation = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy, self._loaded = trainer.strategy, []
        if stage != "fit" or self.grace.is_off:
            return
        is_served = isinstance(strategy, (DDPStrategy, SingleDeviceStrategy))
        if not is_served or isinstance(strategy, (DeepSpeedStrategy, XLAStrategy)):
            common.refuse(type(strategy).__name__)
        if self._module not in (None, pl_module):
            raise SettingsError("This GraceCallback was used with another module. Give each module its own.")
        self._is_on = trainer.world_size > 1
        for other in trainer.callbacks if self._is_on and self.grace.exchanges_updates else ():
            if {kind.__name__ for kind in type(other).__mro__} & _AVERAGING:
                raise SettingsError(
                    f"The setting every cannot be combined with {type(other).__name__}, which would average each "
                    "rank's own weights and leave the ranks with different models. Use a spec without every, or "
                    "remove that callback."
                )
        self.grace = self.grace if self._is_on else grace_for("off")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_KEY, [])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on:
            self._module, scaler = pl_module, getattr(trainer.precision_plugin, "scaler", None)
            common.turn_on(self.grace, trainer.strategy.model, trainer.optimizers, scaler)
            # A callback is not asked about a checkpoint of the weights alone.
            common.use_shared_weights(self.grace, trainer, "save_checkpoint")
            leave_unscaling_to(scaler, trainer.optimizers)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only by now has the optimizer's state been loaded."""
        loaded, self._loaded = self._loaded, []
        if self._is_on:
            resuming.resume(self.grace, loaded)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._is_on:
            pl_module.log_dict({key: float(value) for key, value in common.log_entries(self.grace).items()})

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.enter_context(self.grace.shared_weights())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._validation.close()
        # Another callback may now save, on this rank alone.
        self._is_on = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_on:
            checkpoint[_KEY] = self._loaded or snapshots.gather(self.grace)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on:
            common.end_training(self.grace, pl_module)

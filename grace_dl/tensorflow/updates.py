"""The exchange of updates for a Keras 3 optimizer, eagerly and in a graph.

- Each round averages the statistics of `BatchNormalization`, and other weights named `moving_*`, uncompressed. Other
  untrained weights take rank 0's values at the start and in `settle()`. Local variables are left alone.
- With gradient accumulation, `every` counts updates rather than batches.
- Under a `LossScaleOptimizer`, a rank that overflows skips its step alone, and the step still counts. With accumulation
  all ranks skip together, which costs one small all-reduce per batch.
- After `set_weights`, `load_weights` or a broadcast, the shared weights restart from the new weights. To notice this,
  wrapping extends `Layer.set_weights` and `Model.load_weights`.
- Any other change counts as that rank's update. Examples are `assign`, the average that `use_ema` leaves after `fit`,
  and a `tf.train.Checkpoint` without the optimizer. Call `broadcast_variables` to restart from such a change.
- A second optimizer that gets the same grace object takes it over, and the first then raises an error. Optimizers that
  train side by side need an object each.
- Keras shows an optimizer only the variables that it trains. The model's other variables are found through the garbage
  collector, so do not call `gc.freeze()` before the first step.

In a graph, each update runs two host callbacks, which take about 0.1 ms together on a CPU. A round copies the weights
that it changes once, and on a GPU it moves them to the host and back.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from grace_dl.errors import SettingsError
from grace_dl.framework import Framework
from grace_dl.tensorflow import callback
from grace_dl.tensorflow.keras_weights import Weights, plain
from grace_dl.updates.exchange import Exchange
from grace_dl.updates.model import Model, Tensors

#: Each lives as long as its exchange.
_models: weakref.WeakSet[KerasModel] = weakref.WeakSet()


class KerasModel(Model):
    def __init__(self, framework: Framework, exchange: Exchange) -> None:
        self.exchange = exchange
        self._framework = framework
        self._weights = Weights()
        self._tensors = Tensors({}, {}, {})
        self._optimizer: Any = None
        #: What the first step is about to build the optimizer for.
        self._offered: Sequence[Any] = ()
        self._seen: tuple[Any, Any] = (None, None)

    def attach(self, optimizer: Any) -> None:
        """A later optimizer takes over from the earlier one, as after `compile` with more layers unfrozen."""
        self._optimizer, self._offered = optimizer, ()
        vars(optimizer)["_local_step"] = functools.partial(self._step, weakref.ref(optimizer))

    @property
    def normalises(self) -> bool:  # type: ignore[override]
        optimizers = getattr(self._optimizer, "optimizers", [self._optimizer])
        return not all(isinstance(optimizer, keras.optimizers.SGD) for optimizer in optimizers)

    def tensors(self) -> Tensors:
        trained = getattr(self._optimizer, "_trainable_variables", ()) or self._offered
        local = getattr(self._optimizer, "_local_vars", ())
        if trained and not (trained is self._seen[0] and local is self._seen[1]):
            if not _same(trained, self._seen[0]) or local != self._seen[1]:
                found = self._weights.around(trained, [reference.deref() for reference in local])
                if list(map(list, found)) != list(map(list, self._tensors)):
                    self._tensors = found
            self._seen = (trained, local)
        return self._tensors

    def read(self, tensor: Any, on_host: bool) -> np.ndarray:
        return self._framework.to_array(tensor)

    def open(self, tensor: Any, on_host: bool) -> np.ndarray:
        # Tensors that were read from the variable, such as an elastic state's copy, share its memory.
        values = self.read(tensor, on_host)
        array = self._framework.empty(values.shape, values.dtype)
        np.copyto(array, values)
        return array

    def commit(self, array: Any, tensor: Any) -> None:
        tensor.assign(self._framework.to_tensor(array) if tensor.dtype.is_floating else array, read_value=False)

    def variables(self) -> list[Any]:
        return [variable for kind in self.tensors() for variable in kind.values()]

    def names_of(self, tensors: Iterable[Any]) -> list[str]:
        given = {id(plain(tensor)) for tensor in tensors}
        return [name for kind in self._tensors for name, variable in kind.items() if id(variable) in given]

    @contextmanager
    def _step(self, optimizer_reference: Callable[[], Any], variables: Sequence[Any]) -> Iterator[None]:
        optimizer = optimizer_reference()
        self._require_followed(optimizer)
        self._offered = variables
        batches = optimizer.gradient_accumulation_steps
        updates = (optimizer._iterations + 1) % batches == 0 if batches else None

        def before_step() -> None:
            # A graph may have been traced before the other optimizer came.
            self._require_followed(optimizer_reference())
            self.exchange.before_step()

        def run(call: Callable[[], None]) -> None:
            if tf.executing_eagerly():
                if updates is None or updates:
                    call()
            elif updates is None:
                callback.between_uses(call, self.variables())
            else:
                tf.cond(updates, lambda: callback.between_uses(call, self.variables()), lambda: None)

        run(before_step)
        yield
        run(self.exchange.after_step)

    def _require_followed(self, optimizer: Any) -> None:
        if optimizer is not self._optimizer:
            raise SettingsError(
                "With the setting every, a grace object follows one optimizer, and this one has been given to a newer "
                "one. Use the optimizer that DistributedOptimizer returned last, or give each optimizer its own grace "
                "object."
            )


def _same(variables: Sequence[Any], others: Sequence[Any] | None) -> bool:
    return others is not None and list(map(id, variables)) == list(map(id, others))


def follow(framework: Framework, exchange: Exchange, optimizer: Any) -> None:
    _notice_loading()
    model = next((each for each in _models if each.exchange is exchange), None)
    if model is None:
        model = KerasModel(framework, exchange)
        # While it has no tensors. A loaded optimizer is built and a new one is not, yet all ranks must register alike.
        exchange.follow(model)
        _models.add(model)
    model.attach(optimizer)


def _with_restart(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_restart(layer: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(layer, *args, **kwargs)
        for model in list(_models):
            model.exchange.weights_were_replaced(layer.weights)
        return result

    return load_and_restart


@functools.lru_cache(maxsize=None)
def _notice_loading() -> None:
    """Keras has no hook for this, and a load that went unseen would count as an update."""
    keras.Layer.set_weights = _with_restart(keras.Layer.set_weights)
    keras.Model.load_weights = _with_restart(keras.Model.load_weights)

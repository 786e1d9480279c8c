"""What a grace object does differently in TensorFlow: graphs, checkpoints, and GRACE's signatures there."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import executing_eagerly_outside_functions

from grace_dl.compat.communicator import NamedTensors
from grace_dl.compat.parts import defined_by_user
from grace_dl.engine import inputs
from grace_dl.engine.gather_state import gather_trees, tree_from_words, tree_to_words
from grace_dl.errors import CheckpointError, GraceError, SettingsError
from grace_dl.methods.settings import read_setting
from grace_dl.state import checkpoint
from grace_dl.state.resizing import state_for
from grace_dl.tensorflow import callback, saving

if TYPE_CHECKING:
    from grace_dl.compat.communicator import Communicator as _Checkpointed
else:
    _Checkpointed = tf.compat.v2.train.experimental.PythonState

_as_written = tf.autograph.experimental.do_not_convert
_NO_RANK = -1


class _LossScale:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def get_scale(self) -> float:
        optimizer = self._optimizer
        return float(optimizer.dynamic_scale.numpy() if optimizer.built else optimizer.initial_scale)


class TensorFlowSteps(_Checkpointed):
    """Goes in front of every communicator class."""

    #: What ranks that restored no checkpoint need from the one that this rank restored.
    _for_other_ranks: checkpoint.Tree = None
    _name_in_hand = ""

    @_as_written
    def step(self, tensor: Any, name: str | None = None) -> Any:
        """The ranks' mean, eagerly or in a graph. Waits for them, so all must call it in the same order."""
        if self.exchanges_updates:
            # It refuses, and should do so while the graph is built.
            return super().step(tensor, name or "")
        tensor = tf.convert_to_tensor(tensor)
        if tf.executing_eagerly():
            if name is None and self.keeps_state:
                raise SettingsError("This method keeps state for each tensor. Pass a name, the same in every step.")
            self._catch_up()
            return super().step(tensor, name or f"unnamed/{tensor.dtype.name}{tensor.shape.as_list()}")
        graph = tf.compat.v1.get_default_graph()
        name = name or f"{getattr(graph, 'name', 'graph')}/{graph.unique_name('grace')}"
        self._enter_graph([])
        return callback.on_host_in_turn(self, lambda values: [TensorFlowSteps.step(self, values[0], name)], tensor)

    @_as_written
    def step_all(self, named_tensors: NamedTensors) -> list[Any]:
        """`step` for many tensors at once. In a graph they share one host callback."""
        if self.exchanges_updates:
            return super().step_all(named_tensors)
        named = [(name, tf.convert_to_tensor(tensor)) for name, tensor in inputs.pairs_of(named_tensors)]
        if named and not tf.executing_eagerly():
            names, tensors = zip(*named)
            self._enter_graph(named)
            return callback.on_host(self, lambda values: TensorFlowSteps.step_all(self, zip(names, values)), tensors)
        if defined_by_user(self, TensorFlowSteps, ["step"]):
            return [self.step(tensor, name) for name, tensor in named]
        self._catch_up()
        return super().step_all(named)

    def send_receive(self, tensors: Sequence[Any], ctx: Any) -> Any:  # type: ignore[override]
        """Exchanges a payload, and returns the decompressed and aggregated result."""
        return super().send_receive(tensors, self._name_in_hand, ctx)

    def _send_receive(self, tensors: Sequence[Any], name: str, ctx: Any) -> Any:
        if not defined_by_user(self, TensorFlowSteps, ["send_receive"]):
            raise GraceError(f"{type(self).__name__} must define send_receive(tensors, ctx).")
        self._name_in_hand = name
        return self.send_receive(tensors, ctx)

    @_as_written
    def weights_were_replaced(self, tensors: Sequence[Any]) -> None:
        """For the patched broadcasts. One in a `tf.function` replaces the weights each time that it runs."""
        if self.exchanges_updates and executing_eagerly_outside_functions():
            tell = super().weights_were_replaced  # type: ignore[misc]
            callback.between_uses(lambda: tell(tensors), tensors)

    def use_scaler(self, scaler: Any) -> None:
        """Takes a Keras LossScaleOptimizer too, for a tape that is given scaled gradients."""
        if hasattr(scaler, "inner_optimizer"):
            unscales_first = getattr(scaler.inner_optimizer, "grace", None) is self
            scaler = None if unscales_first else _LossScale(scaler)
        super().use_scaler(scaler)

    def serialize(self) -> bytes:
        """`state_dict()` as TensorFlow's checkpoints hold it."""
        return tree_to_words(self.state_dict()).tobytes()

    def deserialize(self, string_value: bytes) -> None:
        try:
            state = tree_from_words(np.frombuffer(string_value, np.int32))
        except (GraceError, ValueError, LookupError) as damage:
            raise CheckpointError("The grace state in this checkpoint is damaged. Load another.") from damage
        other = checkpoint.other_method(self._read_store(), state)
        if other:
            # The state came along with the weights, which are as good under another method.
            warnings.warn(
                f"The checkpoint's grace state is from {other}, so it is skipped. To load it too, use the spec of the "
                "saved run.",
                stacklevel=2,
            )
            return
        self.load_state_dict(state)
        if not (self._grace_session.is_synced or self.exchanges_updates):
            self._for_other_ranks = state_for(state, _NO_RANK, state["world_size"])

    def keras_state(self) -> Any:
        """What an optimizer holds so that Keras saves and loads this object's state with it."""
        return saving.keras_state_class()(self)

    def _catch_up(self) -> None:
        """Scripts often restore on rank 0 alone and broadcast the variables, but the counters must agree too."""
        session = self._grace_session
        if not session.is_synced:
            name, timeout = f"{session.prefix()}.restored", read_setting("timeout", self.timeout)
            gathered = gather_trees(session.channel, name, lambda: self._for_other_ranks, "the first step", timeout)
            if any(gathered) and not session.ledger.loaded:
                checkpoint.apply(self._read_store(), next(filter(None, gathered)))
        session.is_synced, self._for_other_ranks = True, None

    def _enter_graph(self, named: list[tuple[str, Any]]) -> None:
        if executing_eagerly_outside_functions():
            return
        # A session may run two objects' callbacks in any order, so their collectives get their names now.
        self._grace_session.prefix()
        if named and all(tensor.shape.is_fully_defined() for _, tensor in named):
            self.register(named)
        if self.keeps_state:
            saving.add_to_savers(self)

"""Runs a grace object's exchange inside a graph, as one host callback."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from grace_dl.errors import SettingsError

#: Kept apart from the grace objects, which could not be copied or pickled with a lock inside.
_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()


def _refuse_xla() -> None:
    if GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise SettingsError(
            "A grace object cannot run under XLA. Pass jit_compile=False to model.compile(), or to the tf.function "
            "that exchanges the gradients. A function that only computes them may stay compiled."
        )


def on_host(grace: Any, exchange: Callable[[Sequence[Any]], list[Any]], tensors: Sequence[Any]) -> list[Any]:
    """Tensors like `tensors`, which `exchange` makes from their eager values each time that the graph runs."""
    _refuse_xla()
    lock = _locks.setdefault(grace, threading.Lock())

    def call(*values: Any) -> list[Any]:
        with lock:
            return exchange(values)

    with tf.device("/CPU:0"):
        results = tf.py_function(call, tensors, [tensor.dtype for tensor in tensors], name="grace")
    for result, tensor in zip(results, tensors):
        result.set_shape(tensor.shape)
    return results


def on_host_in_turn(grace: Any, exchange: Callable[[Sequence[Any]], list[Any]], tensor: Any) -> Any:
    """After this object's last such callback. They block, and a session would run them in any order on each rank."""
    graph = tf.compat.v1.get_default_graph()
    # A collection whose key is not a string is left out of saved graphs.
    last = graph.get_collection_ref((grace, id(graph), graph._get_control_flow_context()))
    with tf.control_dependencies(last):
        last[:] = on_host(grace, exchange, [tensor])
    return last[0]


def between_uses(call: Callable[[], None], variables: Sequence[Any]) -> None:
    """Runs `call`, which may read and assign `variables`, after their earlier uses and before their later ones."""
    if tf.executing_eagerly():
        call()
        return
    _refuse_xla()

    def fence() -> list[Any]:
        # A tf.function orders this op as a write to the variable, but it touches no value.
        return [tf.raw_ops.VarIsInitializedOp(resource=variable.handle) for variable in variables]

    with tf.control_dependencies(fence()), tf.device("/CPU:0"):
        called = tf.numpy_function(call, [], [], name="grace")
    with tf.control_dependencies([called]):
        fence()

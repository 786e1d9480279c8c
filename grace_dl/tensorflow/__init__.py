"""TensorFlow and Keras on Horovod or BytePS, with GRACE's module paths: `compressor`, `memory`, and so on.

**Calls.** These work eagerly, under `tf.function` and in a v1 session. The first three take a grace object, and the
others also take a spec. `None`, `""` and `"off"` mean no compression. A second argument such as `"MyAdam"`, which is
not a method's name and has no `:`, `,` or `=`, is taken as the upstream's `name`.

| module | call |
|---|---|
| `horovod.tensorflow` | `allreduce(tensor, grace, average=True, ...)` |
| `byteps.tensorflow` | `push_pull(tensor, grace, average=True, ...)` |
| both | `DistributedGradientTape(gradtape, grace, device_dense, device_sparse, sparse_as_dense)` |
| both | `DistributedOptimizer(optimizer, grace, name, use_locking, device_dense, device_sparse, sparse_as_dense)` |
| their Keras modules | `DistributedOptimizer(optimizer, grace, name, device_dense, device_sparse, sparse_as_dense)` |
| their Keras modules | `load_model(filepath, grace, custom_optimizers, custom_objects)` |

Pass the upstream's other options as keywords. `op=Sum` and `average=False` multiply the mean by the number of ranks,
except that a Keras optimizer on BytePS refuses them. The predivide, prescale and postscale factors apply before and
after the exchange. Majority votes refuse all of these. `process_set` and local variables work as in Horovod.
`compression`, `groups`, `num_groups`, Adasum, Min, Max, Product and `BYTEPS_ENABLE_ASYNC` are errors.

**Gradients.** Horovod gathers `IndexedSlices` uncompressed, unless `sparse_as_dense=True`. BytePS makes them dense and
compresses them. A gradient that is `None` on every rank stays `None`. One that is `None` on some ranks counts as zero
in eager mode, and is an error that names the tensor in a graph.

**Names.** Residuals and `skip` patterns go by name. A Keras variable has its layer's name, without the running number,
and its own, as in `dense/kernel`. Later variables with the same name get `#2`, `#3` and so on. An eager `allreduce`
needs `name=` if the method keeps state.

**Graphs.** All gradients go through one `tf.py_function` after the backward pass, which needs only one inter-op thread.
An error in it arrives as a `tf.errors.OpError` with the original message. `allreduce` calls with one grace object run
in the order in which they were built, so fetching one in a v1 session also runs the earlier ones. Give a separate
object to unrelated fetches, and to optimizers that run in the same `session.run`.

**The wrapped Keras 3 optimizer** is an instance of a subclass of your optimizer's class, and exchanges gradients in
`apply`, before clipping. It keeps your attributes, schedule, weight-decay exclusions, slot variables and step count.

- Wrapping a new optimizer gives an independent one, so you can wrap one optimizer for several models.
- Wrapping a trained model's optimizer shares its variables, and training continues where it stopped. You can assign the
  result to `model.optimizer` between two calls of `fit` without compiling again, but not from a callback.
- An optimizer that was built for other variables, as after unfreezing layers or loading a legacy `.h5` file, is rebuilt
  from its config at the first step, with a warning.
- Wrapping again replaces the options. Pass `optimizer.grace` to keep the residuals. In a wrapped `MultiOptimizer` of
  wrapped optimizers, only the outer one exchanges.
- Wrapping extends Keras's `LossScaleOptimizer.check_finite` and `Model.make_train_function`.

**Callbacks.** `BroadcastGlobalVariablesCallback` gives every rank the root's weights and the state of all the model's
optimizers before the first batch, after callbacks such as `BackupAndRestore` have run. It builds the model and the
optimizers where a rank has not, and raises a `ValueError` on every rank if they differ. It leaves out dropout's seeds
and Horovod's `local_variables`. Weights that appear only inside a step are broadcast after the first batch, with a
warning, so build your layers before `fit`. The learning-rate callbacks need a float rate. They skip their momentum
correction with a warning, because Keras 3 keeps momentum in a constant. Horovod's `BestModelCheckpoint` writes to its
`filepath`, or else to `best_model_rankN.keras`. Put `MetricAverageCallback` before it, so that all ranks choose the
same epoch.

**Checkpoints.** The legacy `.h5` format leaves the grace object's state out. Build a `LossScaleOptimizer` before you
restore a `tf.train.Checkpoint`, or Keras restores only part of it. A `tf.compat.v1.train.Saver` saves the state if it
is made after the training op. Restore older checkpoints, which lack the state, with `var_list`. The state of another
method is skipped with a warning.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from grace_dl.compat.builtin import BuiltinCompressor
from grace_dl.compat.front_end import FrontEnd
from grace_dl.methods.settings import read_setting
from grace_dl.tensorflow.steps import TensorFlowSteps
from grace_dl.tensorflow.tensors import TensorFlowTensors
from grace_dl.versions import warn_if_untested

warn_if_untested("tensorflow", tf.__version__)


def _init_powersgd(self: Any, momentum_factor: float = 0.0, world_size: int = 1, **settings: Any) -> None:
    if read_setting("momentum_factor", momentum_factor):
        warnings.warn("PowerSGDCompressor adds no momentum to its result. Set it in the optimizer.", stacklevel=2)
    BuiltinCompressor.__init__(self, world_size=world_size, **settings)
    self.momentum_factor = momentum_factor


_front_end = FrontEnd(__name__, TensorFlowTensors(), TensorFlowSteps, {"powersgd": _init_powersgd})
if TYPE_CHECKING:
    from grace_dl.tensorflow._types import Communicator, Compressor, Memory
    from grace_dl.tensorflow.helper import grace_from_params
else:
    Compressor, Memory, Communicator = _front_end.Compressor, _front_end.Memory, _front_end.Communicator
    grace_from_params = _front_end.grace_from_params

__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params"]

"""MXNet on Horovod or BytePS, with the modules of the other front ends: `compressor`, `memory` and so on.

**The trainer.** `step` waits for the backward pass, exchanges all gradients in buckets, and divides their mean by the
batch size. `rescale_grad` keeps your value. Sparse gradients are sent dense. A tensor's name is `Parameter.name`, after
Horovod's `prefix`. A wrapped optimizer uses its `idx2name`, or else the index. With `ignore_stale_grad=True`, a stale
gradient counts as zero, and every rank updates every parameter. Under AMP the trainer follows the loss scale. A grace
object cannot be combined with Horovod's `compression`, `num_groups` or `gradient_predivide_factor`.

**Keys on BytePS.** The trainer declares one key, `tensor_<i>`, where stock BytePS declares `parameter_<i>` and
`gradient_<i>`. The key has the parameter's `byteps_*` attributes, unless `grad_req` is `'null'`. It carries the first
broadcast and, without a grace object, every gradient. The broadcast bypasses the key's compressor, so every worker gets
the root's exact weights. As in stock BytePS it happens in the first `step`, whose gradients were therefore computed
with each worker's own weights. A parameter keeps its key from one trainer to the next, unless its dtype or compressor
changes.

**Hybridized blocks.** In MXNet 1.9.1, `a + b` gives both operands the same gradient array, and a cached graph applies
the `grad_req` of `a` to it. If `a` needs no gradient, the other gradients are garbage under `static_alloc=True`
(apache/mxnet#20293), and the backward pass can raise if the sum is the block's output. If `a` has `grad_req='add'`, its
earlier gradients leak into the others. The fix puts a copy between such an operand and `elemwise_add`, `round_ste` or
`sign_ste`, which costs one copy of the operand per pass. `export` still writes the graph that you built. A `Module`,
and a `CachedOp` that you build yourself, are not fixed.

**Shared parameters.** A parameter that several blocks share is exchanged once. The blocks may declare it with equal
initializers, including two `Constant`s of equal arrays, on which stock MXNet raises.

**Graph passes.** After `optimize_for`, a block can use parameters that `collect_params()` does not list. Horovod's
`broadcast_parameters` includes them, and both trainers broadcast them after the first training pass that uses them.
They stay constant, as in stock Gluon, unless you give the trainer `[param for is_data, param in net._cached_op_args if
not is_data]`. Link a pass's library with `-Wl,-Bsymbolic`. Otherwise its calls can reach MXNet's own copy of
`lib_api.cc`, which is built for another C++ ABI, and crash.
"""

from typing import TYPE_CHECKING

import mxnet

from grace_dl.compat.front_end import FrontEnd
from grace_dl.mxnet.tensors import MXNetTensors
from grace_dl.versions import warn_if_untested

warn_if_untested("mxnet", mxnet.__version__)

_front_end = FrontEnd(__name__, MXNetTensors())
if TYPE_CHECKING:
    from grace_dl.mxnet._types import Communicator, Compressor, Memory
    from grace_dl.mxnet.helper import grace_from_params
else:
    Compressor, Memory, Communicator = _front_end.Compressor, _front_end.Memory, _front_end.Communicator
    grace_from_params = _front_end.grace_from_params

__all__ = ["Communicator", "Compressor", "Memory", "grace_from_params"]

"""grace_dl.mxnet: every method on both transports, and the classes that researchers subclass."""

import importlib

import mxnet as mx
import numpy as np
import pytest
from with_mxnet.jobs import BOTH, assert_close, bits, on_every_rank, parameters

from grace_dl.errors import GraceError, SettingsError
from grace_dl.kernels.dtypes import BFLOAT16
from grace_dl.methods.catalogue import CODECS, example_spec
from grace_dl.mxnet import Communicator, Compressor
from grace_dl.mxnet.communicator.allgather import Allgather
from grace_dl.mxnet.compressor.topk import TopKCompressor
from grace_dl.mxnet.helper import grace_from_params
from grace_dl.mxnet.memory.none import NoneMemory
from grace_dl.mxnet.memory.residual import ResidualMemory
from grace_dl.transports.in_process import Cluster
from support.known_gradients import STEPS, gradient, plain_means, top_k_means

SPECS = {name: example_spec(codec) for name, codec in CODECS.items()}
SHAPES = [(120, 90), (129,), (4, 3, 3, 3), (1,)]


@on_every_rank(*BOTH, each=SPECS)
def test_every_method_trains(worker, spec):
    """Its weights are those that ranks in one process get, and so the same on both upstreams."""
    params = parameters(*SHAPES)
    trainer = worker.trainer(params, grace=spec)
    for step in range(STEPS):
        worker.step(trainer, params, step)

    def in_process(rank):
        weights = [np.zeros(shape, "float32") for shape in SHAPES]
        for named in gradients[rank]:
            for weight, mean in zip(weights, objects[rank].step_all(named)):
                weight -= mean.asnumpy()
        return weights

    cluster, objects = Cluster(worker.size), [grace_from_params(spec) for _ in range(worker.size)]
    gradients = [
        [
            [(p.name, mx.nd.array(gradient(p.shape, rank, step, i))) for i, p in enumerate(params)]
            for step in range(STEPS)
        ]
        for rank in range(worker.size)
    ]
    for grace, transport in zip(objects, cluster.transports):
        grace.bind(transport)
    for param, expected in zip(params, cluster.run(in_process)[0]):
        assert_close(param.data(), expected)
    assert params[0].data().asnumpy().any()
    return [param.data() for param in params]


@on_every_rank("byteps-3-workers", each={"sum": "none", "gather": "topk:1.0", "varying": "threshold:1e-9"})
def test_three_workers_get_the_mean(worker, spec):
    params = parameters(*SHAPES)
    worker.step(worker.trainer(params, grace=spec), params)
    for index, param in enumerate(params):
        assert_close(param.data(), -worker.mean(lambda rank, i=index: gradient(SHAPES[i], rank, 0, i)))
    return [param.data() for param in params]


@on_every_rank(*BOTH, each={route: route for route in ("allgather", "broadcast")})
def test_step_leaves_its_input_and_finds_the_running_upstream(worker, route):
    kind = getattr(importlib.import_module(f"grace_dl.mxnet.communicator.{route}"), route.capitalize())
    grace = kind(TopKCompressor(0.25), ResidualMemory(), worker.size)
    for step, expected in enumerate(top_k_means((8, 5))):
        tensor = mx.nd.array(gradient((8, 5), worker.rank, step))
        assert_close(grace.step(tensor, "w"), expected)
        assert bits(tensor) == bits(gradient((8, 5), worker.rank, step))


@on_every_rank(*BOTH)
def test_alltoall_works_on_horovod_and_is_refused_on_byteps(worker):
    params = parameters((9, 7))
    if worker.upstream == "byteps":
        with pytest.raises(SettingsError, match="has no alltoall"):
            worker.trainer(params, grace="topk:1.0,communicator=alltoall")
    else:
        worker.step(worker.trainer(params, grace="topk:1.0,communicator=alltoall"), params)
        assert_close(params[0].data(), -plain_means((9, 7))[0])


@on_every_rank(*BOTH, each={"every": "topk:0.25,every=2", "diloco": "diloco:30"})
def test_exchanging_updates_is_refused_by_name(worker, spec):
    with pytest.raises(SettingsError, match="every"):
        worker.trainer(parameters((9, 7)), grace=spec)
    with pytest.raises(SettingsError, match="every"):
        worker.api.DistributedOptimizer(mx.optimizer.create("sgd"), spec)


@on_every_rank(*BOTH)
def test_queued_operations_end_before_a_gradient_is_read_or_overwritten(worker):
    grace, slow = grace_from_params("none"), mx.nd.ones((400, 400))
    tensor = mx.nd.dot(slow, slow)[0] * (worker.rank + 1)
    read_late = tensor + 0 * mx.nd.dot(mx.nd.dot(slow, slow), slow)[0]
    assert_close(grace.receive_step(*grace.send_step(tensor, "w")), 600)
    assert_close(read_late, 400 * (worker.rank + 1))


@on_every_rank(*BOTH)
def test_bfloat16_sparse_and_empty_tensors_keep_their_type_and_shape(worker):
    grace, values = grace_from_params("topk:1.0"), mx.nd.array([[0, 0], [1, 2]]) * (worker.rank + 1)
    halved = grace.step(mx.nd.amp_cast(values, dtype=BFLOAT16), "bfloat16")
    assert halved.dtype == BFLOAT16
    for result in mx.nd.amp_cast(halved, dtype="float32"), grace.step(values.tostype("row_sparse"), "sparse"):
        assert_close(result, [[0, 0], [1.5, 3]])
    with mx.util.np_shape(True):
        assert grace.step(mx.np.zeros((0, 3)), "empty").shape == (0, 3)
    with pytest.raises(GraceError, match="MXNet tensors, not ndarray"):
        grace.step(np.ones(3), "array")


@on_every_rank(*BOTH)
def test_a_nan_on_one_rank_reaches_all_and_then_leaves(worker):
    grace = grace_from_params("efsignsgd")
    # Leaves a residual on both ranks, which the NaN has to clear.
    grace.step(mx.nd.array([3, 1]), "w")
    assert not np.isfinite(grace.step(mx.nd.array([1, np.nan if worker.rank else 1]), "w").asnumpy()).all()
    assert_close(grace.step(mx.nd.ones(2), "w"), 1)


class Rounding(Compressor):
    def compress(self, tensor, name):
        return [tensor.round().astype("int8")], tensor.shape

    def decompress(self, tensors, ctx):
        return tensors[0].astype("float32").reshape(ctx)


@on_every_rank(*BOTH)
def test_a_compressor_in_mxnet_operators_works_with_built_in_parts(worker):
    (param,) = parameters((6, 5))
    trainer = worker.trainer([param], grace=Allgather(Rounding(), ResidualMemory()))
    for step in range(STEPS):
        worker.step(trainer, [param], step)
    totals = worker.mean(lambda rank: sum(gradient((6, 5), rank, step) for step in range(STEPS)).round())
    assert_close(param.data(), -totals)


@on_every_rank("horovod")
def test_a_communicator_in_horovods_operators_works(worker):
    class Summing(Communicator):
        def async_send(self, tensors, name):
            return [worker.api.allreduce(tensors[0].astype("float32"), name=name)]

        def wait_receive(self, handles, ctx):
            return self.compressor.decompress(handles, ctx)

    (param,) = parameters((6, 5))
    worker.step(worker.trainer([param], grace=Summing(Rounding(), NoneMemory())), [param])
    assert_close(param.data(), -worker.mean(lambda rank: gradient((6, 5), rank, 0).round()))

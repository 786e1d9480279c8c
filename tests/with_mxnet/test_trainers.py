"""DistributedTrainer and DistributedOptimizer, on both upstreams."""

import inspect
import os
import pickle
import tempfile
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.contrib import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from with_mxnet.jobs import BOTH, assert_close, bits, in_numpy, on_every_rank, parameters, set_gradient

from grace_dl.errors import DisagreementError, SettingsError
from grace_dl.mxnet.helper import grace_from_params
from grace_dl.mxnet.tensors import MXNetTensors
from grace_dl.transports.mxnet_memory import view
from support.known_gradients import STEPS, gradient, plain_means, top_k_means

SHAPES = [(12, 5), (9,), (2, 3, 4)]
TOP_K = "topk:0.25"


def assert_descended(weights, means_of, rate=1):
    for index, (weight, shape) in enumerate(zip(weights, SHAPES)):
        assert_close(weight, -rate * means_of(shape, index).sum(axis=0))
    return list(weights)


def train(worker, trainer, params, batch_size=1):
    for step in range(STEPS):
        worker.step(trainer, params, step, batch_size)
    return [param.data() for param in params]


@on_every_rank(*BOTH, each={"list": list, "tuple": tuple, "dict": lambda params: {p.name: p for p in params}})
def test_a_stock_trainer_averages(worker, container):
    params = parameters(*SHAPES)
    return assert_descended(train(worker, worker.trainer(container(params)), params, 4), plain_means, 1 / 4)


@on_every_rank(*BOTH, each={"string": lambda: TOP_K, "object": lambda: grace_from_params(TOP_K)})
def test_a_trainer_divides_by_the_batch_but_not_again_by_the_ranks(worker, grace):
    params = parameters(*SHAPES)
    trainer = worker.trainer(params, "sgd", {"learning_rate": 1, "rescale_grad": 3}, grace=grace())
    weights = train(worker, trainer, params, batch_size=4)
    assert trainer.grace.stats()["steps"] == STEPS
    return assert_descended(weights, top_k_means, 3 / 4)


@on_every_rank(*BOTH, each={"aggregated": "sgd", "one_by_one": "nag"})
def test_an_optimizer_takes_grace_second(worker, name):
    ends = []
    for together in False, True:
        optimizer = worker.api.DistributedOptimizer(
            mx.optimizer.create(name, learning_rate=1), grace_from_params(TOP_K)
        )
        updater, weights = mx.optimizer.get_updater(optimizer), [mx.nd.zeros(shape) for shape in SHAPES]
        for step in range(STEPS):
            grads = [mx.nd.array(gradient(shape, worker.rank, step, index)) for index, shape in enumerate(SHAPES)]
            if together:
                updater([0, 1, 2], grads, weights)
            else:
                for index in range(3):
                    optimizer.update(index, weights[index], grads[index], None)
        assert optimizer.num_update == STEPS
        ends += assert_descended(weights, top_k_means)
    return ends


@on_every_rank(*BOTH, each={"stock": None, "grace": "topk:0.5"})
def test_a_module_fits(worker, grace):
    data = gradient((64, 4), worker.rank, 0)
    batches = mx.io.NDArrayIter(data, (data[:, 0] > 0).astype("float32"), 16)
    module = mx.mod.Module(
        mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2), name="softmax")
    )
    optimizer = worker.api.DistributedOptimizer(mx.optimizer.SGD(learning_rate=0.1), grace)
    module.fit(batches, optimizer=optimizer, initializer=mx.init.Zero(), kvstore=None, num_epoch=3)
    assert dict(module.score(batches, "acc"))["accuracy"] > 0.9
    return list(module.get_params()[0].values())


@on_every_rank("horovod")
def test_a_stock_optimizer_keeps_its_positional_order(worker):
    hvd = worker.api
    assert list(inspect.signature(hvd.DistributedOptimizer).parameters)[:2] == ["optimizer", "grace"]
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1), 2.0, 1, hvd.global_process_set)
    assert (optimizer._gradient_predivide_factor, optimizer._num_groups, optimizer.grace) == (2.0, 1, None)
    weight = mx.nd.zeros(9)
    optimizer.update([0], [weight], [mx.nd.array(gradient(9, worker.rank, 0))], [None])
    assert_close(weight, -plain_means(9)[0])


@on_every_rank(*BOTH)
def test_a_trainer_takes_over_the_grace_of_a_wrapped_optimizer(worker):
    params, optimizer = parameters(*SHAPES), worker.api.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1), TOP_K)
    with pytest.warns(UserWarning, match="unwrapped"):
        trainer = worker.trainer(params, optimizer)
    return assert_descended(train(worker, trainer, params), top_k_means)


@on_every_rank(*BOTH)
def test_any_object_with_the_two_methods_serves(worker):
    class Doubling:
        names = []

        def send_step(self, tensor, name):
            self.names.append(name)
            return tensor, 2

        def receive_step(self, handles, ctx):
            return (handles * ctx).reshape(-1)

    params = parameters((2, 3), (4,))
    params[1].name = params[0].name
    worker.step(worker.trainer(params, grace=Doubling()), params)
    assert Doubling.names == ["p0", "p0#2"]
    assert_close(params[0].data(), -2 * gradient((2, 3), worker.rank, 0))


@on_every_rank(*BOTH)
def test_gradients_are_exchanged_where_they_lie(worker):
    (param,) = parameters(SHAPES[0])
    trainer, memory = worker.trainer([param], grace=TOP_K), view(param.grad())
    set_gradient(param, gradient(SHAPES[0], worker.rank, 0))
    grad = param.grad()
    trainer.grace.register([("p0", grad)])
    assert trainer.grace.receive_step(*trainer.grace.send_step(grad, "p0")) is grad
    assert_close(memory, top_k_means(SHAPES[0])[0])


@on_every_rank(*BOTH)
def test_clipping_between_the_exchange_and_the_update_exchanges_once(worker):
    (param,) = parameters(SHAPES[0])
    trainer = worker.trainer([param], grace=TOP_K)
    for step in range(STEPS):
        set_gradient(param, gradient(SHAPES[0], worker.rank, step))
        trainer.allreduce_grads()
        param.grad()[:] = param.grad().clip(-0.5, 0.5)
        trainer.update(1)
    assert_close(param.data(), -top_k_means(SHAPES[0]).clip(-0.5, 0.5).sum(axis=0))


@on_every_rank(*BOTH)
def test_ranks_may_take_different_branches(worker):
    params = parameters((3,), (3,))
    trainer = worker.trainer(params, grace="topk:1.0")
    for step in range(2):
        with autograd.record():
            loss = params[(worker.rank + step) % 2].data().sum() * (worker.rank + 1)
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
    assert_close([param.data() for param in params], -1.5)


def assert_nothing_is_lost(trainer, param, computed, tolerance=1e-5):
    """For a weight that began at zero, and has descended at a rate of 1."""
    states = [each["state"]["memory.residuals"] for each in trainer.grace.gather_state_dict()["ranks"]]
    held = np.mean([in_numpy(state[param.name]) for state in states], axis=0)
    assert abs(held).max() > 10 * tolerance
    assert_close(held - param.data().asnumpy(), computed, tolerance)


@on_every_rank(*BOTH, each={"on_one_rank": 1, "on_every_rank": 0})
def test_a_parameter_that_goes_unused_loses_no_gradient(worker, offset):
    def head(rank, step):
        return (offset * rank + step) % 3

    params, steps = parameters(*[SHAPES[0]] * 3), range(5)
    trainer = worker.trainer(params, grace=TOP_K)
    for step in steps:
        with autograd.record():
            own = mx.nd.array(gradient(SHAPES[0], worker.rank, step))
            loss = (params[head(worker.rank, step)].data() * own).sum()
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
    for index, param in enumerate(params):
        used = [(rank, step) for rank in range(worker.size) for step in steps if head(rank, step) == index]
        assert_nothing_is_lost(trainer, param, sum(gradient(SHAPES[0], *each) for each in used) / worker.size)
    return [param.data() for param in params]


@on_every_rank(*BOTH)
def test_unfreezing_a_layer_keeps_the_memory_of_the_others(worker):
    params = parameters(*SHAPES[:2])
    params[1].grad_req = "null"
    trainer = worker.trainer(params, grace=TOP_K)
    for step in range(STEPS):
        worker.step(trainer, params, step)
        params[1].grad_req = "write"
    assert_close(params[0].data(), -top_k_means(SHAPES[0]).sum(axis=0))
    assert_nothing_is_lost(trainer, params[1], plain_means(SHAPES[1], 1)[1:].sum(axis=0))


@on_every_rank(*BOTH, each={"stock": None, "grace": "topk:1.0"})
def test_a_layer_that_is_unfrozen_later_trains(worker, grace):
    params = parameters((4,), (5,))
    params[1].grad_req = "null"
    trainer = worker.trainer(params, grace=grace)
    worker.step(trainer, params, 0)
    params[1].grad_req = "write"
    worker.step(trainer, params, 1)
    assert_close(params[0].data(), -plain_means(4)[:2].sum(axis=0))
    assert_close(params[1].data(), -plain_means(5, 1)[1])


@on_every_rank(*BOTH, each={"stock": (None, plain_means), "grace": (TOP_K, top_k_means)})
def test_two_trainers_with_equal_names_do_not_disturb_each_other(worker, case):
    grace, means_of = case
    first, second = parameters(*SHAPES), parameters((7,))
    trainers = [worker.trainer(params, grace=grace) for params in (first, second)]
    for step in range(STEPS):
        for trainer, params in zip(trainers, (first, second)):
            worker.step(trainer, params, step)
            # Without `prefix`, stock Horovod takes a name only when its last use has ended.
            mx.nd.waitall()
    assert_close(second[0].data(), -means_of(7).sum(axis=0))
    return assert_descended([param.data() for param in first], means_of)


@on_every_rank(*BOTH)
def test_a_sparse_gradient_goes_dense_and_comes_back_sparse(worker):
    embedding = gluon.nn.Embedding(6, 2, sparse_grad=True, weight_initializer="zeros")
    embedding.initialize()
    trainer = worker.trainer(embedding.collect_params(), grace="topk:1.0")
    with autograd.record():
        loss = embedding(mx.nd.array([worker.rank, 4])).sum()
    loss.backward()
    trainer.step(1)
    assert embedding.weight.grad().indices.asnumpy().tolist() == [0, 1, 4]
    assert_close(embedding.weight.data()[:, 0], [-0.5, -0.5, 0, 0, -1, 0])


@on_every_rank(*BOTH)
def test_memory_reaches_rows_that_a_later_sparse_gradient_lacks(worker):
    embedding = gluon.nn.Embedding(6, 2, sparse_grad=True, weight_initializer="zeros")
    embedding.initialize()
    trainer, computed = worker.trainer(embedding.collect_params(), grace="topk:0.1"), np.zeros((6, 2))
    for step in range(STEPS):
        with autograd.record():
            loss = embedding(mx.nd.array([2 * step + worker.rank])).sum() / (1 + step)
        loss.backward()
        trainer.step(1)
        computed[2 * step : 2 * step + 2] = 1 / (1 + step) / worker.size
    assert_nothing_is_lost(trainer, embedding.weight, computed)


@on_every_rank(*BOTH, each={dtype: dtype for dtype in ("float16", "float64")})
def test_other_float_types_train(worker, dtype):
    params = parameters(*SHAPES, dtype=dtype)
    trainer = worker.trainer(params, "sgd", {"learning_rate": 1, "multi_precision": True}, grace=TOP_K)
    for index, weight in enumerate(train(worker, trainer, params)):
        assert weight.dtype == np.dtype(dtype)
        assert_nothing_is_lost(trainer, params[index], plain_means(SHAPES[index], index).sum(axis=0), 1e-2)


@on_every_rank(*BOTH)
def test_gradients_of_convolutions_are_read_in_their_plain_layout(worker):
    def backward(rank):
        with autograd.record():
            loss = net(mx.nd.array(gradient((2, 16, 6, 6), rank, 0))).square().mean()
        loss.backward()
        return net.weight.grad()

    net = gluon.nn.Conv2D(32, 3, in_channels=16, weight_initializer=mx.init.Constant(0.1))
    net.initialize()
    net.hybridize()
    trainer = worker.trainer(net.collect_params(), grace="topk:1.0")
    expected = worker.mean(lambda rank: backward(rank).asnumpy())
    backward(worker.rank)
    trainer.allreduce_grads()
    assert_close(net.weight.grad() + 0, expected)


@on_every_rank(*BOTH)
def test_the_numpy_interface_trains(worker):
    with mx.util.np_shape(True), mx.util.np_array(True):
        params = parameters((2, 3), (1,))
        trainer = worker.trainer(params, grace="topk:1.0")
        with autograd.record():
            loss = (params[0].data().sum() + params[1].data()) * (worker.rank + 1)
        loss.backward()
        trainer.step(1)
        result = trainer.grace.step(mx.np.array(worker.rank), "scalar")
        assert (type(result), result.shape, float(result)) == (mx.np.ndarray, (), 0.5)
        for param in params:
            assert_close(param.data(), -1.5)


@on_every_rank(*BOTH)
def test_a_resumed_run_is_the_run_that_never_stopped(worker):
    def start():
        params = parameters(*SHAPES)
        return params, worker.trainer(
            params, "sgd", {"learning_rate": 0.1, "momentum": 0.9}, grace="qsgd:4,memory=residual"
        )

    params, trainer = start()
    worker.step(trainer, params, 0)
    resumed_params, resumed = start()
    for param, saved in zip(resumed_params, params):
        param.set_data(saved.data())
    with tempfile.NamedTemporaryFile() as states:
        trainer.save_states(states.name)
        resumed.load_states(states.name)
    resumed.grace.load_state_dict(pickle.loads(pickle.dumps(trainer.grace.state_dict())))
    ends = [train(worker, *run) for run in ((trainer, params), (resumed, resumed_params))]
    assert bits(ends[0]) == bits(ends[1])
    return ends


@on_every_rank(*BOTH)
def test_memory_keeps_its_units_when_amp_changes_the_loss_scale(worker):
    (param,) = parameters(SHAPES[0])
    trainer = worker.trainer([param], grace=TOP_K)
    # As amp.init_trainer, which wants every operator of this process rewritten first.
    scaler = trainer._amp_loss_scaler = LossScaler()
    trainer._amp_original_scale = trainer._scale
    for step, scale in enumerate([1024, 8, 64]):
        scaler._loss_scale = scale
        with autograd.record():
            loss = (param.data() * mx.nd.array(gradient(SHAPES[0], worker.rank, step))).sum()
            with amp.scale_loss(loss, trainer) as scaled:
                scaled.backward()
        trainer.step(1)
    assert_close(param.data(), -top_k_means(SHAPES[0]).sum(axis=0))


@on_every_rank(*BOTH)
def test_options_that_cannot_go_with_grace_are_named(worker):
    def refused(words, optimizer="sgd", **options):
        with pytest.raises(SettingsError, match=words):
            worker.trainer(parameters((4,)), optimizer, **{"grace": TOP_K, **options})

    if worker.upstream == "horovod":
        refused("grace cannot be combined with compression", compression=worker.api.Compression.fp16)
        refused("grace cannot be combined with num_groups", num_groups=2)
        refused("grace cannot be combined with gradient_predivide_factor", gradient_predivide_factor=2)
    else:
        refused("grace cannot be combined with compression_params", compression_params={"compressor": "onebit"})
        with mock.patch.dict(os.environ, BYTEPS_ENABLE_ASYNC="1"):
            refused("grace cannot be combined with BYTEPS_ENABLE_ASYNC")
        (param,) = parameters((4,))
        param.byteps_compressor_type = "onebit"
        with pytest.raises(SettingsError, match="grace cannot be combined with byteps_compressor_type"):
            worker.trainer([param], grace=TOP_K)
    refused("plain optimizer", worker.api.DistributedOptimizer(mx.optimizer.SGD()))
    foreign = grace_from_params(TOP_K)
    foreign.framework = type("Other", (MXNetTensors,), {"name": "torch"})()
    refused("is for torch, but was given to mxnet", grace=foreign)
    refused("topk", grace="topq:0.1")
    refused("send_step and receive_step", grace=grace_from_params(TOP_K).compressor)


@on_every_rank(*BOTH)
def test_parameters_on_several_devices_are_refused(worker):
    param = gluon.Parameter("p", shape=(4,))
    param.initialize(ctx=[mx.cpu(0), mx.cpu(1)])
    with pytest.raises(SettingsError, match="one process for each device"):
        worker.api.DistributedTrainer([param], "sgd", grace=TOP_K).allreduce_grads()


@on_every_rank(*BOTH)
def test_ranks_that_disagree_are_told_how(worker):
    params = parameters((8,))
    with pytest.raises(DisagreementError, match="0.25"):
        worker.step(worker.trainer(params, grace=["topk:0.25", "topk:0.5"][worker.rank]), params)


@on_every_rank("horovod")
def test_a_process_set_exchanges_among_its_members_only(worker):
    params, only_rank_1 = parameters((6,)), worker.api.add_process_set([1])
    worker.step(worker.trainer(params, process_set=only_rank_1, grace="topk:1.0,communicator=broadcast"), params)
    assert_close(params[0].data(), -gradient(6, worker.rank, 0))
    # The next object must match up on both ranks, though only one of them has used this one.
    params = parameters(*SHAPES)
    return assert_descended(train(worker, worker.trainer(params, grace=TOP_K), params), top_k_means)

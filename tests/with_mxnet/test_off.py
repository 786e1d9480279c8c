"""A grace argument that is off, or a dict, on both upstreams."""

import mxnet as mx
from with_mxnet.jobs import BOTH, on_every_rank, parameters
from with_mxnet.test_trainers import SHAPES, assert_descended, train

from grace_dl.mxnet.helper import grace_from_params
from support.known_gradients import plain_means, top_k_means


@on_every_rank(*BOTH, each={"word": lambda: " Off", "empty": lambda: "", "object": lambda: grace_from_params("off")})
def test_off_is_a_stock_call(worker, off):
    optimizer = worker.api.DistributedOptimizer(mx.optimizer.create("sgd"), off())
    assert optimizer.grace.is_off and optimizer._exchange is None
    params = parameters(*SHAPES)
    trainer = worker.trainer(params, "sgd", {"learning_rate": 1}, grace=off())
    weights = train(worker, trainer, params)
    assert trainer.grace.is_off and trainer.grace.stats()["steps"] == 0
    return assert_descended(weights, plain_means)


@on_every_rank(*BOTH)
def test_a_dict_is_a_spec(worker):
    params, spec = parameters(*SHAPES), {"compressor": "topk", "compress_ratio": 0.25, "memory": "residual"}
    trainer = worker.trainer(params, "sgd", {"learning_rate": 1}, grace=spec)
    return assert_descended(train(worker, trainer, params), top_k_means)

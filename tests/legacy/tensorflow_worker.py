"""The cases of test_tensorflow.py. Each loss is linear, so its gradient is the known one that is fed in."""

import functools
import os
import tempfile

import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras
import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import eager_mode

from grace_dl import GraceError
from grace_dl.methods.catalogue import CODECS, example_spec
from grace_dl.tensorflow.helper import grace_from_params
from support.known_gradients import STEPS, gradient
from support.launch import serve

SHAPE = (4, 6)
SPEC = "topk:0.25"

hvd.init()
SLOPES = [gradient(SHAPE, hvd.rank(), step) for step in range(STEPS)]


def in_session(build):
    """`build(variable, slope)` gives what to run in each step. The result is its values and the final variable."""
    with tf.Graph().as_default(), tf.Session() as session:
        variable, slope = tf.Variable(tf.zeros(SHAPE)), tf.placeholder(tf.float32, SHAPE)
        step = build(variable, slope)
        broadcast = hvd.broadcast_global_variables(0)
        session.run(tf.global_variables_initializer())
        values = []
        for fed in SLOPES:
            # A rank's memory must survive this.
            session.run(broadcast)
            values.append(session.run(step, {slope: fed}))
        return values, session.run(variable)


def allreduce():
    return {
        "mean": in_session(lambda _, slope: hvd.allreduce(slope, grace_from_params(SPEC)))[0],
        "sum": in_session(lambda _, slope: hvd.allreduce(slope, grace_from_params(SPEC), False))[0],
        "stock sum": in_session(lambda _, slope: hvd.allreduce(slope, False, "", "", hvd.Compression.none))[0],
    }


def minimized(*arguments, sparse=False, **options):
    def build(variable, slope):
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0), *arguments, **options)
        return optimizer.minimize(tf.reduce_sum((tf.gather(variable, [0, 1, 2, 3]) if sparse else variable) * slope))

    return -in_session(build)[1]


def optimizer():
    compressed = [
        minimized(grace_from_params(SPEC)),
        minimized(grace=SPEC),
        minimized(grace_from_params(SPEC), "name", False, "", "", True, sparse=True),
    ]
    return compressed, [minimized("name", False, "", "", hvd.Compression.none), minimized(grace=SPEC, sparse=True)]


def methods():
    return {name: minimized(grace=example_spec(codec)) for name, codec in CODECS.items()}


def eager_tape():
    with eager_mode():
        variable, unused, grace = tf.Variable(tf.zeros(SHAPE)), tf.Variable(0.0), grace_from_params(SPEC)
        means = []
        for slope in SLOPES:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(variable * slope)
            gradients = hvd.DistributedGradientTape(tape, grace).gradient(loss, {"used": variable, "unused": unused})
            assert gradients["unused"] is None
            means.append(gradients["used"].numpy())
        return means


def trained_with_keras(library, api):
    def loss(slope, output):
        return library.backend.sum(slope * output)

    def train(model):
        for slope in SLOPES:
            model.train_on_batch(np.eye(SHAPE[0]), slope)
        return -model.get_weights()[0]

    def compiled(*arguments):
        library.backend.clear_session()
        layer = library.layers.Dense(SHAPE[1], input_shape=SHAPE[:1], use_bias=False, kernel_initializer="zeros")
        model = library.models.Sequential([layer])
        model.compile(api.DistributedOptimizer(library.optimizers.SGD(1.0), *arguments), loss)
        return model

    results = [train(compiled("name", "", "", hvd.Compression.none)), train(compiled(grace_from_params(SPEC), "name"))]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.h5")
        compiled(grace_from_params(SPEC)).save(path)
        library.backend.clear_session()
        return results + [train(api.load_model(path, SPEC, None, {"loss": loss}))]


def refusals():
    grace, sgd, messages = grace_from_params(SPEC), tf.train.GradientDescentOptimizer(1.0), {}
    for named, attempt in {
        "compression": lambda: hvd.DistributedOptimizer(sgd, grace, compression=hvd.Compression.fp16),
        "Build the object once": lambda: hvd.allreduce(tf.zeros(3), SPEC),
        "majority vote": lambda: hvd.allreduce(tf.zeros(3), grace_from_params("signsgd"), average=False),
        "every": lambda: minimized(SPEC + ",every=2"),
    }.items():
        try:
            messages[named] = attempt()
        except GraceError as error:
            messages[named] = str(error)
    return messages


CASES = {case.__name__: case for case in (allreduce, optimizer, methods, refusals)}
CASES["keras"] = functools.partial(trained_with_keras, keras, horovod.keras)
CASES["tensorflow.keras"] = functools.partial(trained_with_keras, tf.keras, horovod.tensorflow.keras)
serve({**CASES, "eager_tape": eager_tape}, hvd.rank())

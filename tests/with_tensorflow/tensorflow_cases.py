"""allreduce, the tape and the v1 optimizer, on one rank."""

import inspect
import os
import sys
import time
from unittest import mock

import numpy as np
import tensorflow as tf
from ranks import FOLDER, RANK, UPSTREAM, allreduce, api, failure, keras_api, tf_keras_api, top_k

from grace_dl.tensorflow import Communicator, Compressor, Memory
from grace_dl.tensorflow.communicator.allgather import Allgather
from grace_dl.tensorflow.compressor.powersgd import PowerSGDCompressor
from grace_dl.tensorflow.compressor.topk import TopKCompressor
from grace_dl.tensorflow.helper import grace_from_params
from grace_dl.tensorflow.memory.residual import ResidualMemory
from support.known_gradients import STEPS, gradient

v1 = tf.compat.v1
SHAPE = (4, 6)
MODES = {"eager": lambda function: function, "function": tf.function}


def inputs(step, count=2):
    return [gradient(SHAPE, RANK, step, index) for index in range(count)]


def equally_named():
    return [tf.Variable(tf.zeros(SHAPE), name="w") for _ in range(2)]


def loss_with(variables, gradients):
    return tf.add_n([tf.reduce_sum(variable * slope) for variable, slope in zip(variables, gradients)])


def tape_step(variables, *args, **kwargs):
    def step(gradients):
        with tf.GradientTape() as tape:
            loss = loss_with(variables, gradients)
        return api.DistributedGradientTape(tape, *args, **kwargs).gradient(loss, variables)

    return step


def run_steps(step, steps=range(STEPS)):
    """An array indexed by variable and then by step."""
    return np.stack([np.stack(step([tf.constant(slope) for slope in inputs(number)])) for number in steps], axis=1)


def in_both_modes(make_grace, **options):
    return {
        mode: run_steps(wrap(tape_step(equally_named(), grace=make_grace(), **options))) for mode, wrap in MODES.items()
    }


def session():
    return v1.Session(config=v1.ConfigProto(inter_op_parallelism_threads=4, use_per_session_threads=True))


def case_tape():
    return in_both_modes(top_k)


def case_stock_tape():
    return in_both_modes(lambda: None)


def case_tape_sum():
    return in_both_modes(top_k, op=api.Sum)


def case_two_tapes_share_a_grace():
    grace = top_k()
    first, second = (tape_step([variable], grace) for variable in equally_named())
    return {"eager": run_steps(lambda gradients: first(gradients[:1]) + second(gradients[1:]))}


def case_allreduce():
    named, unnamed = top_k(), top_k()
    results = {
        "eager": run_steps(lambda tensors: [allreduce(t, named, name=f"t{i}") for i, t in enumerate(tensors)]),
        "function": run_steps(tf.function(lambda tensors: [allreduce(t, unnamed) for t in tensors])),
    }
    with tf.Graph().as_default(), session() as running:
        grace, fed = top_k(), v1.placeholder(tf.float32, (2, *SHAPE))
        tensors = [tf.py_function(late, [fed[i]], tf.float32) if i == RANK else fed[i] for i in range(2)]
        means = [allreduce(tensor, grace) for tensor in tensors]
        results["session"] = np.stack([running.run(means, {fed: inputs(step)}) for step in range(STEPS)], axis=1)
    return results


def case_allreduce_by_position():
    tensor = tf.constant([1.0, 2.0]) * (RANK + 1)
    stock_sum = (False,) if UPSTREAM == "horovod" else ("", False)
    return {
        "mean": allreduce(tensor, grace_from_params("none")).numpy(),
        "sum": allreduce(tensor, grace_from_params("none"), False, "", "").numpy(),
        "stock mean": allreduce(tensor, compression=api.Compression.fp16).numpy(),
        "stock sum": allreduce(tensor, *stock_sum).numpy(),
    }


def case_shapes_and_types():
    dtypes, shapes = [tf.float16, tf.bfloat16, tf.float32, tf.float64], [(), (0, 3), (129,), (300, 200)]
    variables = [tf.Variable(tf.ones(shape, dtype)) for dtype in dtypes for shape in shapes]
    grace = grace_from_params("topk:1")

    def step():
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(tf.cast(variable, tf.float64)) for variable in variables) * (RANK + 1)
        return api.DistributedGradientTape(tape, grace).gradient(loss, variables)

    return [
        ((variable.shape, variable.dtype) == (mean.shape, mean.dtype), tf.cast(mean, tf.float64).numpy())
        for wrap in MODES.values()
        for variable, mean in zip(variables, wrap(step)())
    ]


def case_results_outlive_later_steps():
    grace, results = grace_from_params("topk:1"), {}
    for mode, wrap in MODES.items():
        step = wrap(lambda tensor, mode=mode: allreduce(tensor, grace, name=mode))
        given = [tf.fill((100_000,), float(number + RANK)) for number in range(4)]
        kept = [step(tensor) for tensor in given]
        results[mode] = [[np.unique(tensor).tolist() for tensor in tensors] for tensors in (given, kept)]
    return results


def case_sparse_and_missing():
    sources = {name: tf.Variable(tf.zeros((3, 2))) for name in ("table", "dense", "unused")}
    grace = grace_from_params("none")

    def step(as_dense):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(sources["table"], [RANK, 2])) + tf.reduce_sum(sources["dense"]) * RANK
        means = api.DistributedGradientTape(tape, grace, "", "", as_dense).gradient(loss, sources)
        return means["table"], means["dense"], means["unused"]

    def described(table, dense, unused):
        return isinstance(table, tf.IndexedSlices), tf.convert_to_tensor(table).numpy(), dense.numpy(), unused

    return {(mode, flag): described(*wrap(step)(flag)) for mode, wrap in MODES.items() for flag in (False, True)}


def case_ranks_take_different_branches():
    left, right, table = (tf.Variable(tf.zeros(2)) for _ in range(3))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(right) * 4 if RANK else tf.reduce_sum(left) * 2 + tf.gather(table, 1) * 6
    means = api.DistributedGradientTape(tape, grace_from_params("none")).gradient(loss, [left, right, table])
    return np.stack(means)


def case_rotating_heads():
    """The sums of the results and of this rank's gradients. In the last step top-k keeps everything."""
    heads, grace = [tf.Variable(tf.zeros(SHAPE)) for _ in range(3)], top_k()
    results, computed = np.zeros((2, 3, *SHAPE))
    for step in range(7):
        used = [(step + RANK * (step % 2)) % 3] if step < 6 else range(3)
        grace.compressor.compress_ratio = 0.25 if step < 6 else 1
        slope = gradient(SHAPE, RANK, step)
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(heads[head] * slope) for head in used)
        computed[used] += slope
        for total, mean in zip(results, api.DistributedGradientTape(tape, grace).gradient(loss, heads)):
            total += 0 if mean is None else mean.numpy()
    return results, computed


def v1_training(grace, steps, restore=None, save=None):
    with tf.Graph().as_default(), session() as running:
        variables = [v1.Variable(tf.fill(SHAPE, float(RANK)), name="w") for _ in range(2)]
        fed = v1.placeholder(tf.float32, (2, *SHAPE))
        optimizer = api.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), grace=grace)
        train = optimizer.minimize(loss_with(variables, tf.unstack(fed)))
        saver, hook = v1.train.Saver(), api.BroadcastGlobalVariablesHook(0)
        hook.begin()
        running.run(v1.global_variables_initializer())
        if restore:
            saver.restore(running, restore)
        hook.after_create_session(running, None)
        for step in steps:
            running.run(train, {fed: inputs(step)})
        if save:
            saver.save(running, save)
        return np.stack(running.run(variables))


def case_v1_optimizer():
    path = str(FOLDER / f"saver{RANK}")
    v1_training(top_k(), range(1), save=path)
    return {
        "string": v1_training("topk:0.25", range(STEPS)),
        "resumed": v1_training(top_k(), range(1, STEPS), restore=path),
    }


def case_stock_v1_optimizer():
    return v1_training(None, range(STEPS))


def resumed(make_grace):
    grace = make_grace()
    before = run_steps(tape_step(equally_named(), grace), range(1))
    path = tf.train.Checkpoint(grace=grace).write(str(FOLDER / f"checkpoint{RANK}"))
    grace = make_grace()
    tf.train.Checkpoint(grace=grace).read(path).assert_consumed()
    after = run_steps(tf.function(tape_step(equally_named(), grace)), range(1, STEPS))
    return np.concatenate([before, after], axis=1)


def case_checkpoint():
    return {"built-in": resumed(top_k), "own": resumed(lambda: Allgather(TopKCompressor(0.25), Leftovers()))}


def case_two_optimizers_in_one_run():
    with tf.Graph().as_default(), session() as running:
        variables, fed = equally_named(), [v1.placeholder(tf.float32, SHAPE) for _ in range(2)]
        # Each rank has the other gradient ready first.
        slopes = [tf.py_function(late, [f], tf.float32) if i == RANK else f for i, f in enumerate(fed)]
        trains = [
            api.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), top_k()).minimize(
                loss_with([variable], [slope])
            )
            for variable, slope in zip(variables, slopes)
        ]
        running.run(v1.global_variables_initializer())
        for step in range(STEPS):
            running.run(trains, dict(zip(fed, inputs(step))))
        return {"session": np.stack(running.run(variables))}


def late(tensor):
    time.sleep(0.05)
    return tensor


class LargestQuarter(Compressor):
    def compress(self, tensor, name):
        flat = tf.reshape(tensor, [-1])
        _, indices = tf.math.top_k(tf.abs(flat), flat.shape[0] // 4)
        return [tf.gather(flat, indices), indices], tf.shape(tensor)

    def decompress(self, tensors, shape):
        values, indices = tensors
        return tf.reshape(tf.scatter_nd(indices[:, None], values, [tf.reduce_prod(shape)]), shape)


class Leftovers(Memory):
    def __init__(self):
        self.residuals = {}

    def compensate(self, tensor, name):
        if name not in self.residuals:
            self.residuals[name] = tf.Variable(tf.zeros_like(tensor), trainable=False)
        return tensor + self.residuals[name]

    def update(self, tensor, name, compressor, tensor_compressed, ctx):
        return [self.residuals[name].assign(tensor - compressor.decompress(tensor_compressed, ctx))]


class DenseOnTheWire(Communicator):
    def send_receive(self, tensors, ctx):
        return allreduce(self.compressor.decompress(tensors, ctx))


def case_own_compressor():
    return in_both_modes(lambda: Allgather(LargestQuarter(), ResidualMemory(), api.size()))


def case_own_memory():
    return in_both_modes(lambda: Allgather(TopKCompressor(0.25), Leftovers()))


def case_own_communicator():
    return in_both_modes(lambda: DenseOnTheWire(LargestQuarter(), Leftovers()))


def case_plain_objects():
    names = []

    class Unnamed:
        def step(self, tensor):
            return tensor * 2

    class Named:
        def step(self, tensor, name):
            names.append(name)
            return tensor * 2

    with mock.patch.dict(sys.modules, {name: None for name in sys.modules if name.startswith("grace_dl")}):
        return [run_steps(tape_step(equally_named(), grace)) for grace in (Unnamed(), Named())], names


def case_communicators():
    specs = ["topk:0.25,communicator=broadcast", "fp16", "powersgd:2", "threshold:1.0"]
    specs += ["efsignsgd,communicator=alltoall"] if UPSTREAM == "horovod" else []
    return {spec: run_steps(tf.function(tape_step(equally_named(), grace_from_params(spec)))) for spec in specs}


def case_powersgd_signature():
    compressor = PowerSGDCompressor(0.9, api.size())
    rank_one = tf.constant(np.outer(np.arange(1, 9), np.arange(1, 7)), tf.float32)
    return compressor.decompress(*compressor.compress(rank_one, "w")).numpy()


def case_signatures():
    functions = [allreduce, api.DistributedOptimizer, api.DistributedGradientTape]
    functions += [
        getattr(m, name) for m in (keras_api, tf_keras_api) for name in ("DistributedOptimizer", "load_model")
    ]
    return ["grace" in inspect.signature(function).parameters for function in functions]


def case_refusals():
    tensor, tape, plain = tf.ones(4), tf.GradientTape(), v1.train.GradientDescentOptimizer(1.0)
    fp16, vote, grace = api.Compression.fp16, grace_from_params("signsgd"), top_k()
    failures = {
        "compression in allreduce": failure(allreduce, tensor, top_k(), compression=fp16),
        "compression in the tape": failure(api.DistributedGradientTape, tape, top_k(), compression=fp16),
        "compression in the optimizer": failure(api.DistributedOptimizer, plain, top_k(), compression=fp16),
        "compression in Keras": failure(
            keras_api.DistributedOptimizer, tf.keras.optimizers.SGD(), top_k(), compression=fp16
        ),
        "adasum": failure(api.DistributedOptimizer, plain, top_k(), op=api.Adasum),
        "string in allreduce": failure(allreduce, tensor, grace="topk:0.01"),
        "string in the tape": failure(api.DistributedGradientTape, tape, grace="topk:0.01"),
        "misspelt string": failure(api.DistributedOptimizer, plain, grace="topq:0.01"),
        "compressor for a communicator": failure(api.DistributedOptimizer, plain, TopKCompressor(0.1)),
        "unnamed": failure(allreduce, tensor, top_k()),
        "unnamed step": failure(top_k().step, tensor),
        "sum of a vote": failure(allreduce, tensor, vote, False),
        "xla": failure(tf.function(lambda: allreduce(tensor, grace), jit_compile=True)),
        "other framework": failure(top_k().bind, UPSTREAM, framework="torch"),
    }
    if UPSTREAM == "horovod":
        failures["option"] = failure(api.DistributedGradientTape, tape, top_k(), groups=2)
    else:
        with mock.patch.dict(os.environ, BYTEPS_ENABLE_ASYNC="1"):
            failures["option"] = failure(api.DistributedOptimizer, plain, top_k())
    return failures


def case_ranks_disagree():
    grace = grace_from_params(f"topk:{0.25 * (RANK + 1)}")
    return failure(run_steps, tf.function(tape_step(equally_named(), grace)))

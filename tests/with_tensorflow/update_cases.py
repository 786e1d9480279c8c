"""Keras 3 with `every`, on one rank. update_statement.py has the same training in NumPy."""

import keras
import numpy as np
import tensorflow as tf
import update_statement as stated
from ranks import FOLDER, RANK, UPSTREAM, api, barrier, failure, keras_api

from grace_dl.tensorflow.helper import grace_from_params

SPEC = "topk:0.25,every=2,outer_lr=0.7,timeout=60"
ALL, EARLY, LATE = range(stated.STEPS), range(3), range(3, stated.STEPS)


def network():
    # With neither gamma nor beta, nothing that the optimizer is given leads to this layer.
    norm = keras.layers.BatchNormalization(momentum=stated.DECAY, epsilon=stated.EPSILON, center=False, scale=False)
    model = keras.Sequential([keras.Input((stated.INPUTS,)), norm, keras.layers.Dense(stated.OUTPUTS, use_bias=False)])
    model.layers[1].kernel.assign(stated.first_kernel(RANK))
    return model


def sgd(**options):
    return keras.optimizers.SGD(stated.RATE, momentum=stated.MOMENTUM, **options)


def wrapped(spec=SPEC, **options):
    return keras_api.DistributedOptimizer(sgd(**options), spec)


def compiled(optimizer=None, **options):
    model = network()
    model.compile(optimizer or wrapped(), "mse", **options)
    return model


def weights(model):
    mean, variance, kernel = model.get_weights()
    return [kernel, mean, variance]


def fit(model, steps=ALL, overflows=(), **options):
    x, y = (np.stack(parts) for parts in zip(*(stated.batch(RANK, step) for step in steps)))
    y[[step for rank, step in overflows if rank == RANK]] = np.inf
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)), shuffle=False, verbose=0, **options)
    return weights(model)


def step_of(model, optimizer):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


def loop(model, optimizer=None, steps=ALL, mode=lambda step: step):
    step = mode(step_of(model, optimizer or model.optimizer))
    for number in steps:
        step(*stated.batch(RANK, number))
    return weights(model)


def case_updates_every_way():
    def unrolled(model, optimizer):
        tf.function(lambda: loop_in_graph(step_of(model, optimizer)), autograph=False)()
        return weights(model)

    def loop_in_graph(step):
        for number in ALL:
            step(*map(tf.constant, stated.batch(RANK, number)))

    return {
        "fit, with the callback": fit(compiled(), callbacks=[keras_api.callbacks.BroadcastGlobalVariablesCallback(0)]),
        "fit, eager": fit(compiled(run_eagerly=True)),
        "fit, steps_per_execution": fit(compiled(steps_per_execution=stated.STEPS)),
        "loop": loop(network(), api.DistributedOptimizer(sgd(), grace=SPEC)),
        "all steps in one graph": unrolled(network(), wrapped()),
    }


def case_updates_overlapped():
    return loop(network(), wrapped(SPEC + ",overlap=true,outer_momentum=0.6"), mode=tf.function)[stated.KERNEL]


def case_updates_shared_and_settled():
    model = compiled()
    before = loop(model)
    with model.optimizer.grace.shared_weights():
        shared = weights(model)[stated.KERNEL]
    after = weights(model)
    model.optimizer.grace.settle()
    return before, shared, after, weights(model), model.optimizer.grace.stats()["steps"]


def case_updates_one_rank_overflows():
    model = compiled(keras.optimizers.LossScaleOptimizer(wrapped(), initial_scale=4.0))
    return fit(model, overflows=[(1, 3)]), float(model.optimizer.dynamic_scale.numpy())


def case_updates_accumulated():
    results = [
        loop(network(), wrapped(gradient_accumulation_steps=3), mode=mode) for mode in (tf.function, lambda f: f)
    ]
    if UPSTREAM == "horovod":
        options = {"backward_passes_per_step": 3, "average_aggregated_gradients": True}
        results.append(loop(network(), api.DistributedOptimizer(sgd(), SPEC, **options), mode=tf.function))
    return [result[stated.KERNEL] for result in results]


def case_updates_accumulated_with_an_overflow():
    optimizer = keras.optimizers.LossScaleOptimizer(wrapped(gradient_accumulation_steps=3), initial_scale=4.0)
    return fit(compiled(optimizer, run_eagerly=True), overflows=[(1, 2)])[stated.KERNEL]


def case_updates_after_new_weights():
    other, path = network(), FOLDER / f"updates-other-{RANK}.weights.h5"
    other.layers[1].kernel.assign(stated.first_kernel(5))
    other.save_weights(path)

    def broadcast(model):
        if RANK == 0:
            model.layers[1].kernel.assign(other.layers[1].kernel)
        api.broadcast_variables(model.weights, 0)

    ways = {
        "set_weights": lambda model: model.set_weights(other.get_weights()),
        "a layer's set_weights": lambda model: model.layers[1].set_weights(other.layers[1].get_weights()),
        "load_weights": lambda model: model.load_weights(path),
        "broadcast_variables": broadcast,
        "broadcast_variables in a graph": lambda model: tf.function(lambda: broadcast(model), autograph=False)(),
    }
    results = {}
    for way, replace in ways.items():
        model, optimizer = network(), wrapped()
        loop(model, optimizer, EARLY)
        replace(model)
        results[way] = loop(model, optimizer, LATE)[stated.KERNEL]
    return results


def case_updates_resume():
    spec = SPEC + ",overlap=true,outer_momentum=0.6"
    model, path = compiled(wrapped(spec)), str(FOLDER / f"updates-{RANK}")
    loop(model, steps=EARLY)
    model.save(path + ".keras")
    model.save_weights(path + ".weights.h5")
    tf.train.Checkpoint(model=model).write(path)

    by_weights, by_checkpoint = compiled(wrapped(spec)), compiled(wrapped(spec))
    by_weights.optimizer.build(by_weights.trainable_weights)
    by_weights.load_weights(path + ".weights.h5")
    tf.train.Checkpoint(model=by_checkpoint).read(path).expect_partial()
    loaded = keras_api.load_model(path + ".keras", grace=spec)
    resumed = {"load_model": loaded, "load_weights": by_weights, "tf.train.Checkpoint": by_checkpoint}
    return loop(model, steps=LATE), {how: loop(each, steps=LATE) for how, each in resumed.items()}


def case_updates_from_the_file_of_rank_0():
    model, path = compiled(), str(FOLDER / "updates-root.keras")
    loop(model, steps=EARLY)
    if RANK == 0:
        model.save(path)
    barrier()
    results = {}
    for who, loads in {"all": True, "rank 0": RANK == 0}.items():
        model = keras_api.load_model(path, grace=SPEC) if loads else compiled()
        model.run_eagerly = True
        fit(model, LATE, callbacks=[] if who == "all" else [keras_api.callbacks.BroadcastGlobalVariablesCallback(0)])
        with model.optimizer.grace.shared_weights():
            results[who] = weights(model)[stated.KERNEL], model.optimizer.grace.stats()["steps"]
    return results


def case_updates_wrapped_again():
    model = compiled()
    loop(model, steps=EARLY)
    earlier = model.optimizer
    model.optimizer = keras_api.DistributedOptimizer(earlier, earlier.grace)
    return loop(model, steps=LATE), failure(loop, model, earlier)


def case_updates_after_unfreezing():
    grace = grace_from_params("none,every=2,outer_lr=1")
    layers = [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dense(stated.OUTPUTS)]
    model, results = keras.Sequential([keras.Input((stated.INPUTS,)), *layers]), []
    for trainable in (False, True):
        layers[0].trainable = layers[1].trainable = trainable
        step = step_of(model, keras_api.DistributedOptimizer(keras.optimizers.Adam(0.1), grace))
        for number in range(2):
            step(*stated.batch(RANK, number))
        results.append(model.get_weights())
    return results


def case_updates_refused():
    def with_tape():
        variable = tf.Variable([1.0])
        with tf.GradientTape() as tape:
            loss = variable * variable
        api.DistributedGradientTape(tape, grace_from_params(SPEC)).gradient(loss, [variable])

    v1 = api.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(0.1), SPEC)
    variable = tf.Variable([1.0])
    return {
        "every": [
            failure(with_tape),
            failure(v1.minimize, lambda: variable * variable, var_list=[variable]),
            failure(tf.function(grace_from_params(SPEC).step).get_concrete_function, tf.ones(2)),
        ],
        "op": [failure(api.DistributedOptimizer, sgd(), grace=SPEC, op=api.Sum)],
        "jit_compile=False": [failure(fit, compiled(jit_compile=True))],
    }


if UPSTREAM == "horovod":

    def case_updates_elastic_rollback():
        model = compiled()
        loop(model, steps=EARLY)
        state = api.elastic.TensorFlowKerasState(model)
        state.commit()
        first = loop(model, steps=LATE)
        state.restore()
        return first, loop(model, steps=LATE)

    def case_updates_local_variable():
        model = keras.Sequential([keras.Input((stated.INPUTS,)), keras.layers.Dense(stated.OUTPUTS)])
        optimizer = wrapped("none,every=1,outer_lr=1")
        optimizer.register_local_var(model.layers[0].bias)
        step_of(model, optimizer)(*stated.batch(RANK, 0))
        return model.get_weights()

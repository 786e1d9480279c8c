"""Options that only Horovod has, on one rank."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras_cases import compiled, fit, weights
from ranks import FOLDER, RANK, api, barrier, keras_api, tf_keras_api, top_k
from tensorflow_cases import (
    MODES,
    SHAPE,
    equally_named,
    in_both_modes,
    inputs,
    loss_with,
    run_steps,
    session,
    tape_step,
)

from grace_dl.tensorflow.helper import grace_from_params
from support.known_gradients import STEPS

v1 = tf.compat.v1


def case_predivide():
    return in_both_modes(top_k, gradient_predivide_factor=4.0)


def case_backward_passes():
    """Each step's gradient arrives in two halves."""
    results = {}
    for mode, wrap in MODES.items():
        variables, grace = [keras.Variable(np.zeros(SHAPE, np.float32)) for _ in range(2)], top_k()
        optimizer = tf_keras_api.DistributedOptimizer(keras.optimizers.SGD(1.0), grace, backward_passes_per_step=2)
        optimizer.build(variables)
        apply = wrap(optimizer.apply)
        for step in np.repeat(range(STEPS), 2):
            apply([tf.constant(slope / 2) for slope in inputs(step)])
        results[mode] = np.stack([variable.numpy() for variable in variables]), grace.stats()["steps"]

    with tf.Graph().as_default(), session() as running:
        variables, grace, fed = equally_named(), top_k(), v1.placeholder(tf.float32, (2, *SHAPE))
        optimizer = api.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), grace, backward_passes_per_step=2)
        train = optimizer.minimize(loss_with(variables, tf.unstack(fed)), v1.train.get_or_create_global_step())
        running.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        for step in np.repeat(range(STEPS), 2):
            running.run(train, {fed: np.stack(inputs(step)) / 2})
        results["session"] = np.stack(running.run(variables)), grace.stats()["steps"]
    return results


def case_backward_passes_with_ema():
    """The optimizer is wrapped when it is built already. Four passes of 1/4 move the weight by 1."""
    variable = keras.Variable([8.0])
    optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
    optimizer.build([variable])
    optimizer = tf_keras_api.DistributedOptimizer(optimizer, backward_passes_per_step=4)
    apply = tf.function(optimizer.apply)
    for _ in range(4):
        apply([tf.constant([0.25])])
    trained = variable.numpy().item()
    optimizer.finalize_variable_values([variable])
    return trained, variable.numpy().item(), int(optimizer.iterations.numpy())


def case_local_layers():
    """Their weights and slots stay each rank's own, also under a loss scale."""
    model = compiled(None, seed=RANK)
    local = model.layers[1]
    adam = keras.optimizers.Adam(0.0)
    optimizer = keras.optimizers.LossScaleOptimizer(adam)
    optimizer.build(model.trainable_weights)
    adam._momentums[2].assign(tf.fill((8, 1), 1e6 * RANK))
    optimizer = keras_api.PartialDistributedOptimizer(optimizer, local_layers=[local])
    model.compile(optimizer, "mse", run_eagerly=True)
    fit(model, callbacks=[keras_api.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local.weights)])
    slots = [slot.numpy() for slot in optimizer.inner_optimizer._momentums]
    return weights(model.layers[0]), weights(local), slots


def case_best_model_checkpoint():
    """The second epoch climbs, so the first is the best."""
    folder = FOLDER / f"best{RANK}"
    folder.mkdir()
    callbacks = [
        keras_api.callbacks.BestModelCheckpoint(monitor="loss"),
        tf_keras_api.callbacks.BestModelCheckpoint(monitor="loss", filepath=folder / "given.keras"),
        tf_keras_api.callbacks.BestModelCheckpoint(monitor="loss", save_weights_only=True),
    ]
    callbacks[2].filepath = folder / "later.weights.h5"
    by_epoch = []
    model = compiled(keras_api.DistributedOptimizer(keras.optimizers.SGD(), top_k()), run_eagerly=True)
    callbacks.append(keras.callbacks.LearningRateScheduler(lambda epoch: -0.5 if epoch else 0.01))
    callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: by_epoch.append(weights(model))))
    before = os.getcwd()
    os.chdir(folder)
    try:
        fit(model, callbacks=[keras_api.callbacks.MetricAverageCallback(), *callbacks], epochs=2)
    finally:
        os.chdir(before)
    saved = {}
    for path in folder.iterdir():
        model.load_weights(path)
        saved[path.name] = weights(model)
    return by_epoch, saved


def case_local_variables():
    results = []
    for grace in (None, grace_from_params("none")):
        shared, local = (keras.Variable(np.zeros(1, np.float32)) for _ in range(2))
        optimizer = tf_keras_api.DistributedOptimizer(keras.optimizers.SGD(1.0), grace=grace)
        optimizer.register_local_var(local)
        optimizer.apply([tf.constant([2.0 + 2 * RANK])] * 2, [shared, local])
        results.append([shared.numpy().item(), local.numpy().item()])
    return results


def case_process_set():
    grace = grace_from_params("topk:1,communicator=broadcast")
    means = run_steps(tape_step(equally_named(), grace, process_set=api.add_process_set([1])))
    barrier()
    return means


def case_sync_batch_norm():
    model = keras.Sequential([keras.Input((1,)), api.SyncBatchNormalization(epsilon=0.0)])
    return model(tf.fill((2, 1), float(RANK)), training=True).numpy()


def case_elastic_rollback():
    """As `hvd.elastic.run` does it, but for the restart: after `restore`, the same steps give the same weights."""
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    optimizer = tf_keras_api.DistributedOptimizer(keras.optimizers.SGD(), grace="topk:0.25")
    model.compile(optimizer, "mse", jit_compile=False)
    inputs = tf.random.stateless_normal((4, 8), (RANK, 0))

    def two_steps():
        for _ in range(2):
            model.train_on_batch(inputs, tf.ones((4, 4)))
        return model.get_weights()[0], model.optimizer.grace.state_dict()["checksum"]

    two_steps()
    state = tf_keras_api.elastic.KerasState(model)
    state.sync()
    state.commit()
    first = two_steps()
    state.restore()
    state.sync()
    return first, two_steps()


def case_elastic_state():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(), "mse")
    if RANK == 0:
        model.train_on_batch(tf.ones((1, 2)), tf.ones((1, 1)))
    state = tf_keras_api.elastic.KerasState(model, epoch=RANK)
    state.sync()
    return model.get_weights()[0], state.epoch, [variable.numpy() for variable in model.optimizer.variables]

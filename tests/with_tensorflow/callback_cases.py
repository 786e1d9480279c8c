"""The broadcast and learning-rate callbacks of Keras 3, on one rank."""

import warnings

import keras
import numpy as np
import tensorflow as tf
from keras_cases import BATCH, compiled, data, fit, network, weights
from ranks import FOLDER, RANK, failure, keras_api, tf_keras_api
from wrapping_cases import Halving, scaled, state, wrap

broadcast = tf_keras_api.callbacks.BroadcastGlobalVariablesCallback


def unbuilt(seed):
    return keras.Sequential([keras.layers.Dense.from_config(layer.get_config()) for layer in network(seed).layers])


class TwoPlayers(keras.Model):
    """Like a GAN, it has no `call`, and an optimizer for each part."""

    def __init__(self, seed, grace):
        super().__init__()
        self.first, self.second = unbuilt(seed).layers
        self.first_optimizer = wrap(keras.optimizers.Adam(0.01), grace=grace)
        self.second_optimizer = wrap(keras.optimizers.Adam(0.02), grace=grace)

    def train_step(self, batch):
        for layer, optimizer in [(self.first, self.first_optimizer), (self.second, self.second_optimizer)]:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.second(self.first(batch[0])) - batch[1]) ** 2)
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return {"loss": loss}


def case_broadcast_comes_first():
    """Ranks that start apart must end where they would have, had all started as the root did."""

    def sequential(make, **options):
        def build(seed, grace):
            model = make(seed)
            model.compile(wrap(keras.optimizers.Adam(0.01 * (1 + seed)), grace=grace), "mse", **options)
            return model

        return build

    def two_players(seed, grace):
        model = TwoPlayers(seed, grace)
        model.compile()
        return model

    results = {}
    for label, (build, grace) in {
        "built": (sequential(network), "topk:0.25"),
        "not built": (sequential(unbuilt, steps_per_execution=2), None),
        "not built, eager": (sequential(unbuilt, run_eagerly=True), "topk:0.25"),
        "own train_step": (two_players, "topk:0.25"),
    }.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The first step created weights")
            results[label] = fit(build(RANK, grace), callbacks=[broadcast(1)]), fit(build(1, grace))
    return results


def case_broadcast_after_loading_on_the_root():
    def new(make, grace, seed=1):
        model = make(seed)
        model.compile(wrap(scaled(keras.optimizers.Adam(0.01)), grace=grace), "mse")
        return model

    path = str(FOLDER / f"root{RANK}")
    model = new(network, None, seed=0)
    fit(model)
    model.save(path + ".keras")
    tf.train.Checkpoint(model=model).write(path)
    expected = fit(model), state(model.optimizer)

    def restored():
        model = new(network, None)
        tf.train.Checkpoint(model=model).read(path)
        return model

    results = {}
    for label, (root, other) in {
        "load_model": (lambda: keras_api.load_model(path + ".keras"), lambda: new(network, None)),
        "not built": (lambda: keras_api.load_model(path + ".keras", "none"), lambda: new(unbuilt, "none")),
        "tf.train.Checkpoint": (restored, lambda: new(network, None)),
    }.items():
        model = other() if RANK else root()
        results[label] = fit(model, callbacks=[broadcast(0)]), state(model.optimizer)
    return expected, results


def case_broadcast_between_unlike_ranks():
    sgd = keras.optimizers.SGD
    wider = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2 + RANK), keras.layers.Dense(1)])
    wider.compile(wrap(sgd()), "mse")
    models = {
        "weights": wider,
        "class": compiled(wrap(keras.optimizers.Adam() if RANK else sgd())),
        "momentum": compiled(wrap(sgd(momentum=0.5 if RANK else 0.9))),
        "schedule": compiled(wrap(sgd(Halving(0.1) if RANK else 0.1))),
        "the schedule's settings": compiled(wrap(sgd(Halving(0.1 * (1 + RANK))))),
        "wrapping": compiled(wrap(sgd()) if RANK else sgd()),
    }
    return {label: failure(fit, model, callbacks=[broadcast(0)]) for label, model in models.items()}


def case_one_callback_for_two_models():
    callback = broadcast(0)
    return [fit(compiled(wrap(keras.optimizers.SGD(0.1)), seed=RANK), callbacks=[callback]) for _ in range(2)]


def case_broadcast_with_a_plain_optimizer():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for optimizer in (keras.optimizers.SGD(), scaled(wrap(keras.optimizers.SGD()))):
            fit(compiled(optimizer, run_eagerly=True), callbacks=[broadcast(0)])
    return sum("exchanges no gradients" in str(warning.message) for warning in caught)


def case_broadcast_of_weights_that_come_late():
    model = TwoPlayers(RANK, None)
    model.compile(run_eagerly=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained = fit(model, callbacks=[broadcast(0)])
    return trained, sum("Build all layers before training" in str(warning.message) for warning in caught)


def case_broadcast_in_a_loop_of_ones_own():
    model = compiled(wrap(keras.optimizers.Adam(0.01)), seed=RANK, run_eagerly=True)
    callbacks = keras.callbacks.CallbackList([broadcast(0)], model=model)
    callbacks.on_train_batch_begin(0)
    before = weights(model)
    model.train_on_batch(*(part[:BATCH] for part in data()))
    callbacks.on_train_batch_end(0)
    return before, weights(network(0)), weights(model)


def case_rate_callbacks():
    model = compiled(wrap(keras.optimizers.SGD(0.1 * (1 + RANK))), run_eagerly=True)
    halve = keras_api.callbacks.LearningRateScheduleCallback(initial_lr=0.1, multiplier=lambda epoch: 0.5**epoch)
    seen = []
    look = keras.callbacks.LambdaCallback(on_train_begin=lambda _: seen.append(model.optimizer.learning_rate.numpy()))
    fit(model, callbacks=[broadcast(0), look, halve], epochs=2)
    scheduled = compiled(wrap(keras.optimizers.SGD(Halving(0.1))))
    return np.array(seen + model.history.history["lr"]), failure(fit, scheduled, callbacks=[halve])

"""A wrapped Keras optimizer stays the user's optimizer, on one rank.

Both ranks train on the same data, so the mean gradient is each rank's own, and an unwrapped optimizer is the oracle.
"""

import contextlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_cases import compiled, data, fit, network, weights
from ranks import FOLDER, RANK, api, failure, keras_api, tf_keras_api, top_k

from support.known_gradients import gradient

wrap = tf_keras_api.DistributedOptimizer
GRACES = {"stock": None, "grace": "none"}


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """It has no config, and is not registered."""

    def __init__(self, first):
        self.first = first

    def __call__(self, step):
        return self.first / 2 ** tf.cast(step, tf.float32)


@keras.saving.register_keras_serializable("tests")
class RegisteredHalving(Halving):
    def get_config(self):
        return {"first": self.first}


class Damped(keras.optimizers.SGD):
    """Its config lacks its required argument, an attribute and a variable, and its rate refers to itself."""

    def __init__(self, damping, gain):
        super().__init__(lambda: 0.1 / tf.cast(self.iterations + 1, tf.float32), momentum=0.9)
        self.damping, self.gain, self.sign = damping, gain, 1.0
        self.counts = {"updates": self.add_variable((), "ones", name="updates")}

    def update_step(self, gradient, variable, learning_rate):
        factor = self.sign * self.damping * self.gain / self.counts["updates"]
        self.counts["updates"].assign_add(1)
        super().update_step(gradient * factor, variable, learning_rate)


def damped():
    optimizer = Damped(0.5, keras.Variable(1.0))
    optimizer.sign = -1.0
    return optimizer


def decaying():
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=5.0, global_clipnorm=0.1, use_ema=True, ema_momentum=0.5)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


def counted_ahead():
    optimizer = keras.optimizers.Adam(RegisteredHalving(0.5))
    optimizer.iterations.assign(3)
    return optimizer


def split(inner=lambda optimizer: optimizer):
    parts = {".*bias": inner(keras.optimizers.SGD(0.1, momentum=0.9))}
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(inner(keras.optimizers.Adam(0.01)), parts))


def scaled(inner):
    return keras.optimizers.LossScaleOptimizer(inner, initial_scale=4.0, dynamic_growth_steps=2)


OPTIMIZERS = {
    "subclass": damped,
    "schedule": lambda: keras.optimizers.Adam(Halving(0.1)),
    "step count": counted_ahead,
    "decay, clipping and EMA": decaying,
    "accumulation": lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "loss scale": lambda: scaled(damped()),
    "several": split,
}


def state(optimizer):
    return np.concatenate([np.ravel(variable.numpy()) for variable in optimizer.variables])


def apply_steps(optimizer, model, steps=range(4)):
    for step in steps:
        slopes = [tf.constant(gradient(tuple(weight.shape), 0, step)) for weight in model.trainable_weights]
        optimizer.apply(slopes, model.trainable_weights)
    optimizer.finalize_variable_values(model.trainable_weights)
    return np.concatenate([weights(model), state(optimizer)])


def case_wrapped_equals_unwrapped():
    results = {}
    for name, make in OPTIMIZERS.items():
        expected, model = make(), network()
        apply_steps(expected, model, range(3))
        expected = apply_steps(expected, model, range(3, 6))
        for label, grace in GRACES.items():
            for when in ("new", "trained"):
                plain, model = make(), network()
                optimizer = wrap(plain, grace=grace) if when == "new" else plain
                apply_steps(optimizer, model, range(3))
                optimizer = optimizer if when == "new" else wrap(plain, grace=grace)
                assert isinstance(optimizer, type(plain))
                results[name, label, when] = apply_steps(optimizer, model, range(3, 6)), expected
    return results


def case_shared_with_the_user():
    plain = damped()
    optimizer, model = wrap(plain), network()
    plain.gain.assign(0.0)
    return weights(model), apply_steps(optimizer, model)[: len(weights(model))]


def case_one_optimizer_for_two_models():
    def results(make):
        plain = make()
        first, second = wrap(plain), wrap(plain, "none")
        return [apply_steps(optimizer, network()) for optimizer in (first, second, plain, make())]

    return [results(damped), results(split)]


def case_wrapped_twice():
    first, second, third = top_k(), top_k(), top_k()
    results = {"once": apply_steps(wrap(keras.optimizers.Adam(0.01), top_k()), network())}
    results["twice"] = apply_steps(wrap(wrap(keras.optimizers.Adam(0.01), first), second), network())
    results["nested"] = apply_steps(wrap(split(lambda optimizer: wrap(optimizer, first)), third), network())
    without = wrap(wrap(scaled(keras.optimizers.Adam()), first))
    assert without.grace is None and not hasattr(without.inner_optimizer, "grace_state")
    return results, [grace.stats()["steps"] for grace in (first, second, third)]


def case_wrapped_after_fit():
    """Without a new `compile`. The ranks' data differ, so only an exchange keeps their weights equal."""
    results = {}
    for label, grace in GRACES.items():
        model = compiled(keras.optimizers.Adam(0.01))
        fit(model, data(0))
        model.optimizer = wrap(model.optimizer, grace=grace)
        results[label] = fit(model), int(model.optimizer.iterations.numpy())
    model = compiled(keras.optimizers.SGD(0.1))
    fit(model, data(0))
    model.optimizer = wrap(keras.optimizers.Adam(0.01))
    fit(model)
    results["a new optimizer"] = fit(model), int(model.optimizer.iterations.numpy())
    return results


def case_warnings_of_what_would_be_ignored():
    def warned(action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
        return [str(each.message) for each in caught if each.category is UserWarning]

    optimizer = wrap(keras.optimizers.SGD(), top_k())
    apply_steps(optimizer, network())
    return {
        "keeping": warned(lambda: wrap(optimizer, optimizer.grace)) + warned(lambda: wrap(keras.optimizers.SGD(), "")),
        "now lost": warned(lambda: wrap(optimizer, top_k())),
        "has no effect": warned(lambda: setattr(optimizer, "grace", top_k())),
        "taken as a name": warned(lambda: wrap(keras.optimizers.SGD(), "topk 0.01")),
    }


def case_loaded_then_wrapped():
    path, again = FOLDER / f"plain{RANK}.keras", FOLDER / f"again{RANK}.keras"
    model = compiled(scaled(keras.optimizers.Adam(RegisteredHalving(0.1))), run_eagerly=True)
    fit(model, data(0))
    model.save(path)
    expected, results = [fit(model, data(0)), fit(model, data(0))], {}
    for label, grace in GRACES.items():
        model = keras.models.load_model(path)
        model.compile(wrap(model.optimizer, grace=grace), "mse", run_eagerly=True)
        results[label] = [fit(model, data(0))]
        model.save(again)
        results[label].append(fit(keras_api.load_model(again, grace=grace), data(0)))
    return expected, results


def case_restored_then_wrapped():
    """The slots wait in the checkpoint until the optimizer is built."""
    model, optimizer = network(), keras.optimizers.Adam(0.01)
    apply_steps(optimizer, model)
    path = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(FOLDER / f"restored{RANK}"))
    results = [apply_steps(optimizer, model)]
    for change in (lambda plain: plain, wrap):
        model, optimizer = network(1), keras.optimizers.Adam(0.01)
        tf.train.Checkpoint(model=model, optimizer=optimizer).read(path)
        results.append(apply_steps(change(optimizer), model))
    return results


def case_wrapped_for_other_variables():
    """Fine-tuning: the optimizer knows only the last layer."""
    results = []
    for inherit in (True, False):
        model, optimizer = network(), keras.optimizers.Adam(Halving(0.01))
        optimizer.build(model.layers[1].weights)
        optimizer.iterations.assign(5)
        model.compile(wrap(optimizer if inherit else keras.optimizers.Adam(Halving(0.01)), top_k()), "mse")
        with pytest.warns(UserWarning, match="built for other variables") if inherit else contextlib.nullcontext():
            results.append(np.concatenate([fit(model), state(model.optimizer)]))
    return results


@keras.saving.register_keras_serializable("tests", "Alias")
class Registered(keras.optimizers.SGD):
    pass


def case_registered_class():
    optimizer = wrap(Registered(), "none")
    loaded = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    return type(optimizer).__name__, type(loaded) is Registered


def case_overflow_inside_several():
    optimizer, model = scaled(split(wrap)), network()
    optimizer.apply([tf.fill(weight.shape, np.inf if RANK else 1.0) for weight in model.weights], model.weights)
    return float(optimizer.dynamic_scale.numpy()), (weights(model) == weights(network())).all()


def case_second_argument():
    """The update that each form gives for a gradient that differs between ranks, and the steps that grace counted."""
    path = FOLDER / f"second{RANK}.keras"
    compiled(keras.optimizers.SGD(1.0)).save(path)
    slope = tf.constant(gradient((4, 8), RANK, 0))

    def update(optimizer, variable=None):
        variable = keras.Variable(tf.zeros((4, 8))) if variable is None else variable
        variable.assign(tf.zeros((4, 8)))
        optimizer.apply([slope], [variable])
        return -variable.numpy(), None if optimizer.grace is None else optimizer.grace.stats()["steps"]

    def taped(grace):
        variable = tf.Variable(tf.zeros((4, 8)))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(variable * slope)
        return api.DistributedGradientTape(tape, grace).gradient(loss, [variable])[0].numpy()

    settings = {"compressor": "topk", "compress_ratio": 0.25, "memory": "residual", "communicator": "allgather"}
    results = {}
    for label, spec in {"dict": settings, "string": "topk:0.25", "None": None, "empty": "", "off": "off"}.items():
        loaded = keras_api.load_model(path, spec)
        results[label] = [
            update(keras_api.DistributedOptimizer(keras.optimizers.SGD(1.0), spec)),
            update(api.DistributedOptimizer(keras.optimizers.SGD(1.0), spec)),
            update(wrap(keras.optimizers.SGD(1.0), grace=spec)),
            update(loaded.optimizer, loaded.weights[0]),
        ]
    assert wrap(keras.optimizers.SGD(), "MyName").grace is None
    assert all(wrap(keras.optimizers.SGD(), spec).grace.keeps_state for spec in ("efsignsgd", "Top-K"))
    dense = [taped(second) for second in (None, "", "off", "CPU:0")]
    return results, dense, [failure(taped, spec) for spec in (settings, "topk:0.25")]


def case_no_optimizer():
    return failure(wrap, "adam")

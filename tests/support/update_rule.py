"""The exchange of weight updates in plain NumPy, for all ranks in one process. It shares no code with grace_dl."""

import numpy as np

from support import reference
from support.reference import F32

#: How far a sum in 16 bits, or a factorisation in float32, may be off.
_LOOSE = {"fp16": 2e-3, "bf16": 2e-2, "powersgd": 1e-3}
_HAVE_EDGES = ("qsgd", "natural", "u8bit", "sketch")


class Rule:
    """One tensor under a spec that gives `every` and `outer_lr`. `weights` is always a list, with one for each rank."""

    def __init__(self, spec, shared, place=0):
        method, *words = spec.split(",")
        keys = dict(word.split("=") for word in words)
        self.name, self.every, self.overlap = (
            method.partition(":")[0],
            int(keys["every"]),
            keys.get("overlap") == "true",
        )
        self.rate, self.momentum = float(keys["outer_lr"]), float(keys.get("outer_momentum", 0))
        self.shared, self.velocity, self.steps, self.rounds = np.array(shared, float), 0.0, 0, 0
        #: What each rank has sent and the mean of that, until it is applied.
        self.sent = self.mean = None
        self._spec, self._place, self._seed, self._codecs = spec, place, int(keys.get("seed", 0)), {}

    def _decoded(self, update, rank, world):
        if self.name == "none" or not update.size:
            return update
        update = update.astype(F32)
        if self.name in reference.CASTS:
            return reference.CASTS[self.name](update / F32(world)) * F32(world)
        codec = self._codecs.setdefault(rank, reference.Simulation(self._spec, self._place, self._seed))
        codec.steps, codec.residual = self.rounds, F32(0)
        if self.name == "powersgd":
            return codec.step([update])
        return codec._decoded(update.ravel(), rank).reshape(update.shape)

    def send(self, weights):
        world = len(weights)
        self.sent = [self._decoded(np.asarray(own - self.shared), rank, world) for rank, own in enumerate(weights)]
        self.mean = np.mean(self.sent, 0, dtype=float)
        self.rounds += 1

    def apply(self, weights):
        if self.sent is None:
            return weights
        self.velocity = self.momentum * self.velocity + self.mean
        move = self.rate * (self.mean + self.momentum * self.velocity)
        self.shared = self.shared + move
        sent, self.sent = self.sent, None
        return [own + move - part for own, part in zip(weights, sent)]

    def after_step(self, weights):
        """The weights that the next step starts from, given those that the optimizers left."""
        self.steps += 1
        if self.steps % self.every:
            return weights
        weights = self.apply(weights)
        self.send(weights)
        return weights if self.overlap else self.apply(weights)

    def settle(self, weights):
        self.shared = np.mean(self.apply(weights), 0, dtype=float)
        return [self.shared] * len(weights)


def assert_follows(rule, steps, what=""):
    """`steps` holds for each step: the ranks' weights as the optimizers left them and after it, and the shared ones.

    Each round starts from the recorded values, so that a difference in rounding cannot grow into another selection.
    """
    for number, (stepped, weights, shared) in enumerate(steps, 1):
        where, before = f"{what} in step {number}", rule.shared
        if number % rule.every:
            _assert_close(rule, shared, before, 0, f"the shared {where}, between rounds,")
            _assert_close(rule, np.array(weights), np.array(stepped), 1e-6, f"{where}, between rounds,")
            continue
        if not rule.overlap:
            rule.send(stepped)
        expected = rule.apply(stepped)
        _assert_close(rule, shared, rule.shared, _LOOSE.get(rule.name, 1e-5), f"the shared {where}")
        # However the sum was rounded, each rank must take the shared move, less exactly what it sent.
        expected = np.array(expected) + (shared - rule.shared)
        _assert_close(rule, np.array(weights), expected, 1e-3 if rule.name == "powersgd" else 1e-5, where)
        rule.shared = np.array(shared, float)
        if rule.overlap:
            rule.send(weights)


def _assert_close(rule, actual, expected, tolerance, what):
    actual, expected = np.ravel(actual), np.ravel(expected)
    wrong = ~(np.abs(actual - expected) <= tolerance * np.abs(expected).max(initial=0))
    # A value on the edge between two codes may fall either way.
    allowed = wrong.size // 100 if rule.name in _HAVE_EDGES and tolerance > 1e-6 else 0
    assert wrong.sum() <= allowed, f"{what} has {wrong.sum()} such as {actual[wrong][:4]}, not {expected[wrong][:4]}"

"""The methods in plain NumPy, for all ranks in one process. It shares no code with grace_dl."""

import hashlib
import math
import struct

import numpy as np

F32 = np.float32


def random_words(key, indices):
    x = (np.asarray(indices, np.int64) * 0x9E3779B9 + key % 2**32).astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D) ^ np.uint32(key >> 32)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return (x ^ x >> 16).astype(np.int64)


def chances(key, count):
    return (random_words(key, np.arange(count)) >> 8) / 2**24


def make_key(seed, step, place, rank, part=0):
    digest = hashlib.blake2b(struct.pack("<Qqqqq", seed, step, place, rank, part), digest_size=8).digest()
    return int.from_bytes(digest, "little") // 2


def _only(g, positions):
    kept = np.zeros_like(g)
    kept[positions] = g[positions]
    return kept


def _largest(scores, ratio, among):
    return np.argsort(-scores, kind="stable")[: min(among, max(1, math.floor(among * ratio)))]


def topk(g, key, ratio):
    return _only(g, _largest(np.abs(g), ratio, g.size))


def narrow_topk(g, ratio, bits):
    chosen = _largest(np.abs(g), ratio, g.size)
    size = np.abs(g[chosen]).astype(float)
    low, high = size.min(), size.max()
    if bits == 2 and low < high:
        above = size > F32(size.mean())
        low, high = float(F32(size[~above].mean())), float(F32(size[above if above.any() else ~above].mean()))
        low = low if size.all() else 0.0
    levels = low + (high - low) * np.linspace(0, 1, 2 ** (bits - 1)) ** 2
    out = np.zeros_like(g)
    out[chosen] = signs(g[chosen]) * levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, size, "right")]
    return out


def randomk(g, key, ratio):
    k = max(1, math.floor(g.size * ratio))
    bounds = np.arange(k + 1) * (g.size * 2**32 // k) >> 32
    turn = random_words(key, [-1])[0] * g.size >> 32
    return _only(g, (turn + bounds[:-1] + (random_words(key, np.arange(k)) * np.diff(bounds) >> 32)) % g.size)


def threshold(g, key, least):
    return _only(g, np.abs(g) >= F32(least))


def adaq(g, key, ratio):
    out = np.zeros_like(g)
    for side in (g, -g):
        chosen = _largest(side, ratio, int((side > 0).sum()))
        out[chosen] = g[chosen].mean(dtype=float) if len(chosen) else 0
    return out


def signs(g, key=None, setting=None):
    return np.where(g >= 0, F32(1), F32(-1))


def efsignsgd(g, key, lr):
    return signs(g) * F32(np.abs(g).mean(dtype=float))


def onebit(g, key, _):
    out = np.zeros_like(g)
    for side in (g < 0, g >= 0):
        out[side] = g[side].mean(dtype=float) if side.any() else 0
    return out


def _round_at_random(g, key, scale, levels):
    exact = np.minimum(np.abs(g) / np.where(scale > 0, scale, F32(1)), 1) * F32(levels)
    return np.sign(g) * (np.floor(exact) + (chances(key, g.size) < exact % 1)) * scale / levels


def qsgd(g, key, levels, block=128):
    norms = np.array([np.linalg.norm(g[start : start + block].astype(float)) for start in range(0, g.size, block)], F32)
    return _round_at_random(g, key, np.repeat(norms, block)[: g.size], levels)


def terngrad(g, key, _):
    limit = 2.5 * g.std(dtype=float)
    clipped = np.clip(g, -limit, limit).astype(F32) if g.min() < g.max() else g
    return _round_at_random(clipped, key, np.abs(clipped).max(), 1)


def natural(g, key, _):
    size = np.abs(g).astype(float)
    if not size.any():
        return g
    smallest = 2.0 ** max(math.ceil(math.log2(size.max())) - 126, -126)
    low = np.where(size < smallest, 0, 2.0 ** (np.frexp(size)[1] - 1.0))
    high = np.where(size < smallest, smallest, 2 * low)
    return np.sign(g) * np.where(chances(key, g.size) < (size - low) / (high - low), high, low)


def _tree_value(code):
    bits = f"{code:07b}"
    zeros, low, high = bits.index("1"), 0.1, 1.0
    for bit in bits[zeros + 1 :]:
        low, high = ((low + high) / 2, high) if bit == "1" else (low, (low + high) / 2)
    return (low + high) / 2 / 10**zeros


TREE = np.array([0.0] + [_tree_value(code) for code in range(1, 128)])


def u8bit(g, key, _):
    peak = float(np.abs(g).max()) or 1.0
    return np.sign(g) * peak * TREE[np.searchsorted((TREE[1:] + TREE[:-1]) / 2, np.abs(g) / peak)]


def sketch(g, key, quantiles):
    edges = np.sort(g)[[math.ceil(g.size * (edge + 1) / quantiles) - 1 for edge in range(quantiles - 1)]]
    bins = np.searchsorted(edges, g)
    return (np.bincount(bins, g) / np.maximum(np.bincount(bins), 1))[bins]


def inceptionn(g, key, bound):
    size, coarse = np.abs(g), 2.0 ** math.floor(math.log2(2 * bound))
    fine = min(coarse, 2.0**-15)
    in_a_byte, in_two = np.rint(g / coarse), np.rint(g / fine)
    cases = [size < F32(bound), size >= 1, np.abs(in_a_byte) <= 127, np.abs(in_two) <= 32767]
    return np.select(cases, [0, g, in_a_byte * coarse, in_two * fine], g)


def to_bfloat16(g):
    fraction, exponent = np.frexp(g.astype(float))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(F32)


CASTS = {"none": lambda g: g, "fp16": lambda g: g.astype(np.float16).astype(F32), "bf16": to_bfloat16}
#: What one rank's payload decodes to: (flat tensor, random key, main setting) -> flat tensor.
DECODED = {
    **{f.__name__: f for f in (topk, randomk, threshold, adaq, efsignsgd, onebit, qsgd, terngrad, natural, u8bit)},
    **{"dgc": topk, "signsgd": signs, "signum": signs, "sketch": sketch, "inceptionn": inceptionn},
}
WITHOUT_MEMORY = {*CASTS, "signsgd", "signum", "qsgd", "terngrad", "natural", "inceptionn"}
MAIN_DEFAULTS = {"efsignsgd": 0.1, "signum": 0.9, "inceptionn": 2.0**-10}


class Simulation:
    """One tensor's exchange under a spec, with the method's default memory. Of the keys, it reads only `bits`."""

    def __init__(self, spec, place=0, seed=0, sliced=False):
        method, *keys = spec.split(",")
        self.name, _, value = method.partition(":")
        self.bits = int(dict(key.split("=") for key in keys).get("bits", 32))
        self.setting = (int(value) if value.isdigit() else float(value)) if value else MAIN_DEFAULTS.get(self.name)
        self.place, self.seed, self.sliced, self.steps = place, seed, sliced, 0
        self.residual = self.momentum = self.second_residual = F32(0)
        self.q = None

    def step(self, gradients):
        """The result, given each rank's gradient."""
        g = np.array([np.ravel(each) for each in gradients], F32)
        shape = np.shape(gradients[0])
        result = self._powersgd(g, shape) if self.name == "powersgd" else self._result(g) if g.size else g[0]
        self.steps += 1
        return np.reshape(result, shape).astype(F32)

    def _key(self, rank, part=0):
        return make_key(self.seed, self.steps, self.place, -1 if self.name in ("randomk", "powersgd") else rank, part)

    def _decoded(self, g, rank, part=0):
        if self.bits < 32 and g.size:
            return narrow_topk(g, self.setting, self.bits)
        return DECODED[self.name](g, self._key(rank, part), self.setting).astype(F32) if g.size else g

    def _slices(self, g, world):
        return np.split(g, [g.size * owner // world for owner in range(1, world)])

    def _result(self, g):
        name, world = self.name, len(g)
        if name in CASTS:
            return CASTS[name](g / F32(world)).sum(0)
        lr = F32(self.setting if name == "efsignsgd" else 1)
        if name == "signum":
            g = self.momentum = F32(self.setting) * self.momentum + F32(1 - self.setting) * g
        if name == "dgc":
            g = self.momentum = F32(0.9) * self.momentum + g
        g = self.residual + lr * g
        if self.sliced:
            pieces = [enumerate(self._slices(own, world)) for own in g]
            sent = [[self._decoded(piece, rank, 1 + owner) for owner, piece in own] for rank, own in enumerate(pieces)]
            sent = np.array([np.concatenate(own) for own in sent])
        else:
            sent = np.array([self._decoded(own, rank) for rank, own in enumerate(g)])
        if name == "dgc":
            self.momentum = np.where(sent == 0, self.momentum, F32(0))
        if name not in WITHOUT_MEMORY:
            self.residual = g - sent
        if name in ("signsgd", "signum"):
            return signs(sent.sum(0))
        mean = sum(own * F32(1 / world) for own in sent)
        if self.sliced:
            whole = self.second_residual + mean
            mean = np.concatenate(
                [self._decoded(piece, owner) for owner, piece in enumerate(self._slices(whole, world))]
            )
            self.second_residual = F32(0) if name in WITHOUT_MEMORY else whole - mean
        return mean / lr

    def _powersgd(self, g, shape):
        rank, rows = self.setting, shape[0] if shape else 1
        columns = g.shape[1] // max(rows, 1)
        if len(shape) < 2 or rank * (rows + columns) >= rows * columns:
            return g.mean(0)
        matrices = (self.residual + g.reshape(-1, rows, columns)).astype(float)
        if self.q is None:
            self.q = (chances(self._key(0), rank * columns) - 0.5).reshape(rank, columns).T
        p = np.linalg.qr((matrices @ self.q).mean(0))[0]
        self.q = (matrices.transpose(0, 2, 1) @ p).mean(0)
        self.residual = matrices - p @ self.q.T
        return p @ self.q.T


def assert_matches(actual, expected, spec, what=""):
    """To rounding. A value on the edge between two codes may fall either way, so one, or a few in 1000, may differ."""
    tolerance = {"fp16": 2e-3, "bf16": 2e-2, "powersgd": 1e-3}.get(spec.partition(":")[0].partition(",")[0], 1e-5)
    assert actual.shape == expected.shape, what
    wrong = ~(np.abs(actual - expected) <= tolerance * np.abs(expected).max(initial=0))
    few = max(wrong.size // 300, int(wrong.size >= 8))
    allowed = few if spec.startswith(("qsgd", "terngrad", "natural", "u8bit", "sketch")) else 0
    assert wrong.sum() <= allowed, f"{spec} {what}: {actual[wrong][:5]} should be {expected[wrong][:5]}"

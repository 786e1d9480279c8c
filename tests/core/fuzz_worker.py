"""The fuzzing that reaches kernels. It has a process of its own, which a stray read or write ends."""

import copy
import dataclasses
import faulthandler
import random
import resource
import sys
import warnings
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import torch

from grace_dl import GraceError
from grace_dl.dist import grace_from_params
from grace_dl.engine.gather_state import tree_from_words, tree_to_words
from grace_dl.errors import CheckpointError
from grace_dl.methods.base import Batch
from grace_dl.state.checkpoint import checksum_of, map_leaves
from grace_dl.transports.in_process import Cluster
from support.guarded import Guarded
from support.launch import serve
from support.promises import SLICED_SPECS, SPECS
from support.researchers import OwnResidual
from support.threads import on_ranks

SEED, EFFORT = map(int, sys.argv[1:3])
#: Around a vector and a block. From 65,536 values on, results are written past the caches.
SIZES = (1, 7, 31, 32, 33, 129, 2047, 2049, 4100, 67_604)
#: Settings that change the width of codes or the size of tables, some to less than a power of two.
OTHER_WIDTHS = ["qsgd:1", "qsgd:5,bucket_size=7", "qsgd:9000", "sketch:3", "sketch:100", "sketch:300", "topk:1"]
OTHER_WIDTHS += ["inceptionn:1e-7", "inceptionn:0.4", "threshold:0"]
OTHER_WIDTHS += ["topk:1,bits=32", "topk:0.3,bits=4", "topk:1e-5,bits=16", "topk:0.05,bits=32"]
CHECKPOINTED = ["topk:0.1", "dgc:0.1", "signum", "powersgd:2", "topk:0.1,communicator=alltoall"]
MODEL = {"matrix": (12, 9), "bias": (9,), "scalar": ()}
ROOMS = [Guarded() for _ in range(8)]


def damaged(array, choices, limit):
    """A copy with a few wrong bits or telling numbers, or nothing but noise."""
    array = np.array(array)
    raw = array.view(np.uint8)
    words, how = raw[: len(raw) // 4 * 4].view(np.int32), choices.randrange(5)
    if how == 0:
        raw[:] = np.random.default_rng(choices.getrandbits(32)).integers(0, 256, len(raw))
    elif how == 1:
        raw[:] = choices.choice([0, 0x7F, 0x80, 0xFF])
    for _ in range(choices.choice([1, 1, 4]) if how > 1 and len(words) else 0):
        at = choices.randrange(min(len(words), choices.choice([8, len(words)])))
        near = int(words[at]) % 2**30 + choices.choice([-1, 1])
        words[at] = choices.choice([-1, 0, limit, limit + 1, near, 2**31 - 1, -(2**31), 0x7FC00000, 0x7F800000])
    return array


def sample(spec, size):
    shape = (size // 20, 20) if size > 100 and "powersgd" in spec else (size,)
    return torch.randn(shape, generator=torch.Generator().manual_seed(size)) / 50


def payloads(spec):
    """Each field, and the output, between guards. Lengths are any that the message's own check lets through."""
    choices, outcomes = random.Random(f"{SEED}{spec}"), Counter()
    compressor = grace_from_params(spec).compressor
    for size in SIZES:
        gradient = sample(spec, size)
        tensors, (codec, job, draw) = compressor.compress(gradient, f"of {size}")
        good = [compressor.framework.to_array(tensor).ravel() for tensor in tensors]
        for _ in range(EFFORT * (12 if size < 10_000 else 4)):
            fields = [damaged(field, choices, gradient.numel()) if choices.random() < 0.6 else field for field in good]
            if codec.varying:
                limits = zip(fields, codec.lengths(gradient.shape, gradient.numel()))
                lengths = [choices.choice([len(field), len(field), choices.randint(0, most)]) for field, most in limits]
                fields = [np.resize(field, length) for field, length in zip(fields, lengths)]
            at_end = choices.random() < 0.7
            *held, out = map(Guarded.hold, ROOMS, [*fields, gradient.numpy().ravel()], [at_end] * len(ROOMS))
            try:
                # The same payload stands for up to three ranks'.
                offsets = np.zeros(choices.randint(1, 3), np.int64)
                batch = Batch(job, slice(0, 1), [out], part=draw, offsets=offsets)
                codec.decode([[field] for field in held], batch, 0.5, choices.random() < 0.5)
                outcomes["decoded"] += 1
            except GraceError:
                outcomes["refused"] += 1
            assert all(room.is_intact() for room in ROOMS[: len(held) + 1]), f"a write outside a buffer of {size}"
    return outcomes


def encodings(spec):
    """A residual from a checkpoint may hold any bits. It, the gradient and each field lie between guards."""
    choices, outcomes = random.Random(f"{SEED}{spec}"), Counter()
    compressor = grace_from_params(spec).compressor
    for size in SIZES:
        gradient = sample(spec, size)
        _, (codec, job, _) = compressor.compress(gradient, f"of {size}")
        job = dataclasses.replace(job, state=defaultdict(dict))
        empty = map(np.zeros, codec.lengths(gradient.shape, gradient.numel()), codec.field_types)
        arrays = [gradient.numpy().ravel(), np.zeros(1, np.float32), *empty]
        for _ in range(EFFORT * (4 if size < 10_000 else 2)):
            contents = [damaged(arrays[0], choices, size), *arrays]
            values, fresh, peak, *fields = map(Guarded.hold, ROOMS, contents, [choices.random() < 0.7] * len(ROOMS))
            batch = Batch(job, slice(0, 1), [values], [peak])
            if codec.takes_feed and choices.random() < 0.5:
                batch = batch._replace(feed=([peak], [fresh], 1.0, 1.0))
            else:
                job.kernels.compensate([fresh], [values], 1.0, 1.0, [peak])
            codec.encode(batch, [[field] for field in fields])
            outcomes["finite" if np.isfinite(peak[0]) else "not finite"] += 1
            assert all(room.is_intact() for room in ROOMS[: len(contents)]), f"a write outside a buffer of {size}"
    return outcomes


class Delivery:
    """A collective whose outcome is changed on the way."""

    def __init__(self, pending, change):
        self.done, self.wait, self.result = pending.done, pending.wait, lambda: change(pending.result())


def on_a_bad_wire(grace, ordered, change):
    transport = Cluster(1, ordered).transports[0]
    for verb in ("gather", "alltoall", "broadcast", "sum"):
        start = getattr(transport, verb)
        setattr(transport, verb, lambda *given, start=start: Delivery(start(*given), change))
    grace.bind(transport)
    return grace


def messages(spec, own_memory=False):
    """Whole steps, in which one collective after the check delivers damaged lengths or payloads."""
    choices, outcomes = random.Random(f"{SEED}{spec}"), Counter()
    for _ in range(15 * EFFORT):
        turns = iter(choices.choice([[False, True], [False, True], [False, False, True]]))

        def change(words, turns=turns):
            return damaged(words, choices, 108) if next(turns, False) else words

        grace = grace_from_params(f"{spec},timeout=20")
        grace.memory = OwnResidual() if own_memory else grace.memory
        try:
            means = on_a_bad_wire(grace, choices.random() < 0.5, change).step_all(gradients().items())
            assert [mean.shape for mean in means] == list(MODEL.values())
            outcomes["decoded"] += 1
        except GraceError:
            outcomes["refused"] += 1
    return outcomes


def gradients(rank=0):
    generator = torch.Generator().manual_seed(rank)
    return {name: torch.randn(shape, generator=generator) for name, shape in MODEL.items()}


def gathered_state(spec):
    def work(me):
        grace = me.make(spec)
        grace.step_all(gradients(me.rank).items())
        return map_leaves(grace.gather_state_dict(), torch.Tensor.numpy)

    return on_ranks(2, work)[0]


def places_in(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places_in(tree[key])


def edit(state, choices):
    places = [(holder, key) for holder, key in places_in(state) if key not in ("checksum", "written_by")]
    arrays = [(holder, key) for holder, key in places if isinstance(holder[key], np.ndarray)]
    holder, key = choices.choice(choices.choice([places, places, arrays or places]))
    old, (other, other_key) = holder[key], choices.choice(places)
    others = [None, True, -1, 0, 1, 3, 2**31, 2**63, 2.0, "x", [], {}, [old], {0: old}, other[other_key]]
    if isinstance(old, np.ndarray):
        others += [old.ravel()[:-1], np.tile(old, 2), old.T, old.astype(np.float64), old.astype(np.int32)] * 3
    if isinstance(old, list):
        others += [old * 2, old[::-1], old[1:]] * 3
    how = choices.randrange(8)
    if how == 0:
        del holder[key]
    elif how == 1 and isinstance(holder, dict):
        holder[f"{key}x"] = holder.pop(key)
    else:
        holder[key] = copy.deepcopy(choices.choice(others))


def checkpoints(spec):
    """Edited, and then given the right checksum. What loads must train on, and what does not must change nothing."""
    choices, outcomes, good = random.Random(f"{SEED}{spec}"), Counter(), gathered_state(spec)
    for _ in range(100 * EFFORT):
        state, transports = copy.deepcopy(good), Cluster(choices.choice([1, 1, 2])).transports
        edit(state, choices)
        state["checksum"] = checksum_of(state)
        grace = grace_from_params(spec)
        grace.bind(transports[-1])
        grace.register(gradients().items())
        before = grace.state_dict()["checksum"]
        try:
            grace.load_state_dict(state)
        except CheckpointError:
            assert grace.state_dict()["checksum"] == before
            outcomes["refused"] += 1
            continue
        if len(transports) == 1:
            assert all(mean.isfinite().all() for mean in grace.step_all(gradients().items()))
        grace.load_state_dict(grace.state_dict())
        outcomes["decoded"] += 1
    return outcomes


def checkpoints_as_bytes():
    """As TensorFlow's files hold them, and as they travel between ranks. No change gets through."""
    choices, outcomes, good = random.Random(SEED), Counter(), gathered_state("topk:0.1")
    words, grace = tree_to_words(good), grace_from_params("topk:0.1")
    for _ in range(500 * EFFORT):
        bad = words[: choices.randrange(len(words))] if choices.random() < 0.2 else damaged(words, choices, 108)
        try:
            state = tree_from_words(bad)
            grace.load_state_dict(state)
            assert checksum_of(state) == checksum_of(good)
            outcomes["decoded"] += 1
        except GraceError:
            outcomes["refused"] += 1
    return outcomes


if __name__ == "__main__":
    faulthandler.enable()
    # A damaged length that sizes a buffer must fail here, not take the machine's memory.
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    warnings.simplefilter("ignore")
    routes = [*SPECS, *SLICED_SPECS, "threshold,communicator=broadcast"]
    cases = {
        **{f"payloads {spec}": partial(payloads, spec) for spec in SPECS + OTHER_WIDTHS},
        **{f"encodings {spec}": partial(encodings, spec) for spec in SPECS + OTHER_WIDTHS},
        **{f"messages {spec}": partial(messages, spec) for spec in routes},
        **{
            f"messages {spec} with a user's memory": partial(messages, spec, True)
            for spec in ("topk", "fp16", "threshold", "topk,communicator=alltoall")
        },
        **{f"checkpoints {spec}": partial(checkpoints, spec) for spec in CHECKPOINTED},
        "checkpoints as bytes": checkpoints_as_bytes,
    }
    serve({"names": lambda: list(cases), **cases}, 0)

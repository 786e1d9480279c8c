"""Faults that leave every process alive, so that one launch meets them all. Rank 1 is the odd one."""

import json
import os
import signal
import sys
import threading
import time
from functools import partial
from unittest import mock

import numpy as np
import torch
from soak import soak

from grace_dl import GraceError
from grace_dl.compat.communicator import session_of
from support.launch import serve
from support.real_job import RealJob, before_collective, listening_addresses
from updates.harness import Run, Site

job = RealJob(sys.argv[1])
ODD = job.rank == 1
SPEC = "topk:0.25"


def outcome(action):
    start = time.monotonic()
    try:
        action()
    except GraceError as error:
        return type(error).__name__, str(error), time.monotonic() - start
    return None, "", 0


def gradients(**changes):
    tensors = {"a": torch.randn(16, 16), "b": torch.randn(16, 16), **changes}
    return [(name, tensor) for name, tensor in tensors.items() if tensor is not None]


def differing(spec=SPEC, tensors=None):
    grace = job.grace(f"{spec if ODD else SPEC},timeout=120")
    named = tensors if tensors and ODD else gradients()
    job.meet()
    return outcome(lambda: grace.step_all(named))


def version():
    with mock.patch("grace_dl.engine.policy.__version__", "9.9" if ODD else "1.1"):
        return differing()


def checkpoints():
    grace, saved = job.grace(f"{SPEC},timeout=120"), []
    for _ in range(2):
        grace.step_all(gradients())
        saved.append(grace.state_dict())
    grace.load_state_dict(saved[ODD])
    return outcome(lambda: grace.step_all(gradients()))


def in_training():
    grace = job.grace(f"{SPEC},timeout=120")
    step = job.trainer(grace)
    step()
    grace.compressor.compress_ratio = 0.5 if ODD else 0.25
    return outcome(step)


def join():
    found = []
    for steps_together in (0, 2):
        step = job.trainer(job.grace(f"{SPEC},timeout=120"))
        for _ in range(steps_together):
            step()
        found.append(None if ODD else outcome(step))
        job.upstream.join()
    return found


def broken_commit(ahead):
    """A worker is lost during a commit, after only the ranks in `ahead` have saved their models."""
    hvd, grace = job.upstream, job.grace(f"{SPEC},timeout=120")
    state, memory_at = hvd.elastic.TorchState(grace=grace, step=0), {}
    for state.step in (1, 2):
        grace.step_all(gradients())
        memory_at[state.step] = grace.memory.residuals["a"].clone()
        if state.step == 1:
            state.commit()
    with mock.patch.object(state, "check_host_updates" if job.rank in ahead else "save", side_effect=FallsSilent):
        outcome(state.commit)
    grace.step_all(gradients())
    state.restore()
    state.sync()
    fits = torch.equal(grace.memory.residuals["a"], memory_at[state.step])
    return state.step, grace.stats()["steps"], fits, outcome(lambda: grace.step_all(gradients()))[0]


def too_much_to_gather():
    transport = session_of(job.grace("none")).channel.transport
    return outcome(lambda: transport.gather("x", np.broadcast_to(np.int32(0), 2**30)))


class FallsSilent(GraceError):
    pass


def fall_silent():
    raise FallsSilent


def memory_of(grace):
    (own,) = grace.state_dict()["ranks"]
    return own["tensors"], {path: [each.tolist() for each in kept.values()] for path, kept in own["state"].items()}


def on_its_own(spec):
    """What it leaves in flight does not disturb later cases."""
    grace = job.grace(f"{spec},bucket_mb=0.001,timeout=120")
    if job.transport == "distributed":
        grace.bind(None, process_group=torch.distributed.new_group())
    return grace


def control_c():
    """While waiting for a rank that does not come."""
    grace, found = on_its_own(SPEC), None
    grace.step_all(gradients())
    if not ODD:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        before_collective(grace, 0, threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start)
        start = time.monotonic()
        try:
            grace.step_all(gradients())
        except KeyboardInterrupt:
            found = time.monotonic() - start, grace.stats()["steps"], outcome(lambda: grace.step_all(gradients()))[1]
    job.meet()
    return found


def silence(spec, collective):
    grace = on_its_own(spec)
    # So large a tensor is summed where it lies.
    named = gradients(b=torch.ones(1 << 19)) if spec == "none" else gradients()
    grace.step_all(named)
    before, grace.timeout = memory_of(grace), 0.3

    def step():
        for sent in [grace.send_step(tensor, name) for name, tensor in named]:
            grace.receive_step(*sent)

    if ODD:
        before_collective(grace, collective, fall_silent)
    job.meet()
    found = {"step": outcome(step), "saving": outcome(grace.state_dict)}
    found["as_before"] = not found["saving"][0] and memory_of(grace) == before
    found["next_step"] = None if ODD else outcome(step)
    job.meet()
    return found


def another_object_on_the_group():
    group, found = torch.distributed.new_group(), None
    first, second, elsewhere = (job.grace(f"{SPEC},timeout={seconds}") for seconds in (0.3, 120, 120))
    for grace in (first, second):
        grace.bind(None, process_group=group)
    if not ODD:
        found = [outcome(partial(grace.step_all, gradients()))[1] for grace in (first, second)]
    return found, outcome(lambda: elsewhere.step_all(gradients()))[0]


def silent_in_updates(when):
    is_upstream = job.transport != "distributed"
    site = Site(job, job.transport if is_upstream else "plain", ".")
    options = {} if is_upstream else {"group": torch.distributed.new_group()}
    run = Run(site, f"{SPEC},every=2,overlap={when == 'with overlap'},timeout=120", **options)
    run.train(0 if when == "at the first step" else 3)
    job.meet()
    run.grace.timeout, found = 0.3, None
    if not ODD:
        action = run.settled if when == "in settle" else partial(run.train, 4)
        found = outcome(action), outcome(action)
    job.meet()
    return found


def listeners():
    job.meet()
    return listening_addresses()


ON_HOROVOD = {
    "join": join,
    "rank 0 ahead": partial(broken_commit, [0]),
    "rank 0 behind": partial(broken_commit, [1, 2]),
    "too much to gather": too_much_to_gather,
}
CASES = {
    "listeners": listeners,
    "soak": lambda: soak(job, 40),
    "method": partial(differing, "randomk:0.25"),
    "setting": partial(differing, "topk:0.5"),
    "memory": partial(differing, f"{SPEC},memory=none"),
    "communicator": partial(differing, f"{SPEC},communicator=broadcast"),
    "seed": partial(differing, f"{SPEC},seed=7"),
    "shape": partial(differing, tensors=gradients(b=torch.ones(16, 8))),
    "dtype": partial(differing, tensors=gradients(b=torch.ones(16, 16).half())),
    "one tensor less": partial(differing, tensors=gradients(b=None)),
    "one tensor more": partial(differing, tensors=gradients(c=torch.ones(3))),
    "order": partial(differing, tensors=gradients()[::-1]),
    "version": version,
    "checkpoints": checkpoints,
    "in training": in_training,
    **(ON_HOROVOD if job.transport == "horovod" else {}),
    **({"another object": another_object_on_the_group} if job.transport == "distributed" else {}),
    "Ctrl-C": control_c,
    **{f"silence {point}": partial(silence, *point) for point in json.loads(sys.argv[2])},
    **{f"updates {when}": partial(silent_in_updates, when) for when in json.loads(sys.argv[3])},
}
serve(CASES, job.rank)
job.meet()
# Collectives that nobody will answer are still in flight.
os._exit(0)

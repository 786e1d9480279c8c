"""Under elastic horovodrun, with a round of updates always in flight: two workers, three, two, and rank 0 dies."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import horovod.torch as hvd

from support.real_job import before_collective
from updates.harness import UNIT_SGD, Driven, arrays, noise

folder, spec, *HOSTS = sys.argv[1:]
HOST = os.environ["HOROVOD_HOSTNAME"]
STEPS = 7

hvd.init()
model = Driven(noise("start") if hvd.rank() == 0 else noise(HOST))
optimizer = hvd.DistributedOptimizer(UNIT_SGD(model.parameters()), spec, model.named_parameters())
records = []


def record(event, state):
    with optimizer.grace.shared_weights():
        shared = arrays(model.named_parameters())
    found = dict(event=event, size=hvd.size(), rank=hvd.rank(), step=state.step, shared=shared)
    records.append({**found, "counted": optimizer.grace.stats()["steps"], "weights": arrays(model.named_parameters())})
    # A worker that is taken off the list may be ended at any moment.
    Path(folder, f"{HOST}.next").write_bytes(pickle.dumps(records))
    Path(folder, f"{HOST}.next").replace(Path(folder, HOST))


def change_the_job(state):
    if hvd.size() == 3 or not state.has_grown:
        Path(folder, "next").write_text("".join(f"{host}:1\n" for host in HOSTS[: 2 if state.has_grown else 3]))
        Path(folder, "next").replace(Path(folder, "hosts"))
    else:
        before_collective(optimizer.grace, 1, lambda: os.kill(os.getpid(), signal.SIGKILL))


@hvd.elastic.run
def train(state):
    first = state.step
    state.has_grown |= hvd.size() > 2
    record("start", state)
    while hvd.size() > 1 or state.step < first + STEPS:
        if state.step == first + STEPS and hvd.rank() == 0:
            change_the_job(state)
        time.sleep(0.2 * (state.step > first + STEPS))
        optimizer.zero_grad()
        model(state.step, hvd.rank()).backward()
        optimizer.step()
        state.step += 1
        record("step", state)
        state.commit()


train(hvd.elastic.TorchState(model, optimizer, step=0, has_grown=False))

"""Trains until rank 1 strikes, just before one of its collectives."""

import os
import sys
import time
from functools import partial

import torch
from blows import strike

from support.real_job import RealJob, before_collective

transport, target, blow, collective, caller = sys.argv[1:]
job = RealJob(transport, loses_a_rank=True)


def exchange():
    grace.step_all([(name, torch.randn(256)) for name in "abc"])


def push_pull():
    job.upstream.push_pull(torch.ones(3), name="x")


grace = job.grace("topk:0.25,bucket_mb=0.001,timeout=300")
step = {"grace": exchange, "push_pull": push_pull}.get(caller) or job.trainer(grace)
step()
step()
job.meet()
grace.timeout = float(os.environ["GRACE_TIMEOUT"])
if job.rank == 1 and caller == "push_pull":
    strike(target, blow)
elif job.rank == 1:
    before_collective(grace, int(collective), partial(strike, target, blow))
while True:
    step()
    time.sleep(0.05)

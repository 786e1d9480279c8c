"""The cases of test_torch.py."""

import threading
import time

import horovod.torch as hvd
import methods_worker
import torch

from grace_dl import GraceError
from support import torch_contract, torch_loops
from support import torch_scenarios as scenarios
from support.launch import serve

hvd.init()
JOB = scenarios.OneRank(hvd)


def compared(scenario):
    return lambda: (scenario(JOB), scenario(scenarios.OneProcess(hvd.size())))


def calls():
    def trained(wrap):
        model = scenarios.network(seed=hvd.rank())
        optimizer = wrap(scenarios.sgd(model.parameters()), model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        for part in range(2):
            scenarios.backward_of(model, part)(hvd.rank())
        optimizer.step()
        return scenarios.weights(model)

    return [
        trained(lambda o, n: hvd.DistributedOptimizer(o, n, hvd.Compression.none, 2)),
        trained(lambda o, n: hvd.DistributedOptimizer(o, "none", n, 2)),
        trained(lambda o, n: hvd.DistributedOptimizer(o, n, backward_passes_per_step=2, grace="none")),
    ]


def refusals():
    messages = []
    for options in [
        dict(grace="none", compression=hvd.Compression.fp16),
        dict(grace="qsgd,communicator=alltoall"),
        dict(grace="topk:0.25,every=2"),
    ]:
        try:
            model = torch.nn.Linear(6, 6)
            scenarios.train(JOB, model, hvd.DistributedOptimizer(scenarios.sgd(model.parameters()), **options))
        except GraceError as error:
            messages.append(str(error))
    return messages


def another_thread_runs_during_a_wait():
    """Rank 1 joins the first sum only after the second, which another thread of rank 0 starts during its wait."""

    def late():
        time.sleep(0.5)
        hvd.allreduce(torch.ones(1), name="second")

    thread = threading.Thread(target=late)
    thread.start()
    if hvd.rank():
        thread.join()
    mean = hvd.allreduce(torch.ones(1) * hvd.rank(), name="first")
    thread.join()
    return mean.item()


SCENARIOS = [*scenarios.ON_EVERY_UPSTREAM, scenarios.sparse_gradients_as_dense]
CASES = {scenario.__name__: compared(scenario) for scenario in SCENARIOS}
CASES.update({**torch_loops.cases(hvd), **torch_contract.cases(hvd)})
CASES["threads"] = another_thread_runs_during_a_wait
serve({**CASES, **methods_worker.cases(), "calls": calls, "refusals": refusals}, hvd.rank())

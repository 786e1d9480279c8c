"""Cases for byteps.torch.DistributedOptimizer with a grace object."""

import inspect
import os
from unittest import mock

import byteps.torch as bps
import torch

from grace_dl.torch.helper import grace_from_params
from grace_dl.transports.byteps import BytePSTransport
from support import torch_contract, torch_loops
from support import torch_scenarios as scenarios
from support.launch import serve
from support.torch_scenarios import SPEC, OneProcess, OneRank, network, sgd, train, weights

bps.init()
RANK, SIZE = bps.rank(), bps.size()
JOB = OneRank(bps)


def failure(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def trained(grace=SPEC, **options):
    model = network()
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()), model.named_parameters(), grace=grace, **options)
    return train(JOB, model, optimizer)


class TwoMethods:
    def send_step(self, tensor, name):
        return bps.byteps_push_pull(tensor, name=f"Gradient.{name}"), None

    def receive_step(self, handle, _):
        return bps.synchronize(handle)


def forms_of_call():
    first = list(inspect.signature(bps.DistributedOptimizer).parameters)[:4]
    model = network()
    stock = bps.DistributedOptimizer(sgd(model.parameters()), model.named_parameters(), bps.Compression.none, 1)
    return first, train(JOB, model, stock), [trained("none"), trained(TwoMethods()), trained(grace_from_params({}))]


def step_without_an_optimizer():
    """The object finds the upstream that the script has started."""
    return grace_from_params("none").step(torch.full((3,), float(RANK)), "alone").tolist()


def bfloat16_model():
    model = network(seed=RANK).bfloat16()
    bps.broadcast_parameters(model.state_dict(), root_rank=1)
    start = weights(model)
    probe = scenarios.batch(9, 9).bfloat16()
    before = model(probe).pow(2).mean().item()
    end = train(JOB, model, JOB.wrap(sgd(model.parameters()), model), range(20))
    return (start == weights(network(seed=1).bfloat16())).all(), end, model(probe).pow(2).mean().item() / before


def overflow_on_one_rank():
    model = network()
    optimizer = JOB.wrap(sgd(model.parameters()), model)
    scaler = torch.amp.GradScaler("cpu")
    optimizer.grace.use_scaler(scaler)
    history = []
    for factor in (1, float("inf") if RANK else 1, 1):
        optimizer.zero_grad()
        scaler.scale(model(scenarios.batch(RANK, 0)).pow(2).mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append(weights(model))
    return history


def counted_bytes():
    transport, counts = BytePSTransport("torch"), {}
    for spec in ("none", "topk:0.01", "signsgd", "powersgd:4", "threshold:2"):
        grace, tensor = grace_from_params(spec), scenarios.batch(RANK, 0, shape=(500, 500))
        before = transport.wire_bytes()[0]
        for _ in range(4):
            grace.step(tensor, "counted")
        counts[spec] = grace.stats()["sent_bytes"], transport.wire_bytes()[0] - before
    return counts


def refusals():
    from byteps.torch.cross_barrier import CrossBarrier

    model = network()
    with mock.patch.dict(os.environ, BYTEPS_ENABLE_ASYNC="1"):
        messages = {"BYTEPS_ENABLE_ASYNC": failure(trained)}
    messages["compression_params"] = failure(lambda: trained(compression_params={"compressor": "onebit"}))
    messages["with compression:"] = failure(lambda: trained(compression=bps.Compression.fp16))
    messages["CrossBarrier"] = failure(lambda: CrossBarrier(model, sgd(model.parameters()), grace=SPEC))
    messages["with CrossBarrier"] = failure(lambda: CrossBarrier(model, JOB.wrap(sgd(model.parameters()), model)))
    messages["alltoall"] = failure(lambda: trained("qsgd:15,communicator=alltoall"))
    model[0].bias.byteps_compressor_type = "onebit"
    messages["byteps_compressor_type"] = failure(lambda: JOB.wrap(sgd(model.parameters()), model))
    return messages


def disagreement():
    return failure(lambda: trained(["topk:0.5", "none"][RANK]))


def compared(scenario):
    return lambda: (scenario(JOB), scenario(OneProcess(SIZE)))


CASES = {each.__name__: compared(each) for each in [*scenarios.ON_EVERY_UPSTREAM, scenarios.sparse_gradients_as_dense]}
CASES.update({**torch_loops.cases(bps), **torch_contract.cases(bps)})
# Importing CrossBarrier turns the stock optimizer's hooks off, so the refusals come last.
for each in (forms_of_call, step_without_an_optimizer, bfloat16_model, overflow_on_one_rank, counted_bytes):
    CASES[each.__name__] = each
serve({**CASES, "disagreement": disagreement, "refusals": refusals}, RANK)

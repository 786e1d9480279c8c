"""The cases of test_optimizer.py."""

import functools
import gc
import inspect
import sys
import tracemalloc
import warnings
from unittest import mock

import horovod.torch as hvd
import torch
from torch import nn

from grace_dl.torch.helper import grace_from_params
from support import torch_contract, torch_loops
from support import torch_scenarios as scenarios
from support.launch import serve
from support.torch_scenarios import SPEC, OneProcess, OneRank, backward_of, network, sgd, train, weights

PAIR = hvd.ProcessSet([0, 2])
hvd.init(process_sets=[PAIR] if sys.argv[1] == "3" else None)
RANK, SIZE = hvd.rank(), hvd.size()
JOB = OneRank(hvd)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def compared(scenario):
    CASES[scenario.__name__] = lambda: (scenario(JOB), scenario(OneProcess(SIZE)))


class Minimal:
    """All that a grace object needs."""

    def __init__(self):
        self.calls = []

    def send_step(self, tensor, name):
        self.calls.append(("send", name))
        return hvd.allreduce_async(tensor, name=name), name

    def receive_step(self, handle, name):
        self.calls.append(("receive", name))
        return hvd.synchronize(handle)


def wrapped(grace=SPEC, model=None, **options):
    model = model or network()
    return model, hvd.DistributedOptimizer(sgd(model.parameters()), grace, model.named_parameters(), **options)


def error_of(action):
    try:
        action()
    except Exception as error:
        return type(error).__name__, str(error)
    return None, ""


for each in [*scenarios.ON_EVERY_UPSTREAM, scenarios.sparse_gradients]:
    compared(each)


@compared
def sparse_as_dense(job):
    return scenarios.sparse_gradients_as_dense(job, sparse_as_dense=True)


@compared
def summed(job):
    model = network()
    return train(job, model, job.wrap(sgd(model.parameters()), model, factor=SIZE, op=hvd.Sum))


@compared
def closure(job):
    model = network()
    optimizer = job.wrap(sgd(model.parameters()), model)
    if job is not JOB:
        return train(job, model, optimizer)
    for step in range(scenarios.STEPS):
        optimizer.step(lambda step=step: (optimizer.zero_grad(), backward_of(model, step)(RANK)))
    return weights(model)


@compared
def gradients_kept_between_steps(job):
    model = network()
    optimizer = job.wrap(sgd(model.parameters()), model)
    if job is not JOB:
        return train(job, model, optimizer)
    for step in range(scenarios.STEPS):
        optimizer.zero_grad(set_to_none=False)
        backward_of(model, step)(RANK)
        optimizer.step()
    return weights(model)


@compared
def state_broadcast_and_loaded_on_one_rank(job):
    model = network()
    optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.05), model)
    for phase in (0, 1):
        if job is JOB:
            if RANK == 0:
                optimizer.load_state_dict(optimizer.state_dict())
            hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        train(job, model, optimizer, range(2 * phase, 2 * phase + 2))
    return weights(model)


@case
def calls():
    def trained(make):
        model = network()
        optimizer = make(sgd(model.parameters()), model.named_parameters())
        for step in range(2):
            optimizer.zero_grad()
            for part in range(optimizer.backward_passes_per_step):
                model(scenarios.batch(RANK, step, part)).pow(2).mean().backward()
            optimizer.step()
        return weights(model)

    wrap, none, fp16 = hvd.DistributedOptimizer, hvd.Compression.none, hvd.Compression.fp16
    forms = {
        "stock": lambda o, n: wrap(o, named_parameters=n, backward_passes_per_step=2),
        "stock by position": lambda o, n: wrap(o, n, none, 2, hvd.Average, 1.0, 0, None, False, hvd.global_process_set),
        "stock without names": lambda o, n: wrap(o, None, none, 2),
        "stock with groups": lambda o, n: wrap(o, n, backward_passes_per_step=2, groups=2),
        "stock with fp16": lambda o, n: wrap(o, n, fp16, 2),
        "None by keyword": lambda o, n: wrap(o, n, backward_passes_per_step=2, grace=None),
        "None by position": lambda o, n: wrap(o, None, named_parameters=n, backward_passes_per_step=2),
        "object by position": lambda o, n: wrap(o, Minimal(), n, 2),
        "object by keyword": lambda o, n: wrap(o, n, none, 2, grace=Minimal()),
        "string by position": lambda o, n: wrap(o, "none", n, 2),
        "string by keyword": lambda o, n: wrap(optimizer=o, grace="none", backward_passes_per_step=2),
    }
    model = network()
    optimizer = sgd(model.parameters())
    for step in range(2):
        optimizer.zero_grad()
        for rank in range(SIZE):
            for part in range(2):
                (model(scenarios.batch(rank, step, part)).pow(2).mean() / SIZE).backward()
        optimizer.step()
    return {name: trained(form) for name, form in forms.items()}, weights(model)


@case
def signature():
    return list(inspect.signature(hvd.DistributedOptimizer).parameters)[:4]


@case
def minimal_object():
    grace = Minimal()
    model, optimizer = wrapped(grace)
    backward_of(model, 0)(RANK)
    during_backward = list(grace.calls)
    optimizer.step()
    return optimizer.grace is grace, during_backward, grace.calls[len(during_backward) :]


@case
def sends_overlap_backward():
    model, optimizer = wrapped()
    counts = []
    with mock.patch.object(optimizer.grace, "send_step", wraps=optimizer.grace.send_step) as send:
        for step in range(3):
            optimizer.zero_grad()
            backward_of(model, step)(RANK)
            counts.append(send.call_count)
            optimizer.step()
    return counts


@case
def one_exchange_a_step():
    model, optimizer = wrapped(backward_passes_per_step=4)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    before = optimizer.grace.stats()
    for step in range(3):
        optimizer.zero_grad()
        for _ in range(4):
            backward_of(model, step)(RANK)
        optimizer.synchronize()
        optimizer.synchronize()
        optimizer.step()
    return before, optimizer.grace.stats(), 4 * sum(p.numel() for p in model.parameters())


@case
def refusals():
    attempts = {
        "compression": dict(compression=hvd.Compression.fp16),
        "Adasum": dict(op=hvd.Adasum),
        "Average or Sum": dict(op=hvd.Max),
        "gradient_predivide_factor": dict(gradient_predivide_factor=2.0),
        "groups": dict(groups=2),
        "num_groups": dict(num_groups=2),
        "majority vote": dict(grace="signsgd", op=hvd.Sum),
        "topk": dict(grace="topkk"),
    }
    errors = {name: error_of(functools.partial(wrapped, **options)) for name, options in attempts.items()}
    model = network()
    wrap = functools.partial(hvd.DistributedOptimizer, sgd(model.parameters()))
    errors["send_step"] = error_of(lambda: wrap(hvd.Compression.fp16))
    errors["leaves out 2"] = error_of(lambda: wrap(SPEC, model[0].named_parameters()))
    errors["unique"] = error_of(lambda: wrap(SPEC, [("w", p) for p in model.parameters()]))
    return errors


@case
def without_grace_dl():
    with mock.patch.dict(sys.modules, {"grace_dl": None, "grace_dl.errors": None}):
        model, optimizer = wrapped(Minimal())
        return train(JOB, model, optimizer), error_of(wrapped)


@case
def misuse():
    model, optimizer = wrapped()
    train(JOB, model, optimizer, range(1))
    backward_of(model, 1)(RANK)
    errors = [error_of(optimizer.zero_grad)]
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        optimizer.step()
    model, optimizer = wrapped()
    backward_of(model, 0)(RANK)
    errors.append(error_of(lambda: backward_of(model, 0)(RANK)))
    optimizer.step()
    return errors, [str(warning.message) for warning in warned]


@case
def one_object_for_two_optimizers():
    grace = grace_from_params(SPEC)
    model = network()
    halves = [hvd.DistributedOptimizer(sgd(model[i].parameters()), grace, model.named_parameters()) for i in (0, 2)]
    for step in range(scenarios.STEPS):
        model.zero_grad()
        backward_of(model, step)(RANK)
        for optimizer in halves:
            optimizer.step()
    clash = error_of(lambda: train(JOB, *wrapped(grace)))
    return weights(model), scenarios.plain(OneProcess(SIZE)), clash


@case
def replaced_optimizer():
    model, optimizer = wrapped()
    train(JOB, model, optimizer)
    grace = optimizer.grace
    _, optimizer = wrapped(model=model)
    gc.collect()
    return train(JOB, model, optimizer), grace.stats()["steps"]


@case
def unfrozen_in_mid_step():
    model = network()
    model[0].requires_grad_(False)
    _, optimizer = wrapped(model=model)
    train(JOB, model, optimizer, range(2))
    optimizer.zero_grad()
    backward_of(model[2], 0)(RANK)
    model[0].requires_grad_(True)
    backward_of(model[0], 0)(RANK)
    optimizer.step()
    return weights(model), train(JOB, model, optimizer)


@case
def ranks_train_different_parameters():
    model, optimizer = wrapped(f"{SPEC},timeout=60")
    train(JOB, model, optimizer, range(2))
    model[0].requires_grad_(RANK != 0)
    return error_of(lambda: train(JOB, model, optimizer))


@case
def sparse_adam():
    results = []
    for as_dense in (False, True):
        model = scenarios.embedding_model()
        adam = torch.optim.SparseAdam(model[0].parameters())
        optimizer = hvd.DistributedOptimizer(adam, SPEC, sparse_as_dense=as_dense)
        before = model[0].weight.detach().clone()
        train(JOB, model, optimizer, [2, 0, 1], scenarios.embedding_backward)
        results.append((weights(model), (model[0].weight != before).any(dim=1).nonzero().flatten().tolist()))
    return results


@case
def low_precision():
    results = {}
    for name, dtype, grace in [
        ("bfloat16", torch.bfloat16, SPEC),
        ("bfloat16 without grace", torch.bfloat16, None),
        ("float16", torch.float16, SPEC),
    ]:
        model = network(seed=RANK).to(dtype)
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters(), grace=grace)
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        started_as_root = (weights(model) == weights(network(seed=1).to(dtype))).all()
        probe = scenarios.batch(9, 9).to(dtype)
        before = model(probe).pow(2).mean().item()
        train(JOB, model, optimizer, range(20))
        kept = all(p.grad.dtype == dtype for p in model.parameters())
        results[name] = weights(model), started_as_root and kept, model(probe).pow(2).mean().item() / before
    return results


@case
def broadcast_of_awkward_tensors():
    tensors = {
        "channels_last": torch.full((2, 3, 4, 5), float(RANK)).contiguous(memory_format=torch.channels_last),
        "bool": torch.tensor([RANK == 1]),
        "scalar": torch.tensor(RANK, dtype=torch.bfloat16),
    }
    hvd.broadcast_parameters(tensors, root_rank=1)
    return [bool((tensor == 1).all()) for tensor in tensors.values()]


def scaled_run(finish):
    model, optimizer = wrapped()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer.grace.use_scaler(scaler)
    history = []
    for step in range(4):
        optimizer.zero_grad()
        overflow = float("inf") if (RANK, step) == (1, 2) else 1
        scaler.scale(model(scenarios.batch(RANK, step)).pow(2).mean() * overflow).backward()
        finish(scaler, optimizer)
        scaler.update()
        history.append(weights(model))
    return history, scaler.get_scale()


@case
def grad_scaler():
    def as_horovod_documents(scaler, optimizer):
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)

    def unscale_too_early(scaler, optimizer):
        scaler.unscale_(optimizer)
        scaler.step(optimizer)

    model = network()
    reference = OneProcess(SIZE)
    two_steps = train(reference, model, reference.wrap(sgd(model.parameters()), model), range(2))
    runs = {"synchronize": scaled_run(as_horovod_documents), "plain": scaled_run(lambda s, o: s.step(o))}
    return runs, two_steps, error_of(lambda: scaled_run(unscale_too_early))


@case
def scheduler_and_earlier_state():
    model = network()
    adam = torch.optim.Adam(model.parameters(), lr=0.5)
    backward_of(model, 0)(0)
    adam.step()
    optimizer = hvd.DistributedOptimizer(adam, SPEC)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(JOB, model, optimizer, range(1))
    scheduler.step()
    return isinstance(optimizer, torch.optim.Adam), optimizer.param_groups[0]["lr"], adam.state[model[0].bias]["step"]


@case
def steady_allocations():
    parameter = nn.Parameter(torch.zeros(1 << 21))
    source = scenarios.batch(RANK, 0, shape=parameter.shape)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([parameter], lr=0.1), "topk:0.01")

    def step():
        optimizer.zero_grad(set_to_none=False)
        parameter.backward(source)
        optimizer.step()

    for _ in range(3):
        step()
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
        by_numpy = tracemalloc.get_traced_memory()[1]
    # CPython can crash if tracing stops while Horovod's thread is freeing a tensor.
    hvd.barrier()
    tracemalloc.stop()
    return max(by_numpy, *(event.cpu_memory_usage for event in profile.events())) / (4 * parameter.numel())


if SIZE == 2:
    CASES.update({**torch_loops.cases(hvd), **torch_contract.cases(hvd)})

if SIZE == 3:

    @case
    def process_set():
        def backward(model, step):
            return lambda rank: backward_of(model, step)(2 * rank)

        model = network()
        reference = OneProcess(2)
        expected = train(reference, model, reference.wrap(sgd(model.parameters()), model, factor=2), backward=backward)
        return train(JOB, *wrapped(process_set=PAIR, op=hvd.Sum)), expected

    @compared
    def all_ranks_again(job):
        return scenarios.plain(job)


serve(CASES, RANK)

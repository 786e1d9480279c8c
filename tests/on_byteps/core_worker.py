"""Cases for the core, the server, the exchange and the stock torch calls. Any number of workers."""

import os
import signal
import threading
import time

import byteps.torch as bps
import numpy as np
import psutil
import torch

from grace_dl.errors import TransportError
from grace_dl.torch.helper import grace_from_params
from grace_dl.transports.byteps import BytePSTransport
from support import promises
from support.byteps_compressors import PARTITION_BYTES
from support.known_gradients import gradient
from support.launch import serve

bps.init()
RANK, SIZE = bps.rank(), bps.size()
TOTAL = SIZE * (SIZE + 1) // 2
PART = PARTITION_BYTES // 4
transport = BytePSTransport("torch")
CASES = []


def case(function):
    CASES.append(function)


def add(tensor, name):
    return bps.push_pull(tensor, average=False, name=name)


def finish(pending):
    assert pending.wait(120)
    return pending.result()


def message_of(error_type, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except error_type as error:
        return str(error)
    return "no error"


@case
def starting_waits_for_nobody():
    """The first case, so that rank 0 starts before the others have even joined the job."""
    started = f"{os.environ['SCRATCH']}/started"
    while RANK and not os.path.exists(started):
        time.sleep(0.01)
    pending = transport.gather("early", np.array([RANK], np.int32))
    was_done = pending.done()
    open(started, "w").close()
    return was_done, finish(pending).tolist()


@case
def wrong_sums_in_1000_steps():
    wrong = 0
    pattern = torch.arange(5000.0)
    naps = np.random.RandomState(RANK).choice([0, 0.002], 1000, p=[0.95, 0.05])
    for step, nap in enumerate(naps):
        time.sleep(nap)
        own = (pattern + step) * (RANK + 1)
        summed = transport.sum("step", own.numpy().copy())
        joined = transport.gather("step.words", np.full(1 + (step + RANK) % 5, step + RANK, np.int32))
        wrong += not torch.equal(add(own, "step"), (pattern + step) * TOTAL)
        wrong += not np.array_equal(finish(summed), (pattern.numpy() + step) * TOTAL)
        wrong += finish(joined).tolist() != [n for n in range(step, step + SIZE) for _ in range(1 + n % 5)]
    return wrong


@case
def wrong_sums_around_the_partition_size():
    wrong = []
    for length in (PART - 1, PART, PART + 1, 2 * PART + 7):
        pattern = torch.arange(length, dtype=torch.float32) % 1009
        for step in range(2):
            own, expected = pattern * (RANK + 1) + step, pattern * TOTAL + step * SIZE
            if not torch.equal(add(own, f"large.{length}"), expected):
                wrong.append(("push_pull", length))
            if not np.array_equal(finish(transport.sum("large", own.numpy())), expected.numpy()):
                wrong.append(("exchange", length))
    return wrong


@case
def a_frozen_worker_gets_the_sum():
    """Rank 0 starts the next round while the sum is still on its way to rank 1."""
    pid = add(torch.tensor([os.getpid() * (RANK == 1)]), "pid").item()
    length = 8 * PART
    add(torch.zeros(length), "frozen")
    if RANK == 0:
        while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
    handle = bps.byteps_push_pull(torch.ones(length), average=False, name="frozen")
    if RANK == 1:
        time.sleep(1)
        os.kill(pid, signal.SIGSTOP)
    if RANK == 0:
        threading.Timer(1.5, os.kill, (pid, signal.SIGCONT)).start()
    first = bps.synchronize(handle)
    second = add(torch.full((length,), 100.0), "frozen")
    return first.unique().tolist(), second.unique().tolist()


@case
def gather_of_very_different_lengths():
    lengths = [1, 2 * PART + 3, PART][:SIZE]
    parts = [np.arange(length, dtype=np.int32) + rank for rank, length in enumerate(lengths)]
    return np.array_equal(finish(transport.gather("ragged", parts[RANK])), np.concatenate(parts))


@case
def thousands_of_names_in_any_order():
    order = np.random.RandomState(RANK).permutation(1500)
    pending = {index: transport.sum(f"name.{index}", np.full(64, index, np.float32)) for index in order}
    return [index for index in range(1500) if finish(pending[index])[0] != index * SIZE]


@case
def sums_are_in_rank_order():
    wrong = []
    for dtype in ("float16", "float32", "float64"):
        parts = [gradient(1003, rank, 0).astype(dtype) / np.array(3, dtype) for rank in range(SIZE)]
        if not np.array_equal(finish(transport.sum(dtype, parts[RANK].copy())), sum(parts[1:], parts[0])):
            wrong.append(dtype)
    return wrong


@case
def wire_bytes_of_a_gather():
    before = transport.wire_bytes()
    finish(transport.gather("counted", np.zeros(25000, np.int32)))
    return [after - earlier for after, earlier in zip(transport.wire_bytes(), before)]


@case
def exchanges_that_disagree():
    last = RANK == SIZE - 1
    starts = {
        "length": lambda: transport.sum("odd", np.zeros(2 * PART if last else 3, np.float32)),
        "type": lambda: transport.sum("odd", np.zeros(4, np.float32).view("float64" if last else "float32")),
        "kind": lambda: (transport.gather if last else transport.sum)("odd", np.zeros(4, np.float32)),
    }
    messages = {what: message_of(TransportError, finish, start()) for what, start in starts.items()}
    return messages, finish(transport.sum("odd", np.ones(1, np.float32))).tolist()


@case
def keys_that_change():
    add(torch.ones(4), "fixed")
    messages = {
        "size": message_of(ValueError, add, torch.ones(5), "fixed"),
        "empty": message_of(ValueError, add, torch.ones(0), "fixed"),
        "type": message_of(ValueError, add, torch.ones(4, dtype=torch.int32), "fixed"),
        "ranks": message_of(ValueError, add, torch.ones(4 + RANK), "uneven"),
    }
    return messages, add(torch.ones(4), "fixed").tolist(), add(torch.ones(4), "uneven").tolist()


@case
def out_of_place():
    own = torch.full((3,), RANK + 1.0)
    return add(own, "out_of_place").tolist(), own.tolist()


@case
def special_values():
    own = np.array([np.inf, -np.inf, np.nan, 1e-40], np.float32) * np.float32(1)
    return add(torch.from_numpy(own), "special").numpy(), add(torch.from_numpy(own).half().repeat(4), "special16")


@case
def types_and_shapes():
    dtypes = [torch.int8, torch.uint8, torch.int64, torch.bool, torch.bfloat16, torch.float16, torch.float64]
    results = [add(torch.tensor([0, RANK + 1]).to(dtype), str(dtype)) for dtype in dtypes]
    return dtypes, results, add(torch.zeros(0, 3), "empty").shape, add(torch.tensor(1.0), "scalar")


@case
def waiting_lets_other_threads_run():
    """The sum ends only after another thread of rank 0 has run."""
    ran = f"{os.environ['SCRATCH']}/ran"
    if RANK == 0:
        threading.Timer(0.2, lambda: open(ran, "w").close()).start()
    while RANK and not os.path.exists(ran):
        time.sleep(0.01)
    return add(torch.ones(1), "threads").item()


@case
def cpu_seconds_of_an_idle_second():
    nodes = psutil.Process().parent().children()
    add(torch.ones(1), "idle")
    before = [sum(node.cpu_times()[:2]) for node in nodes]
    time.sleep(1)
    used = [sum(node.cpu_times()[:2]) - earlier for node, earlier in zip(nodes, before)]
    add(torch.ones(1), "idle")
    return used


@case
def what_the_cluster_holds():
    nodes = psutil.Process().parent().children()
    sockets = [socket for node in nodes for socket in node.net_connections("all")]
    listening = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
    files = [socket.laddr for socket in sockets if isinstance(socket.laddr, str) and socket.laddr]
    shared = [region.path for region in psutil.Process().memory_maps() if "BytePS" in region.path]
    add(torch.ones(1), "idle")
    return listening, files + shared


@case
def broadcast_of_awkward_tensors():
    def tensors(rank):
        torch.manual_seed(rank)
        return [
            torch.nn.Parameter(torch.randn(3, 2)),
            torch.tensor([-0.0, float("nan")] if rank == SIZE - 1 else [float("nan"), 1]),
            torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
            torch.randn(5).bfloat16(),
            torch.randn(9) > 0,
            torch.tensor(rank),
            torch.zeros(0),
        ]

    def bits(tensor):
        return tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist(), tensor.stride()

    own = tensors(RANK)
    bps.broadcast_parameters(own, root_rank=SIZE - 1)
    return [bits(tensor) for tensor in own], [bits(tensor) for tensor in tensors(SIZE - 1)]


@case
def broadcast_of_optimizer_state():
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.AdamW([weight], lr=np.float64(0.5 + RANK), weight_decay=0.5)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    untouched = weight.tolist()
    if RANK == 1:
        weight.grad = torch.arange(4.0)
        optimizer.step()
    bps.broadcast_optimizer_state(optimizer, root_rank=1)
    return untouched, optimizer.param_groups[0]["lr"], optimizer.state[weight]["exp_avg"].tolist()


@case
def stock_optimizer_with_awkward_gradients():
    """No names, two groups, and gradients that are missing, sparse, strided or bfloat16."""
    branch, half = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    strided = torch.nn.Parameter(torch.zeros(3, 2).t())
    table = torch.nn.Embedding.from_pretrained(torch.zeros(SIZE, 2), freeze=False, sparse=True)
    groups = [{"params": [branch, half]}, {"params": [strided, table.weight]}]
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(groups, lr=1))
    for _ in range(2):
        optimizer.zero_grad()
        loss = half.sum() + (strided * torch.arange(6.0).view(2, 3)).sum() + SIZE * table(torch.tensor(RANK)).sum()
        (loss + SIZE * branch.sum() if RANK == 0 else loss).backward()
        optimizer.step()
    return [(-parameter).flatten().tolist() for parameter in (branch, half, strided, table.weight)]


@case
def promises_of_the_methods():
    """One method for each kind of collective that a server carries."""
    me = promises.Rank(RANK, SIZE, grace_from_params)
    specs = ("none", "bf16", "topk:0.01", "threshold:0.01", "powersgd:4")
    return {f"{promise.__name__} {spec}": promise(me, spec) for spec in specs for promise in promises.PROMISES}


serve(CASES, RANK)
# The job must end well although the answer to this arrives while it shuts down.
abandoned = transport.sum("abandoned", np.zeros(8 * PART, np.float32))

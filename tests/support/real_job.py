"""The same PyTorch job on each real transport: its launcher, and what a rank needs."""

import atexit
import importlib

import psutil
import torch

from grace_dl.compat.communicator import session_of
from support.launch import BIN, processes_of_launch

TRANSPORTS = ("horovod", "byteps", "distributed")


def launcher(transport, ranks, programs=BIN):
    """The words before a rank's command."""
    if transport == "horovod":
        return [programs / "horovodrun", "--gloo", "-np", ranks, "-H", f"localhost:{ranks}", "--start-timeout", 300]
    if transport == "byteps":
        return [programs / "grace-dl", "cluster", "-np", ranks]
    rendezvous = ["--local-addr", "127.0.0.1", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    return [programs / "torchrun", "--nproc-per-node", ranks, *rendezvous, "--no-python"]


def listening_addresses():
    """Of every TCP socket on which a process of the caller's launch listens."""
    sockets = [each for process in processes_of_launch() for each in process.net_connections("tcp")]
    return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]


class RealJob:
    def __init__(self, transport, loses_a_rank=False):
        self.transport = transport
        if transport == "distributed":
            torch.distributed.init_process_group("gloo")
            # Gloo's threads can abort a process that exits without it. With a rank lost, it waits for Gloo's limit.
            if not loses_a_rank:
                atexit.register(torch.distributed.destroy_process_group)
            self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        else:
            self.upstream = importlib.import_module(f"{transport}.torch")
            self.upstream.init()
            self.rank, self.size = self.upstream.rank(), self.upstream.size()
        self._front_end = importlib.import_module("grace_dl.dist" if transport == "distributed" else "grace_dl.torch")
        self.grace = self._front_end.grace_from_params
        self.gather = self.grace("none,timeout=300").gather_objects

    def meet(self):
        self.gather(None)

    def trainer(self, grace):
        """A function that takes one step of a small model, through the upstream's optimizer or DDP."""
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if self.transport == "distributed":
            model = torch.nn.parallel.DistributedDataParallel(model)
            self._front_end.register_hook(model, grace)
        else:
            optimizer = self.upstream.DistributedOptimizer(optimizer, grace, model.named_parameters())

        def step():
            optimizer.zero_grad()
            model(torch.randn(4, 16) + self.rank).square().mean().backward()
            optimizer.step()

        return step


def before_collective(grace, number, action):
    """Calls `action` just before this rank starts that collective, counted from now and from 0."""
    transport, started = session_of(grace).channel.transport, []

    def counted(start):
        def call(*arguments):
            started.append(start)
            if len(started) == number + 1:
                action()
            return start(*arguments)

        return call

    transport.sum, transport.gather = counted(transport.sum), counted(transport.gather)

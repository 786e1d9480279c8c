"""`grace-dl cluster`: runs a command on every worker of a BytePS job on this machine."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
from typing import ContextManager, NamedTuple, Sequence

from grace_dl.errors import GraceError, SettingsError
from grace_dl.supervisor import Node, running, wait
from grace_dl.upstream import toolchain

# These would move a node off its address, or turn a worker into several processes.
_NOT_INHERITED = ("PORT", "NVIDIA_VISIBLE_DEVICES", "BYTEPS_GLOBAL_RANK")


class Host(NamedTuple):
    """Where a node listens, and the words that run a command there."""

    address: str = "127.0.0.1"
    enter: Sequence[str] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-np", "--workers", metavar="N", type=int, default=2, help="worker processes (default: 2)")
    parser.add_argument("--servers", metavar="N", type=int, default=1, help="BytePS servers (default: 1)")
    parser.add_argument(
        "command",
        metavar="COMMAND ...",
        nargs=argparse.REMAINDER,
        help="what each worker runs, such as: python train.py",
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise SettingsError("there is no command to run. Try: grace-dl cluster -np 2 python train.py")
    for option in ("workers", "servers"):
        if getattr(args, option) < 1:
            raise SettingsError(f"--{option} must be 1 or more, not {getattr(args, option)}")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with start(command, [Host()] * args.workers, [Host()] * args.servers) as nodes:
        return wait(nodes)


def start(
    command: Sequence[str], workers: Sequence[Host], servers: Sequence[Host]
) -> ContextManager[dict[str, subprocess.Popen]]:
    """The nodes' processes by name. The scheduler runs beside the first server. Leaving the block ends them all."""
    launcher = toolchain.which("bpslaunch")
    if not launcher:
        raise GraceError("there is no bpslaunch, so BytePS is not installed. Run: grace-dl build byteps")
    cores = len(os.sched_getaffinity(0))
    shared = {
        # Each node would otherwise take the whole machine for its own.
        "OMP_NUM_THREADS": str(max(1, cores // len(workers))),
        "BYTEPS_OMP_THREAD_PER_GPU": "1",
        "BYTEPS_NUMA_ON": "0",
        **{name: value for name, value in os.environ.items() if not _is_ours(name)},
        "BYTEPS_FORCE_DISTRIBUTED": "1",
        "DMLC_NUM_WORKER": str(len(workers)),
        "DMLC_NUM_SERVER": str(len(servers)),
        "DMLC_PS_ROOT_URI": servers[0].address,
        "DMLC_PS_ROOT_PORT": str(_free_port()),
    }
    if not shutil.which(command[0]):
        command = [toolchain.which(command[0]) or command[0], *command[1:]]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    nodes = []
    for role, hosts in (("scheduler", servers[:1]), ("server", servers), ("worker", workers)):
        for index, host in enumerate(hosts):
            variables = {**shared, "DMLC_ROLE": role, "DMLC_NODE_HOST": host.address}
            if role == "worker":
                variables["DMLC_WORKER_ID"] = str(index)
                if len(gpus) > 1:
                    variables["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
            words = [*host.enter, launcher, *(command if role == "worker" else [])]
            nodes.append(Node(role if role == "scheduler" else f"{role} {index}", words, variables))
    return running(nodes)


def _is_ours(variable: str) -> bool:
    return variable in _NOT_INHERITED or variable.startswith("DMLC_")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((Host().address, 0))
        return probe.getsockname()[1]

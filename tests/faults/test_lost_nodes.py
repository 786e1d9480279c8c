"""A node is killed or frozen, a link is cut, or the user presses Ctrl-C. The jobs mostly wait, so they overlap.

GRACE_ALL_FAULTS=1 tries every blow at several points of a step, and on the other frameworks. With -s it prints how long
each job took to end.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest

from support.launch import OWN_NETWORK, run, stack_python
from support.real_job import TRANSPORTS, launcher

HERE = Path(__file__).parent
#: Every other limit is beyond the test's own, so only the one under test can end a job.
LONG = 3600
#: torchrun reaches its own store over loopback, so the link that is cut must be another.
_LINK = "ip link add link0 up type veth peer link1 && ip link set link1 up && ip address add 10.213.0.1 dev link0"
RANKS_OWN_LINK = ["env", "GLOO_SOCKET_IFNAME=link0", "sh", "-c", f'{_LINK} && exec "$@"', "sh"]
OTHER_STACKS = ("tensorflow", "mxnet")


class Fault(NamedTuple):
    transport: str
    target: str
    blow: str
    #: 0 is the check, and 1 to 3 are the buckets.
    collective: int = 0
    caller: str = "grace"

    def __str__(self):
        return "-".join(map(str, self))


UNDER_LAUNCHERS = [
    Fault("horovod", "worker", "SIGSTOP", 2, "optimizer"),
    Fault("distributed", "link", "cut", 1, "optimizer"),
    Fault("horovod", "launcher", "SIGINT", 2),
]
WITHOUT_A_LAUNCHER = [
    Fault("byteps", "server", "SIGKILL", 2),
    Fault("byteps", "scheduler", "SIGSTOP", 0, "push_pull"),
]
if os.environ.get("GRACE_ALL_FAULTS"):
    POINTS = [(0, "grace"), (1, "grace"), (3, "optimizer")]
    ANYWHERE = [("worker", "SIGKILL"), ("worker", "SIGSTOP"), ("link", "cut"), ("launcher", "SIGINT")]
    ON_BYTEPS = [*product(("worker", "server", "scheduler"), ("SIGKILL", "SIGSTOP")), ("link", "cut")]
    UNDER_LAUNCHERS = [
        *(Fault(transport, *blow, *point) for transport, blow, point in product(TRANSPORTS, ANYWHERE, POINTS)),
        *(Fault(transport, "worker", "SIGINT", 2) for transport in TRANSPORTS),
        *(Fault(each, "worker", "SIGSTOP", 0, stack) for each in ("horovod", "byteps") for stack in OTHER_STACKS),
    ]
    WITHOUT_A_LAUNCHER = [
        *(Fault("byteps", *blow, *point) for blow, point in product(ON_BYTEPS, POINTS[::2])),
        *(Fault("byteps", "server", "SIGKILL", 0, caller) for caller in ("push_pull", *OTHER_STACKS)),
    ]


def suffer(fault, supervised):
    """The job's output. It must exit with an error, and leave no process and no shared memory."""
    python, worker = Path(sys.executable), "doomed_worker.py"
    if fault.caller in OTHER_STACKS:
        python, worker = stack_python(fault.caller), "doomed_in_other_stack.py"
    start = launcher(fault.transport, 2, python.parent) if supervised else [python, HERE / "separate_nodes.py"]
    if (fault.transport, fault.blow) == ("distributed", "cut"):
        start = [*RANKS_OWN_LINK, *start]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        variables = {
            "GRACE_TIMEOUT": 3 if supervised and fault.blow in ("SIGSTOP", "cut") else LONG,
            "BYTEPS_SILENCE_TIMEOUT": LONG if supervised else 5,
            "HOROVOD_GLOO_TIMEOUT_SECONDS": LONG,
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 2,
            "OUTER_NETWORK": os.readlink("/proc/self/ns/net"),
            "REPORT": report,
        }
        # A shell's background jobs ignore Ctrl-C, and so would their children.
        command = [*OWN_NETWORK, "env", "--default-signal=INT", *start, python, HERE / worker, *fault]
        outcome = run(command, timeout=200, env=variables, check=False, linger=30)
        assert report.exists(), f"the job never came to the fault:\n{outcome.stdout}"
        at_the_blow = json.loads(report.read_text())
    print(f"\n{fault} ended after {time.time() - at_the_blow['time']:.0f} s")
    assert outcome.returncode != 0, outcome.stdout
    assert [entry.name for entry in os.scandir("/dev/shm") if entry.inode() in at_the_blow["shared memory"]] == []
    return outcome.stdout


@pytest.fixture(scope="module")
def logs(request):
    """By test, for those that were chosen."""
    chosen = [item for item in request.session.items if item.module is request.module and "fault" in item.fixturenames]
    with ThreadPoolExecutor(4) as pool:
        yield {
            item.name: pool.submit(suffer, item.callspec.params["fault"], "launcher" in item.originalname)
            for item in chosen
        }


@pytest.fixture
def log(logs, request):
    return logs[request.node.name].result()


def statuses(log):
    return json.loads(log.partition("statuses: ")[2].splitlines()[0])


@pytest.mark.parametrize("fault", UNDER_LAUNCHERS, ids=str)
def test_the_launcher_ends_the_whole_job(log, fault):
    assert ("TransportError: No answer from the other ranks within 3 s" in log) == (fault.blow in ("SIGSTOP", "cut"))


@pytest.mark.parametrize("fault", WITHOUT_A_LAUNCHER, ids=str)
def test_every_byteps_node_stops_by_itself_and_names_the_lost_one(log, fault):
    assert len(statuses(log)) >= 3 and all(statuses(log).values())
    error = "RuntimeError" if fault.caller == "push_pull" else "TransportError"
    # A server that answers a dead worker aborts, and may be missed first.
    named = {"link": ["scheduler"], "worker": ["worker", "server"]}.get(fault.target, [fault.target])
    assert any(f"{error}: BytePS lost the {role} at 127.0.0.1:" in log for role in named), log


def test_byteps_gives_up_on_a_worker_that_never_joins():
    code = "import os, sys; sys.exit(3) if os.environ['DMLC_WORKER_ID'] == '1' else None\n"
    code += "import byteps.torch as bps; bps.init(lazy=False)"
    variables = {"BYTEPS_TIMEOUT": 1, "BYTEPS_CONNECT_TIMEOUT": 6}
    log = run(
        [sys.executable, HERE / "separate_nodes.py", sys.executable, "-c", code], env=variables, check=False
    ).stdout
    assert statuses(log) == {"scheduler": 1, "server 0": 1, "worker 0": 1, "worker 1": 3}
    assert "It waits for 2 workers" in log


def test_horovodrun_keeps_the_status_of_a_worker_that_it_ends():
    """The launcher's two threads, in the order that lost the status: the one that ends the worker comes first."""
    code = """
import os, subprocess
from horovod.runner.common.util import safe_shell_exec
safe_shell_exec.GRACEFUL_TERMINATION_TIME_S = 0.5
shell = subprocess.Popen("exit 7", shell=True)
os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOWAIT)
safe_shell_exec.terminate_executor_shell_and_children(shell.pid)
print(shell.wait())
"""
    assert run([sys.executable, "-c", code]).stdout.split()[-1] == "7"

"""Runs real processes for tests: on loopback, under a time limit, leaving nothing behind.

Launches are slow, so one launch runs many cases. A worker script ends with `serve(cases, rank)`, and its tests read
what each rank's case returned:

    outcomes = run_cases(lambda command: horovodrun(2, command), WORKER)
    rank0, rank1 = outcomes["tied_weights"]
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from pathlib import Path

import psutil

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
BIN = Path(sys.executable).parent
#: The words that run a command in a network namespace of its own, which has nothing but loopback.
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
#: What starts Horovod's ranks: gloo or mpi, which are horovodrun's options, or mpirun itself.
HOROVOD_LAUNCHER = os.environ.get("GRACE_TEST_LAUNCHER", "gloo")
_MARK = "GRACE_TEST_LAUNCH"
_OUTCOMES = "GRACE_TEST_OUTCOMES"
_ONE_THREAD = ("OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS NUMBA_NUM_THREADS TF_NUM_INTRAOP_THREADS").split()


def stack_python(stack):
    """The interpreter of another stack. Pass it as the first word of a command."""
    python = ROOT / ".venv" / stack / "bin" / "python"
    assert python.exists(), f"the {stack} stack is missing: run `make env-{stack}`"
    return python


def run(command, timeout=300, env=None, check=True, cwd=None, linger=0):
    """Returns a CompletedProcess whose `stdout` holds both streams. Workers can import from tests/.

    With `linger`, it fails if any process of the launch outlives the command by that many seconds.
    """
    command = [str(word) for word in command]
    mark = uuid.uuid4().hex
    programs = Path(command[0]).parent if os.path.isabs(command[0]) else BIN
    environment = {
        **os.environ,
        **dict.fromkeys(_ONE_THREAD, "1"),
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(TESTS),
        "PYTHONUNBUFFERED": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **{name: str(value) for name, value in (env or {}).items()},
        _MARK: mark,
    }
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, env=environment, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            code = process.wait(timeout)
            left = _outliving(mark, linger) if linger else []
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _end_descendants(process, mark)
        log.seek(0)
        output = log.read().decode(errors="replace")
    assert code is not None, f"{command} was still running after {timeout} s:\n{output[-8000:]}"
    assert not left, f"{command} left {left} behind:\n{output[-8000:]}"
    assert not (check and code), f"{command} exited with {code}:\n{output[-8000:]}"
    return subprocess.CompletedProcess(command, code, output)


def processes_of_launch(mark=None):
    """By default the caller's. Orphans have left the process tree, but carry the mark that only it handed down."""
    mark, ours = mark or os.environ[_MARK], []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            candidate = psutil.Process(pid)
            if candidate.environ().get(_MARK) == mark:
                ours.append(candidate)
    return ours


def _outliving(mark, seconds):
    deadline = time.monotonic() + seconds
    while processes_of_launch(mark) and time.monotonic() < deadline:
        time.sleep(0.2)
    return processes_of_launch(mark)


def _end_descendants(process, mark):
    ours = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    ours += processes_of_launch(mark)
    process.kill()
    for descendant in ours:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


def horovodrun(ranks, command, **options):
    """Like `run`, under the launcher of the stack that the command's first word belongs to."""
    programs = Path(command[0]).parent if os.path.isabs(command[0]) else BIN
    return run([*horovod_launcher(ranks, programs), *command], **options)


def horovod_launcher(ranks, programs=BIN):
    hosts = ["-np", ranks, "-H", f"localhost:{ranks}"]
    # Open MPI listens on every interface, and its waiting ranks spin, which starves the others of a small machine.
    for_mpi = [*OWN_NETWORK, "env", "OMPI_MCA_mpi_yield_when_idle=1"]
    return {
        "gloo": [programs / "horovodrun", "--gloo", *hosts, "--start-timeout", 300],
        "mpi": [*for_mpi, programs / "horovodrun", "--mpi", *hosts, "--start-timeout", 300],
        "mpirun": [*for_mpi, "mpirun", "--allow-run-as-root", "--bind-to", "none", *hosts],
    }[HOROVOD_LAUNCHER]


def torchrun(ranks, *script):
    """The command, for `run`."""
    from grace_dl.upstream import installed  # Workers import this file, and some must do without grace_dl.

    # torch 1.13 takes only underscores, and has no --local_addr.
    address = [] if installed.version("torch").startswith("1.") else ["--local_addr", "127.0.0.1"]
    rendezvous = [*address, "--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0"]
    return [BIN / "torchrun", "--nproc_per_node", ranks, *rendezvous, *script]


class Outcomes:
    """What one launch's cases returned. Looking up a case that failed on any rank fails with its traceback."""

    def __init__(self, by_rank, log):
        self._by_rank = by_rank
        self.log = log

    def __getitem__(self, case):
        assert self._by_rank, f"no rank started:\n{self.log[-8000:]}"
        for rank, outcomes in enumerate(self._by_rank):
            assert case in outcomes, f"rank {rank} never finished {case}:\n{self.log[-8000:]}"
            assert outcomes[case][0], f"{case} failed on rank {rank}:\n{outcomes[case][1]}"
        return [outcomes[case][1] for outcomes in self._by_rank]


def run_cases(launch, worker, *arguments, python=sys.executable):
    """Calls `launch(command)`, which starts the command on every rank. The worker finds `arguments` in sys.argv."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ[_OUTCOMES] = folder
        try:
            log, failure = getattr(launch([python, worker, *arguments]), "stdout", None) or "", None
        except AssertionError as error:
            log, failure = str(error), error
        finally:
            del os.environ[_OUTCOMES]
        by_rank = [_read(path) for path in sorted(Path(folder).iterdir(), key=lambda path: int(path.name))]
    if failure and all(succeeded for outcomes in by_rank for succeeded, _ in outcomes.values()):
        raise failure
    return Outcomes(by_rank, log)


def _read(path):
    outcomes = {}
    with path.open("rb") as stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            outcomes.update(pickle.load(stream))
    return outcomes


def serve(cases, rank):
    """In a worker: runs `cases`, a dict or a list of functions, in order. GRACE_TEST_CASES=a,b narrows them."""
    named = cases if isinstance(cases, dict) else {case.__name__: case for case in cases}
    chosen = os.environ.get("GRACE_TEST_CASES")
    with Path(os.environ[_OUTCOMES], str(rank)).open("wb") as stream:
        for name in [name for name in named if not chosen or name in chosen.split(",")]:
            try:
                record = pickle.dumps({name: (True, named[name]())}, protocol=4)
            except Exception:
                traceback.print_exc()
                record = pickle.dumps({name: (False, traceback.format_exc())}, protocol=4)
            stream.write(record)
            stream.flush()

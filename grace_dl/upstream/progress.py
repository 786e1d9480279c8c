"""Runs a long command with its output in a log: shows that it is alive, and on failure says why."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Sequence

from grace_dl.upstream import UpstreamError, cache, installer

_SECONDS_BETWEEN_REPORTS = 15
_COMPILED_FILE = re.compile(r" -c (?:\S+ )*?(\S+\.(?:cc|cpp|c|cu))\b")
#: What a failure looks like in a log, the most telling first, and the cure where we know one.
_CAUSES = (
    (r".*No space left on device.*", "Free some space, or set TMPDIR to a folder on another disk."),
    (r".*Killed signal terminated program.*", "The compiler ran out of memory: try --jobs 1."),
    # In test_compile/, BytePS tries out what it can also do without.
    (r"(?!.*/test_compile/).*\S: (?:fatal )?error: .*", ""),
    (r".*Could NOT find CUDAToolkit.*", "The framework is a CUDA build: set CUDA_HOME to the toolkit."),
    (r" *CMake Error.*(?:\n *[^\s-].*){0,4}", ""),
    (r".*(?:undefined reference to|ld: cannot find).*", ""),
    (r" *[\w.]+(?:Error|Exception): .*", ""),
    (r" *(?:error|ERROR): .*", ""),
)


def run(title: str, command: Sequence[Any], log: Path, **options: Any) -> bytes:
    """Returns the output. It stays in memory until the end, where a full disk cannot cut it short."""
    print(title, flush=True)
    start, output = time.monotonic(), b""
    options.update(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            while process.returncode is None:
                # One that has just ended is read once more, for its last lines.
                process.poll()
                output = _output_after(process, _SECONDS_BETWEEN_REPORTS)
                if process.returncode is None:
                    print(f"  {time.monotonic() - start:4.0f} s  {_state(output.decode(errors='replace'))}", flush=True)
        finally:
            if process.poll() is None:
                # As Ctrl-C would, so that pip can put back a package that it was replacing.
                os.killpg(process.pid, signal.SIGINT)
                output = _output_after(process, 10)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            with contextlib.suppress(OSError):
                cache.write_whole(output, log)
    if process.returncode:
        raise failure(f"{title} failed:\n{cause(output.decode(errors='replace'))}", output, log)
    return output


def failure(message: str, output: bytes, log: Path) -> UpstreamError:
    """An error that says where the log is: at `log`, or failing that in the temporary folder."""
    with contextlib.suppress(OSError):
        return UpstreamError(f"{message}\nThe whole log is in {cache.write_whole(output, log)}")
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(suffix=f"-{log.name}", delete=False) as file:
        file.write(output)
        message += f"\nThe whole log is in {file.name}"
    return UpstreamError(message)


def _output_after(process: subprocess.Popen[bytes], seconds: float) -> bytes:
    """All that the process has written, once it has ended or the time is up."""
    try:
        return process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired as timeout:
        return timeout.output or b""


def _state(log: str) -> str:
    files = _COMPILED_FILE.findall(log)
    if files:
        return f"file {len(files)}: {Path(files[-1]).name}"
    checks = re.findall(r"^ *-- (.{1,60})", log, re.MULTILINE)
    return f"configuring: {checks[-1]}" if checks else "preparing"


def cause(log: str) -> str:
    for pattern, cure in _CAUSES:
        found = re.search(f"^{pattern}", log, re.MULTILINE)
        if found:
            lines = [*found.group().splitlines()[:6], cure]
            break
    else:
        lines = log.splitlines()[-8:]
    return "\n".join(f"  {line.strip()[:400]}" for line in lines if line.strip())


def pip_install(*arguments: str) -> None:
    """Installs into this environment with its pip or uv, one installation at a time."""
    name = f"install-{hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]}"
    title = "Installing " + ", ".join(Path(word).name for word in arguments if not word.startswith("-"))
    with cache.locked(name):
        run(title, [*installer.install_command(), *arguments], cache.folder("logs") / f"{name}.log")

"""Finds the compilers and the other programs that a build runs."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from grace_dl.upstream import UpstreamError

_CURE = "On Debian and Ubuntu: apt-get install build-essential"


def which(program: str) -> str | None:
    """Looks in this environment's bin/ too, which is not on the path unless the environment is activated."""
    return shutil.which(program, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")


def banner(*command: str) -> str:
    """The first line that a command prints, or "" if it cannot run."""
    return _output(*command).partition("\n")[0]


def macro(name: str, *compiler: str) -> str:
    """A macro's value under a C++ compiler and its flags, or "" if the macro is undefined or the compiler fails."""
    found = re.search(rf"^#define {name} (.*)", _output(*compiler, "-E", "-dM", "-x", "c++", os.devnull), re.MULTILINE)
    return found.group(1) if found else ""


def _output(*command: str) -> str:
    program = which(command[0])
    try:
        outcome = subprocess.run([program or command[0], *command[1:]], capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if outcome.returncode else outcome.stdout.strip()


def compilers() -> dict[str, list[str]]:
    """The commands for CC and CXX. Raises, with the cure, if anything that pip cannot supply is missing."""
    found = {}
    for variable, language, usual in (("CXX", "C++", ("g++", "c++")), ("CC", "C", ("gcc", "cc"))):
        chosen = shlex.split(os.environ.get(variable, ""))
        command = chosen or [next((name for name in usual if which(name)), usual[0])]
        if not banner(*command, "--version"):
            detail = f"{variable}={os.environ[variable]} does not run" if chosen else f"{usual[0]} is not on the path"
            raise UpstreamError(f"there is no {language} compiler: {detail}. {_CURE}")
        found[variable] = [os.path.abspath(which(command[0]) or command[0]), *command[1:]]
    if not which("make"):
        raise UpstreamError(f"make is not on the path. {_CURE}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise UpstreamError(f"Python's headers are missing. On Debian and Ubuntu: apt-get install {package}")
    return found

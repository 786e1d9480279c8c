"""A whole exchange of the ResNet-50 gradient from each framework, as a ratio to that from PyTorch."""

from __future__ import annotations

import argparse
import importlib.util
import shutil
import sys
from pathlib import Path

from grace_dl.bench import options, outputs
from grace_dl.errors import SettingsError
from grace_dl.local_ranks import under_horovodrun
from grace_dl.table import table

_FRAMEWORKS = ("torch", "tensorflow", "mxnet")
_METHODS = ["none", *options.LEADING_METHODS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, _METHODS)
    options.add_steps(parser, 15)
    outputs.add_arguments(parser)
    for framework in _FRAMEWORKS:
        parser.add_argument(
            f"--{framework}",
            metavar="PYTHON",
            help=f"an interpreter with {framework} and a patched Horovod; default: this one, or the virtual "
            "environment of that name beside this one",
        )


def _interpreter(framework: str, given: str | None) -> str | None:
    if given:
        if not shutil.which(given):
            raise SettingsError(f"--{framework} must be a Python interpreter, but {given} cannot be run.")
        return given
    if importlib.util.find_spec(framework) and importlib.util.find_spec("horovod"):
        return sys.executable
    return shutil.which(str(Path(sys.prefix).with_name(framework) / "bin" / "python"))


def run(args: argparse.Namespace) -> int:
    options.check(args, needs=())
    interpreters = {framework: _interpreter(framework, getattr(args, framework)) for framework in _FRAMEWORKS}
    missing = [framework for framework, python in interpreters.items() if not python]
    cures = " ".join(f"Found no {name}: run `make env-{name}`, or pass --{name} PYTHON." for name in missing)
    if "torch" in missing or len(missing) > 1:
        raise SettingsError(f"This compares torch with at least one other framework. {cures}")

    arguments = {"methods": args.methods, "steps": args.steps}
    times = {
        framework: under_horovodrun(
            2, "grace_dl.bench.frameworks_worker", {**arguments, "framework": framework}, python
        )
        for framework, python in interpreters.items()
        if python
    }
    header, rows = ["method"], [[spec] for spec in args.methods]
    for framework, of_spec in times.items():
        header += [f"{framework}, ms"] + ["times torch"] * (framework != "torch")
        for row, spec in zip(rows, args.methods):
            row += [f"{of_spec[spec]:.1f}"] + [f"{of_spec[spec] / times['torch'][spec]:.2f}"] * (framework != "torch")
    print("\nA whole exchange: two ranks on loopback, through Horovod's wrappers\n")
    print(f"{table(header, rows)}\n{cures}".rstrip())
    outputs.save(args, times)
    return 0

"""The `grace-dl` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Sequence

from grace_dl import GraceError, __version__

#: Name: (module with `add_arguments(parser)` and `run(args) -> int`, summary). Only the chosen one is imported.
COMMANDS = {
    "bench": ("grace_dl.bench", "run benchmarks of speed and accuracy"),
    "build": ("grace_dl.upstream.build", "fetch, patch, compile and install Horovod or BytePS"),
    "cluster": ("grace_dl.cluster", "start a BytePS cluster on this machine, and run a command on each worker"),
    "compile": ("grace_dl.precompile", "compile the CPU kernels now, instead of at their first use"),
    "demo": ("grace_dl.demo", "train on two Horovod ranks, with and without compression"),
    "doctor": ("grace_dl.upstream.doctor", "check what is installed, and say how to fix any problem"),
    "methods": ("grace_dl.listing", "list the compression methods and their settings"),
    "patches": (
        "grace_dl.upstream.maintain",
        "for maintainers: edit the Horovod or BytePS patches as git commits, and save them",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="grace-dl", description="Gradient compression for distributed training.")
    parser.add_argument("--version", action="version", version=f"grace_dl {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    try:
        for name, (module, summary) in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if words[:1] == [name]:
                chosen = importlib.import_module(module)
                chosen.add_arguments(command)
                words[1:] = getattr(chosen, "with_defaults", list)(words[1:])
        args = parser.parse_args(words)
        return chosen.run(args)
    except GraceError as error:
        print(f"grace-dl: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

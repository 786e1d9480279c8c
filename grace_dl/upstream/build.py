"""`grace-dl build`: installs a patched upstream, built for the frameworks of this environment."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from grace_dl.upstream import UpstreamError, installed, installer, pins, progress, source
from grace_dl.upstream.recipes import FRAMEWORKS, Recipe, compatibility, recipe_for
from grace_dl.upstream.wheel import Wheel, copy_whole

_MOST_JOBS_BY_DEFAULT = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("upstream", metavar="UPSTREAM[==VERSION]", help="horovod, horovod==0.18.2 or byteps")
    parser.add_argument(
        "--archive", metavar="FILE", type=Path, help="use this source archive, or the one in this folder, offline"
    )
    parser.add_argument("--jobs", metavar="N", type=int, help="parallel compile jobs (default: one per core, up to 8)")
    parser.add_argument("--wheel-dir", metavar="DIR", type=Path, help="also save the wheel in DIR, for other machines")
    parser.add_argument("--no-install", action="store_true", help="save the wheel in --wheel-dir without installing it")
    device = parser.add_mutually_exclusive_group()
    device.add_argument("--gpu", action="store_const", const=True, help="require CUDA and NCCL (default: if found)")
    device.add_argument("--cpu", action="store_const", const=False, dest="gpu", help="build without CUDA and NCCL")


def run(args: argparse.Namespace) -> int:
    if args.jobs is not None and args.jobs < 1:
        raise UpstreamError(f"--jobs must be 1 or more, not {args.jobs}")
    if args.no_install and not args.wheel_dir:
        raise UpstreamError("--no-install needs --wheel-dir DIR, the folder to save the wheel in")
    release = pins.find(args.upstream)
    if args.archive:
        source.fetch(release, args.archive)
    recipe = recipe_for(release)
    _choose_frameworks(recipe)
    recipe.wants_gpu = args.gpu
    recipe.check()
    compatibility.check(recipe)
    for warning in recipe.warnings():
        print(f"Warning: {warning}", file=sys.stderr)
    wheel = Wheel(recipe)
    if args.gpu and wheel.gpu.lack:
        raise UpstreamError(f"cannot build {release} for GPUs: {wheel.gpu.lack}")
    if args.wheel_dir:
        _make_writable(args.wheel_dir)
    present = installed.version(release.name) == wheel.version
    up_to_date = present and installed.is_intact(release.name)
    if up_to_date:
        print(f"{release.name} {wheel.version} is installed and up to date")
        if not args.wheel_dir:
            return 0

    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            # Unwinding stops the compilers and removes the tree.
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    start = time.monotonic()
    try:
        path = wheel.get(args.archive, args.jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS_BY_DEFAULT))
        if args.wheel_dir:
            print(f"Wrote {copy_whole(path, args.wheel_dir)}")
        if up_to_date or args.no_install:
            return 0
        progress.pip_install(*(["--force-reinstall", "--no-deps"] if present else []), str(path))
    except OSError as error:
        raise UpstreamError(f"cannot build {release}: {error}") from error
    print(f"Installed {release.name} {wheel.version} in {time.monotonic() - start:.0f} s")
    return 0


def _make_writable(folder: Path) -> None:
    """Fails now, not after minutes of compiling."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UpstreamError(f"cannot write to --wheel-dir {folder}: {error.strerror}") from error


def _choose_frameworks(recipe: Recipe) -> None:
    """Honours the upstream's own switches, such as HOROVOD_WITHOUT_MXNET=1."""
    prefix = recipe.prefix
    for package, name in FRAMEWORKS.items():
        if os.environ.get(f"{prefix}_WITHOUT_{name}", "0") not in ("", "0"):
            recipe.frameworks.pop(package, None)
        elif os.environ.get(f"{prefix}_WITH_{name}", "0") not in ("", "0") and package not in recipe.frameworks:
            raise UpstreamError(
                f"{prefix}_WITH_{name} is set, but {package} is not installed for {sys.executable}. "
                "Install it, or unset the variable."
            )
    if not recipe.frameworks:
        raise UpstreamError(
            f"there is no framework to build {recipe.release.name} for. Install one of {', '.join(FRAMEWORKS)} first: "
            f"{' '.join(installer.install_command())} torch"
        )

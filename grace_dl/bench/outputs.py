"""Where a suite's figures go, besides its tables."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
from pathlib import Path
from typing import Any, Dict, List

from grace_dl.bench.turns import progress
from grace_dl.errors import SettingsError
from grace_dl.local_ranks import require

Row = Dict[str, Any]
Rows = List[Row]


def add_arguments(parser: argparse.ArgumentParser, plot: str | None = None) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    if plot:
        parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw {plot} here")


def check(args: argparse.Namespace) -> None:
    """Before the measurement, which a failure to write would lose."""
    plot = getattr(args, "plot", None)
    if plot:
        require("matplotlib")
        from matplotlib.backend_bases import FigureCanvasBase

        if plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise SettingsError(f"--plot takes a picture's name, such as plot.png or plot.svg, not {plot}.")
    for path in filter(None, (getattr(args, "json", None), plot)):
        make_folder(path.parent)
        if path.is_dir():
            raise SettingsError(f"{path} is a folder. Name a file.")


def default_to(args: argparse.Namespace, stem: Path) -> None:
    """For a suite that always writes its files. It checks them too."""
    args.json = args.json or stem.with_suffix(".json")
    if importlib.util.find_spec("matplotlib"):
        args.plot = args.plot or stem.with_suffix(".png")
    elif not args.plot:
        progress("There will be no plot. For one, run `pip install matplotlib`.")
    check(args)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"Cannot make the folder {folder}: {error.strerror}. Name another place.") from None
    if not os.access(folder, os.W_OK):
        raise SettingsError(f"Cannot write in {folder}. Name another place.")


def save(args: argparse.Namespace, figures: Any) -> None:
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1))


def label(row: Row) -> str:
    return f"{row['method']} ({row['choice']['spec']})" if "choice" in row else row["method"]


def verdict(row: Row) -> list[str]:
    """A table's last two cells."""
    return [row["target"], "met" if row["met"] else "missed"] if "met" in row else ["", ""]


def grouped(rows: Rows, *keys: str) -> dict[tuple[Any, ...], dict[str, Row]]:
    """The rows by those keys' values, and then by method, in their first order."""
    groups: dict[tuple[Any, ...], dict[str, Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), {})[row["method"]] = row
    return groups

"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, labelled by Zalando) from its four IDX files."""

from __future__ import annotations

import argparse
import gzip
import zlib
from pathlib import Path

import numpy as np

from grace_dl.errors import GraceError

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", default=DEBIAN_FOLDER, metavar="FOLDER", help="where Fashion-MNIST's IDX files are")


def check(folder: str) -> None:
    for part in ("train", "t10k"):
        load(folder, part)


def _read(folder: Path, stem: str, dimensions: int, option: str) -> np.ndarray:
    found = [path for path in (folder / f"{stem}.gz", folder / stem) if path.is_file()]
    if not found:
        raise GraceError(
            f"{folder} has no {stem}.gz. Run `apt-get install dataset-fashion-mnist`, or name the folder with {option}."
        )
    try:
        raw = found[0].read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        shape = np.frombuffer(raw, ">i4", dimensions, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise GraceError(f"{found[0]} is not a whole IDX file ({error}). Fetch it again.") from None


def load(folder: str, part: str, option: str = "--data") -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of 'train' or 't10k'."""
    images = _read(Path(folder), f"{part}-images-idx3-ubyte", 3, option)
    return images, _read(Path(folder), f"{part}-labels-idx1-ubyte", 1, option)

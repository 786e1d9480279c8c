"""The finished runs of `grace-dl bench quality`, in a file each, so that none has to be trained twice."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from grace_dl.bench import fashion_mnist, gcide
from grace_dl.bench.outputs import Row, Rows
from grace_dl.errors import GraceError

_RESULTS = ("method", "rate", "seed", "loss", "accuracy", "sent_bytes", "dense_bytes", "curve")


class Setup(NamedTuple):
    """What runs must have in common to be compared."""

    workload: str
    ranks: int
    steps: int
    #: Of the data, wherever that lies.
    checksum: str

    def __str__(self) -> str:
        return f"{self.workload} on {self.ranks} ranks"


def checksum(workload: str, data: str) -> str:
    """It raises if the data cannot be read."""
    if workload == "transformer":
        return f"{zlib.crc32(gcide.load(data)):08x}"
    arrays = [array for part in ("train", "t10k") for array in fashion_mnist.load(data, part, "--images")]
    return f"{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"


def folder_of(out: Path, setup: Setup) -> Path:
    return out / "runs" / f"{setup.workload}-{setup.ranks}-ranks-{setup.steps}-steps-{setup.checksum}"


def keep(folder: Path, run: Row) -> None:
    path = folder / f"{quote(run['method'], safe=' ,=')} rate {run['rate']:g} seed {run['seed']}.json".replace(" ", "-")
    # Only a whole file gets the name, so an interrupt leaves nothing that a resume would trip over.
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(run))
    partial.replace(path)


def _read(path: Path) -> Row:
    try:
        run = json.loads(path.read_text())
        return {key: run[key] for key in _RESULTS}
    except (OSError, ValueError, TypeError, KeyError):
        raise GraceError(f"{path} is not a run of `grace-dl bench quality`. Delete it.") from None


def load(folder: Path) -> Rows:
    return [_read(path) for path in sorted(folder.glob("*.json"))]

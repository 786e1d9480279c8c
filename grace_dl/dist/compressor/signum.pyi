# Written by scripts/write_stubs.py.

from typing import MutableMapping

from grace_dl.dist._types import Compressor, Tensor

class SignumCompressor(Compressor):
    """The method `signum`."""

    momentum: float
    momentums: MutableMapping[str, Tensor]
    def __init__(self, momentum: float) -> None: ...

# Written by scripts/write_stubs.py.

from grace_dl.dist._types import Compressor

class AdaqCompressor(Compressor):
    """The method `adaq`."""

    compress_ratio: float
    def __init__(self, compress_ratio: float) -> None: ...

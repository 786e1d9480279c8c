# Written by scripts/write_stubs.py.

from grace_dl.dist._types import Compressor

class DgcCompressor(Compressor):
    """The method `dgc`."""

    compress_ratio: float
    def __init__(self, compress_ratio: float) -> None: ...

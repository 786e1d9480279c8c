# Written by scripts/write_stubs.py.

from grace_dl.tensorflow._types import Compressor

class RandomKCompressor(Compressor):
    """The method `randomk`."""

    compress_ratio: float
    def __init__(self, compress_ratio: float) -> None: ...

# Written by scripts/write_stubs.py.

from grace_dl.dist._types import Compressor

class SketchCompressor(Compressor):
    """The method `sketch`."""

    quantiles: int
    def __init__(self, quantiles: int) -> None: ...

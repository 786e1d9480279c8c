# Written by scripts/write_stubs.py.

from grace_dl.torch._types import Compressor

class ThresholdCompressor(Compressor):
    """The method `threshold`."""

    threshold: float
    def __init__(self, threshold: float) -> None: ...

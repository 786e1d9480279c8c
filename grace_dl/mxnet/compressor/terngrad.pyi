# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class TernGradCompressor(Compressor):
    """The method `terngrad`."""
    def __init__(self) -> None: ...

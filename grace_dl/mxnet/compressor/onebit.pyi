# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class OneBitCompressor(Compressor):
    """The method `onebit`."""
    def __init__(self) -> None: ...

# Written by scripts/write_stubs.py.

from grace_dl.dist._types import Compressor

class OneBitCompressor(Compressor):
    """The method `onebit`."""
    def __init__(self) -> None: ...

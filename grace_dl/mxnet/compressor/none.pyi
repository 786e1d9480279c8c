# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class NoneCompressor(Compressor):
    """The method `none`."""
    def __init__(self) -> None: ...

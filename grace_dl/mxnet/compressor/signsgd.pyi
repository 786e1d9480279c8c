# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class SignSGDCompressor(Compressor):
    """The method `signsgd`."""
    def __init__(self) -> None: ...

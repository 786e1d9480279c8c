# Written by scripts/write_stubs.py.

from grace_dl.mxnet._types import Compressor

class INCEPTIONNCompressor(Compressor):
    """The method `inceptionn`."""

    error_bound: float
    def __init__(self, error_bound: float) -> None: ...

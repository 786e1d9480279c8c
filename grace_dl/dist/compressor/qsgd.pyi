# Written by scripts/write_stubs.py.

from grace_dl.dist._types import Compressor

class QSGDCompressor(Compressor):
    """The method `qsgd`."""

    quantum_num: int
    bucket_size: int
    def __init__(self, quantum_num: int, bucket_size: int = ...) -> None: ...

QSGDCompressor_CUDA = QSGDCompressor

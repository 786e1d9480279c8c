# Written by scripts/write_stubs.py.

from grace_dl.compat import bucketed
from grace_dl.tensorflow._types import Communicator

class Allgather(Communicator, bucketed.Allgather): ...  # type: ignore[misc]

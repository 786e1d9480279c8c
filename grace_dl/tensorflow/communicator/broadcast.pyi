# Written by scripts/write_stubs.py.

from grace_dl.compat import bucketed
from grace_dl.tensorflow._types import Communicator

class Broadcast(Communicator, bucketed.Broadcast): ...  # type: ignore[misc]

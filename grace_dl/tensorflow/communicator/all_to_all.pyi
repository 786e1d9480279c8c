# Written by scripts/write_stubs.py.

from grace_dl.compat import bucketed
from grace_dl.tensorflow._types import Communicator

class AllToAll(Communicator, bucketed.AllToAll): ...  # type: ignore[misc]

# Written by scripts/write_stubs.py.

from grace_dl.compat import updates
from grace_dl.tensorflow._types import Communicator

class Updates(Communicator, updates.Updates): ...  # type: ignore[misc]

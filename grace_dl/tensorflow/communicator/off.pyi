# Written by scripts/write_stubs.py.

from grace_dl.compat import off
from grace_dl.tensorflow._types import Communicator

class Off(Communicator, off.Off): ...  # type: ignore[misc]

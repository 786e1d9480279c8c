# Written by scripts/write_stubs.py.

from grace_dl.compat import bucketed
from grace_dl.mxnet._types import Communicator

class Broadcast(Communicator, bucketed.Broadcast): ...

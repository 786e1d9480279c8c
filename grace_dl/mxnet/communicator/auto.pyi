# Written by scripts/write_stubs.py.

from grace_dl.auto import communicator as auto
from grace_dl.mxnet._types import Communicator

class Auto(Communicator, auto.Auto): ...

"""The list of methods and memories, and which go together. Docs, imports and tests all come from it."""

from __future__ import annotations

from grace_dl.errors import SettingsError
from grace_dl.methods.adaq import Adaq
from grace_dl.methods.base import Codec, SparseCodec
from grace_dl.methods.casts import BFloat16, Dense, Float16
from grace_dl.methods.dgc import Dgc
from grace_dl.methods.efsignsgd import EFSignSGD
from grace_dl.methods.inceptionn import Inceptionn
from grace_dl.methods.memories import DgcFeedback, EFSignFeedback, Feedback, PowerSGDFeedback, Residual
from grace_dl.methods.natural import Natural
from grace_dl.methods.onebit import OneBit
from grace_dl.methods.powersgd import PowerSGD
from grace_dl.methods.qsgd import QSGD
from grace_dl.methods.randomk import RandomK
from grace_dl.methods.signsgd import SignSGD
from grace_dl.methods.signum import Signum
from grace_dl.methods.sketch import Sketch
from grace_dl.methods.terngrad import TernGrad
from grace_dl.methods.threshold import Threshold
from grace_dl.methods.topk import TopK
from grace_dl.methods.u8bit import U8bit

_CODECS: tuple[type[Codec], ...] = (
    *(Dense, Float16, BFloat16),
    *(TopK, RandomK, Threshold, Dgc, Adaq),
    *(SignSGD, Signum, EFSignSGD, OneBit),
    *(QSGD, TernGrad, Natural, U8bit, Sketch, Inceptionn),
    PowerSGD,
)
CODECS = {codec.name: codec for codec in _CODECS}
MEMORIES = {memory.name: memory for memory in (Feedback, Residual, EFSignFeedback, DgcFeedback, PowerSGDFeedback)}
COMMUNICATOR_NAMES = ("allreduce", "allgather", "broadcast", "alltoall")


def example_spec(codec: type[Codec]) -> str:
    return codec.example or codec.name


def example_specs() -> list[str]:
    """Between them they take every kernel."""
    return [spec for codec in CODECS.values() for spec in (example_spec(codec), *codec.variants)]


def default_communicator(codec: type[Codec]) -> str:
    return "allreduce" if codec.summable else "allgather"


def check_memory(codec: Codec, memory: Feedback) -> None:
    if isinstance(memory, DgcFeedback) and not isinstance(codec, SparseCodec):
        reason = "it clears the entries that were sent, so it needs a method that sends only some"
    elif isinstance(memory, DgcFeedback) and isinstance(codec, SparseCodec) and codec.rounds_values:
        reason = "it clears the entries that were sent, and so would lose what `bits` rounds off them"
    elif isinstance(memory, (EFSignFeedback, PowerSGDFeedback)) and memory.name != codec.name:
        reason = f"it belongs to the {memory.name} compressor"
    elif isinstance(memory, EFSignFeedback) and isinstance(codec, EFSignSGD) and memory.lr != codec.lr:
        raise SettingsError(f"efsignsgd has lr={codec.lr} but its memory has lr={memory.lr}. Give both the same lr.")
    else:
        return
    valid = " or ".join(map(repr, dict.fromkeys([codec.default_memory, "residual"])))
    raise SettingsError(f"The {memory.name} memory cannot be used with {codec.name}: {reason}. Use the memory {valid}.")


def check_communicator(codec: type[Codec], communicator: str) -> None:
    if communicator == "allreduce" and not codec.summable:
        reason = "its payloads cannot be added up"
    elif communicator == "alltoall" and codec.summable:
        reason = "its payloads are added up, so its traffic does not grow with the ranks anyway"
    elif communicator == "alltoall" and codec.varying:
        reason = "the size of its payloads varies"
    else:
        return
    valid = default_communicator(codec)
    raise SettingsError(f"{communicator} cannot carry {codec.name}: {reason}. Use the communicator {valid!r}.")

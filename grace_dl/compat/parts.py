"""The base classes of compressors and memories, and where their state is found."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Iterator, Sequence

from grace_dl.framework import Framework, Tensor


class Part:
    framework: ClassVar[Framework]


class Compressor(Part, ABC):
    """Turns a tensor into a payload and back.

    Another rank's payload is decompressed with this rank's `ctx`, so what depends on the gradient must be in the
    payload. A method that returns something else than it should makes the step raise a `GraceError` that names it.

    Args:
        average: False if `aggregate` gives the final result, which is then not divided by the number of ranks.
        tensors_size_are_same: False if payloads can differ in size between ranks.

    Example:
        >>> from grace_dl.dist import Compressor
        >>> from grace_dl.dist.communicator.allgather import Allgather
        >>> from grace_dl.dist.memory.none import NoneMemory
        >>> class Mean(Compressor):
        ...     def compress(self, tensor, name):
        ...         return [tensor.mean()], tensor.shape
        ...     def decompress(self, tensors, ctx):
        ...         return tensors[0].expand(ctx)
        >>> Allgather(Mean(), NoneMemory()).step(torch.tensor([1.0, 3.0]), "weight")
        tensor([2., 2.])
    """

    average = True
    tensors_size_are_same = True

    def __init__(self, average: bool = True, tensors_size_are_same: bool = True) -> None:
        self.average = average
        self.tensors_size_are_same = tensors_size_are_same

    @abstractmethod
    def compress(self, tensor: Tensor, name: str) -> tuple[Sequence[Tensor], Any]:
        """Takes a gradient and its name. Returns the tensors to send, and a context that stays on this rank."""

    @abstractmethod
    def decompress(self, tensors: Sequence[Tensor], ctx: Any) -> Tensor:
        """The tensor that one rank's payload `tensors` stands for."""

    def aggregate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Combines the ranks' decompressed tensors."""
        return sum(tensors[1:], tensors[0])


class Memory(Part, ABC):
    """Carries what compression left out into later steps. That is called error feedback.

    Keep state in dicts keyed by the tensor's name: those are saved in checkpoints, and put back if a step fails.

    Example:
        >>> from grace_dl.dist import Memory
        >>> class Residual(Memory):
        ...     def __init__(self):
        ...         self.residuals = {}
        ...     def compensate(self, tensor, name):
        ...         return tensor + self.residuals.get(name, 0)
        ...     def update(self, tensor, name, compressor, tensor_compressed, ctx):
        ...         self.residuals[name] = tensor - compressor.decompress(tensor_compressed, ctx)
        >>> grace = grace_from_params("topk:0.5")
        >>> grace.memory = Residual()
        >>> [grace.step(torch.tensor([2.0, -3.0]), "weight") for _ in range(2)]
        [tensor([ 0., -3.]), tensor([4., 0.])]
    """

    @abstractmethod
    def compensate(self, tensor: Tensor, name: str) -> Tensor:
        """The tensor to compress in place of the gradient."""

    def update(  # noqa: B027
        self, tensor: Tensor, name: str, compressor: Compressor, tensor_compressed: Sequence[Tensor], ctx: Any
    ) -> None:
        """Called with the compensated tensor and its payload."""


def walk(path: str, part: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """A part and those that it wraps, each with its dotted path."""
    if id(part) not in seen:
        seen.add(id(part))
        yield path, part
        for attribute, value in list(getattr(part, "__dict__", {}).items()):
            if isinstance(value, Part):
                yield from walk(f"{path}.{attribute}", value, seen)


def defined_by_user(instance: object, base: type, methods: Sequence[str]) -> bool:
    """Whether one of the methods is other than `base`'s."""
    own = getattr(instance, "__dict__", {})
    return any(name in own or getattr(type(instance), name, None) is not getattr(base, name) for name in methods)

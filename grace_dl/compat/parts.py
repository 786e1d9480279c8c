"""The base classes of compressors and memories, and where their state is found.

**What your classes receive.** They get a copy of the gradient, in float32 if it was in half precision, and divided by
the loss scale under `use_scaler`. If the gradient is not finite they get zeros, and the result is NaN on every rank. In
PyTorch the copy is on the gradient's device, and so is a built-in memory. Payloads travel through the host, which waits
once per tensor to learn whether it is finite.

**Built-in memories with your compressor.** `DgcMemory` treats the entries that decompress to nonzero as sent.
`EFSignSGDMemory` multiplies by `lr`, and leaves the division to your `aggregate`.

**Subclasses of built-in classes.** Their state is in GRACE's attributes, as dicts of tensors: `residuals`, DGC's
`gradients`, Signum's `momentums` and PowerSGD's `q_memory`. Their `ctx` is opaque. Their payloads are:

| compressor | `tensors` |
|---|---|
| `none`, `fp16`, `bf16` | the cast tensor |
| `topk` without `bits`, `dgc`, `threshold` | the values, and their flat int32 positions |
| `randomk` | the values |
| the others | packed int32 words and scales, as `field_types` says in each file of `grace_dl/methods/` |

In a subclass of `TopKCompressor`, `bits` is the built-in setting only if it was passed to that constructor. When its
`compress` is called directly, PowerSGD does one iteration on the rank's own matrix, and the ranks' factors are
gathered.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Iterator, Sequence

from grace_dl.framework import Framework, Tensor


class Part:
    framework: ClassVar[Framework]


class Compressor(Part, ABC):
    """The base class of compressors, which turn a gradient into a smaller payload and back.

    Define `compress` and `decompress`. Other ranks' payloads are decompressed with this rank's `ctx`, so anything that
    depends on the gradient's values, such as a scale, must be in the payload. If one of your methods returns the wrong
    type or shape, the step raises a `GraceError` that names it.

    Args:
        average: Whether the result of `aggregate` is divided by the number of ranks. Pass False if it is final.
        tensors_size_are_same: Whether a payload has the same size on all ranks. Pass False if it can differ.

    Examples:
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
        """Compresses one gradient.

        Args:
            tensor: The gradient, after the memory's `compensate`.
            name: Its name, the same in every step.

        Returns:
            A pair: the payload, which is a list of tensors to send, and a context of any type, such as the gradient's
            shape. The context stays on this rank and is passed to `decompress`.
        """

    @abstractmethod
    def decompress(self, tensors: Sequence[Tensor], ctx: Any) -> Tensor:
        """Turns one rank's payload back into a tensor of the gradient's shape.

        Args:
            tensors: The payload, from this rank or another.
            ctx: The context that `compress` returned on this rank.
        """

    def aggregate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Combines the ranks' decompressed tensors into one. By default it returns their sum.

        Args:
            tensors: One decompressed tensor for each rank.
        """
        return sum(tensors[1:], tensors[0])


class Memory(Part, ABC):
    """The base class of error feedback, which adds what compression left out (the residual) to later gradients.

    Define `compensate`, and usually `update`. Keep your state in dicts keyed by the tensor's name. Such dicts are saved
    in checkpoints, and restored if a step fails.

    Examples:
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
        """Returns the tensor to compress, which is usually the gradient plus its residual.

        Args:
            tensor: The gradient.
            name: Its name, the same in every step.
        """

    def update(  # noqa: B027
        self, tensor: Tensor, name: str, compressor: Compressor, tensor_compressed: Sequence[Tensor], ctx: Any
    ) -> None:
        """Called after compression, to store the new residual. By default it does nothing.

        Args:
            tensor: What `compensate` returned.
            name: The gradient's name.
            compressor: The compressor, whose `decompress` shows what was sent.
            tensor_compressed: The payload that `compress` returned.
            ctx: The context that `compress` returned.
        """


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

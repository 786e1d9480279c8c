"""What the exchange of updates asks of a front end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Iterable, NamedTuple

from grace_dl.framework import Tensor
from grace_dl.kernels.arrays import Array


class Tensors(NamedTuple):
    """A model's tensors by name, in an order that all ranks share. A tied one stands once."""

    #: Those that are trained.
    parameters: dict[str, Tensor]
    #: The running statistics of normalisation layers. Each round averages them, uncompressed.
    statistics: dict[str, Tensor]
    #: Frozen parameters and other buffers, of any type. They take rank 0's values at the start and in `settle`.
    others: dict[str, Tensor]


class Model(ABC):
    """A model with its optimizer. The front end also tells the exchange of each step, and of loaded weights."""

    #: Whether the optimizer's step has the same size however large the gradient is, as Adam's has.
    normalises: bool

    @abstractmethod
    def tensors(self) -> Tensors:
        """Called at every step. It returns the same object for as long as nothing has changed."""

    @abstractmethod
    def names_of(self, tensors: Iterable[Tensor]) -> list[str]:
        """The names of those among the tensors that are the model's."""

    @abstractmethod
    def read(self, tensor: Tensor, on_host: bool) -> Array:
        """Its values, not to be written. Unless `on_host`, they stay on a GPU that has kernels."""

    def open(self, tensor: Tensor, on_host: bool) -> Array:
        """As `read`, of an array that is written and then passed to `commit`."""
        return self.read(tensor, on_host)

    @abstractmethod
    def commit(self, array: Array, tensor: Tensor) -> None:
        """Makes an array from `open` the tensor's values, if it is not the tensor's own memory."""

    def drop_copies(self) -> None:  # noqa: B027
        """Called after weights were written outside a step, in case a wrapper computes on copies of them."""

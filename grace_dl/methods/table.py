"""One kind of state, in which a subtraction may be put off until the next step."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Dict, Iterable, Sequence

from grace_dl.kernels.arrays import Array
from grace_dl.methods.job import Spec


class StateTable(Dict[str, Array]):
    """Arrays by tensor name. Whoever reads one gets its true value."""

    #: The names of the arrays that a script has been given. It may keep them, so nothing is put off for those.
    _lent: frozenset[str] = frozenset()

    def __init__(self) -> None:
        super().__init__()
        self._deferred: dict[str, tuple[Array, Deferral, int]] = {}

    def lend(self, name: str) -> Array:
        array = self[name]
        if name not in self._lent:
            self._lent |= {name}
        return array

    def catch_up(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._deferred:
                array, deferral, index = self._deferred.pop(name)
                deferral.subtract(array.ravel(), index)

    def get(self, name: str, default: Any = None) -> Any:
        if name in self._deferred:
            self.catch_up([name])
        return dict.get(self, name, default)

    def __getitem__(self, name: str) -> Array:
        self.catch_up([name])
        return super().__getitem__(name)

    def items(self) -> Any:
        self.catch_up(list(self._deferred))
        return super().items()

    def values(self) -> Any:
        self.catch_up(list(self._deferred))
        return super().values()


class Deferral:
    """A scheme's subtractions of what it has sent from the residuals.

    Where the payload is known only after the pass over the residual, subtracting it would take a pass of its own. So
    that is left to the next step's pass, unless the residual is read before. `subtract(residual, index)` does it for
    one of the scheme's tensors, from the scheme's buffers.
    """

    def __init__(self, specs: Sequence[Spec], subtract: Callable[[Array, int], object]) -> None:
        self._names, self.subtract = [spec.name for spec in specs], subtract
        #: Weak, since the table refers to this object.
        self._table: Callable[[], Any] = lambda: None

    def follow(self, table: Any) -> None:
        """Call it before the buffers are written again, since a script may have replaced the memory."""
        earlier, self._table = self._table(), weakref.ref(table)
        if earlier is not None and earlier is not table:
            earlier.catch_up(self._names)

    def defer(self, span: slice) -> None:
        table = self._table()
        for index, name in enumerate(self._names[span], span.start):
            table._deferred[name] = dict.get(table, name), self, index
        table.catch_up(table._lent.intersection(self._names[span]))

    def take(self, span: slice) -> list[bool]:
        """For each tensor, whether its subtraction is still to be done. If so, the caller has to do it."""
        table, taken = self._table(), []
        for name in self._names[span]:
            array, deferral, _ = table._deferred.get(name, (None, None, 0))
            taken.append(deferral is self and array is dict.get(table, name))
            if taken[-1]:
                del table._deferred[name]
        return taken

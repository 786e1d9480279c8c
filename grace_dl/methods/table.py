"""One kind of state, in which a subtraction may be put off until the next step."""

from __future__ import annotations

from typing import Any, Dict, Iterable, Sequence

from grace_dl.kernels import cpu
from grace_dl.kernels.arrays import Array


class StateTable(Dict[str, Array]):
    """Arrays by tensor name. Whoever reads one gets its true value.

    Subtracting a sign method's payload from the residual would take a pass of its own, since the means are known only
    after the first. So it is deferred to the next step's pass, unless the residual is read before.
    """

    def __init__(self) -> None:
        super().__init__()
        self._deferred: dict[str, tuple[Array, Array]] = {}

    def defer(self, names: Sequence[str], means: Sequence[Array]) -> None:
        self._deferred.update(zip(names, zip(map(super().get, names), means)))

    def take_deferred(self, names: Sequence[str], means: Sequence[Array]) -> list[bool]:
        """For each name, whether just these means are still to be subtracted. If so, the caller has to do it."""
        taken = []
        for name, array, own in zip(names, map(super().get, names), means):
            deferred_on, deferred = self._deferred.get(name, (None, None))
            taken.append(deferred is own and deferred_on is array)
            if taken[-1]:
                del self._deferred[name]
        return taken

    def _catch_up(self, names: Iterable[str]) -> None:
        for name in names:
            array, means = self._deferred.pop(name, (None, None))
            if array is not None:
                cpu.subtract_signs([array.ravel()], [means])

    def get(self, name: str, default: Any = None) -> Any:
        if name in self._deferred:
            self._catch_up([name])
        return dict.get(self, name, default)

    def __getitem__(self, name: str) -> Array:
        self._catch_up([name])
        return super().__getitem__(name)

    def items(self) -> Any:
        self._catch_up(list(self._deferred))
        return super().items()

    def values(self) -> Any:
        self._catch_up(list(self._deferred))
        return super().values()

"""A copy of one tensor's state, for a step whose result may turn out not to be used."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from grace_dl.engine.pairing import Pairing
from grace_dl.engine.routes import Router
from grace_dl.kernels.arrays import DeviceArray


class Snapshot:
    """`names` are those under which the parts meet the tensor."""

    def __init__(self, pairing: Pairing, router: Router, names: Sequence[str]) -> None:
        self._pairing, self._router, self._names = pairing, router, names
        self._entries = {
            path: {name: self._copy(entry) for name, entry in entries.items()}
            for path, entries in pairing.remember(names).items()
        }

    def _copy(self, entry: Any) -> Any:
        framework = self._pairing.framework
        if type(entry) is DeviceArray:
            device: Any = self._router.device_at(entry.place, framework.device)
            copy = device.empty(entry.shape, entry.dtype)
            device.copy([entry], [copy])
            return copy
        if framework.is_tensor(entry):
            return framework.to_tensor(framework.to_array(entry).copy(), entry)
        return entry.copy() if isinstance(entry, np.ndarray) else entry

    def restore(self) -> None:
        self._pairing.restore(self._names, self._entries)

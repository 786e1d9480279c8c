"""`auto`'s compressor and memory. They stay, with their state, while the method that they stand for changes."""

from __future__ import annotations

import dataclasses
from typing import Any

from grace_dl.auto.candidates import Candidate
from grace_dl.auto.trials import Decision
from grace_dl.compat.builtin import BuiltinCompressor, BuiltinMemory, kept_tensors
from grace_dl.compat.params import AUTO
from grace_dl.framework import Framework
from grace_dl.methods.base import Codec
from grace_dl.methods.casts import Dense
from grace_dl.methods.memories import Feedback, Residual
from grace_dl.methods.powersgd import PowerSGD


class AutoCompressor(BuiltinCompressor):
    _catalogue_name, _kinds_of_state = AUTO, PowerSGD.keeps
    #: A worker that joins an elastic job takes rank 0's `state_dict()`.
    same_on_all_ranks = True

    def __init__(self, framework: Framework, method: Candidate) -> None:
        self.framework = framework  # type: ignore[misc]
        self.method = method
        self.decision: Decision | None = None
        #: A checkpoint has been loaded, and no step has followed yet.
        self.restored = False

    def _configured(self) -> Codec:
        codec = self.method.codec
        return dataclasses.replace(codec, **self._from_memory) if self._from_memory else codec

    def switch(self, method: Candidate, decision: Decision | None) -> None:
        self.method, self.decision = method, decision
        for kind in self._state.keys() - method.codec.keeps:
            self._state[kind].clear()

    def state_dict(self) -> dict[str, Any]:
        return {"method": self.method.spec, "decision": self.decision and dict(self.decision._asdict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.method, self.decision = (
            Candidate.read(state["method"]),
            state["decision"] and Decision(**state["decision"]),
        )
        self.restored = True


class AutoMemory(BuiltinMemory):
    _catalogue_name, _kinds_of_state = AUTO, Residual.keeps
    residuals = kept_tensors("residuals")

    def __init__(self, compressor: AutoCompressor) -> None:
        self.framework = compressor.framework  # type: ignore[misc]
        self._compressor = compressor

    def _configured(self) -> Feedback:
        codec = self._compressor.method.codec
        # A method on trial may lose, and then its noise must not stay in the weights. Casts only round.
        on_trial = self._compressor.decision is None and not isinstance(codec, Dense)
        return _RESIDUAL if on_trial or codec.default_memory != "none" else _NO_MEMORY


_RESIDUAL, _NO_MEMORY = Residual(), Feedback()

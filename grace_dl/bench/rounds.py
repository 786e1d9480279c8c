"""A round is the steps from one exchange to the next. Where it has several, only whole rounds can be timed."""

from __future__ import annotations

from grace_dl.bench import rivals
from grace_dl.compat.params import read_params
from grace_dl.errors import SettingsError


def _every(name: str) -> int | str | None:
    return rivals.POST_LOCAL.get(name) if name in rivals.ALL else read_params(name).communicator[1].get("every")


def sends_updates(name: str) -> bool:
    return _every(name) is not None


def steps_a_round(name: str) -> int:
    every = _every(name) or 1
    if isinstance(every, str):
        raise SettingsError(f"{name} has no fixed interval between exchanges to time. Give every as a number.")
    return every

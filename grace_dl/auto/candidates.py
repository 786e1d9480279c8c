"""The methods that `auto` may choose, and which of them are worth timing on a given link."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from grace_dl.auto.link import Link
from grace_dl.compat.params import AUTO, read_params
from grace_dl.engine.cost import Cost, Fabric, cost
from grace_dl.errors import SettingsError
from grace_dl.methods.base import Codec
from grace_dl.methods.catalogue import CODECS, default_communicator
from grace_dl.methods.job import Spec

#: Gentlest first. They train like dense with and without momentum in the optimizer, which `auto` cannot see.
SAFE = ("none", "bf16", "fp16", "qsgd:127", "powersgd:4")


class Candidate(NamedTuple):
    codec: Codec
    route: str

    @classmethod
    def read(cls, spec: str) -> Candidate:
        (name, arguments), _, (route, _) = read_params(spec)
        return cls(CODECS[name](**arguments), route)

    @property
    def spec(self) -> str:
        is_default = self.route == default_communicator(type(self.codec))
        return self.codec.spec if is_default else f"{self.codec.spec},communicator={self.route}"


NONE = Candidate.read("none")


def _read_allowed(spec: Any) -> Candidate:
    if not isinstance(spec, str):
        raise SettingsError(f"The setting among takes strings such as 'topk:0.01', not {spec!r}.")
    (name, _), (memory, _), (route, common) = read_params(spec)
    codec = CODECS.get(name)
    if codec is None:
        reason = f"it is {AUTO} itself" if name == AUTO else "only a built-in method's cost can be known ahead"
    elif codec.votes or codec.default_memory == "dgc":
        reason = "it needs other settings of the optimizer than dense gradients do"
    elif codec.varying:
        reason = "the size of its payloads cannot be known ahead"
    elif common or (memory, route) != (codec.default_memory, default_communicator(codec)):
        reason = (
            "a spec in among may give only the method's own settings, and no memory, communicator or setting such as "
            "skip"
        )
    else:
        return Candidate.read(spec)
    raise SettingsError(f"auto cannot have {spec!r} in among: {reason}. Leave it out, or use it in place of auto.")


def read_candidates(among: Any) -> tuple[Candidate, ...]:
    """Gentlest first, which `none` always is."""
    specs = [spec for spec in (among if isinstance(among, (list, tuple)) else [among]) if spec is not None]
    return tuple(dict.fromkeys([NONE, *map(_read_allowed, specs or SAFE)]))


def _routes(candidate: Candidate, sliced: Candidate, costs: dict[Candidate, Cost], link: Link) -> list[Candidate]:
    """One of the two if it wins both on the link and in work. Otherwise only timing can tell."""

    def beats(one: Cost, other: Cost) -> bool:
        return link.seconds(one) <= link.seconds(other) and one.encoded + one.decoded <= other.encoded + other.decoded

    if beats(costs[candidate], costs[sliced]):
        return [candidate]
    return [sliced] if beats(costs[sliced], costs[candidate]) else [candidate, sliced]


def worth_timing(
    candidates: Sequence[Candidate],
    specs: Sequence[Spec],
    skipped: Sequence[Spec],
    fabric: Fabric,
    has_alltoall: bool,
    link: Link,
) -> dict[Candidate, Cost]:
    """Gentlest first. A method must move fewer bytes than `none`, and other than a gentler one does."""
    found: dict[Candidate, Cost] = {}
    for candidate in candidates:
        ways = [candidate]
        if has_alltoall and candidate.route == "allgather":
            ways.append(candidate._replace(route="alltoall"))
        costs = {way: cost(way.codec, way.route, specs, fabric, skipped) for way in ways}
        for way in _routes(ways[0], ways[1], costs, link) if len(ways) > 1 else ways:
            moved = [each.bytes for each in found.values()]
            if not found or (costs[way].bytes < moved[0] and costs[way].bytes not in moved):
                found[way] = costs[way]
    return found

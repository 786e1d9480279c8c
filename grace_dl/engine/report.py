"""What compression does to each tensor."""

from __future__ import annotations

from typing import Any, Dict, Iterable, List, Sequence

from grace_dl.engine.plan import Plan
from grace_dl.methods.job import Spec
from grace_dl.methods.method import Method
from grace_dl.methods.schemes.sliced import sliced_names
from grace_dl.state.ledger import Ledger
from grace_dl.table import table


class Report(List[Dict[str, Any]]):
    """A dict for each tensor, with `name`, `method`, `dense_bytes`, `sent_bytes` and `error`. It prints as a table."""

    def __repr__(self) -> str:
        sent = [row["sent_bytes"] for row in self]
        total = "all", "", sum(row["dense_bytes"] for row in self), None if None in sent else sum(sent), None
        rows = [_cells(*row.values()) for row in self] + [_cells(*total)]
        return table(["tensor", "method", "dense bytes", "sent bytes", "times less", "error"], rows)


def _cells(name: str, method: str, dense: int, sent: int | None, error: float | None) -> list[str]:
    sizes = ["" if sent is None else f"{sent:,}", f"{dense / sent:,.1f}" if sent else ""]
    return [str(name), method, f"{dense:,}", *sizes, "" if error is None else f"{error:.3g}"]


def report_of(ledger: Ledger, specs: Sequence[Spec], plans: Iterable[Plan], otherwise: Method) -> Report:
    """Has the next exchange measure the errors. A tensor that is in none of the plans takes `otherwise`."""
    planned: dict[str, tuple[Method, int | None]] = {}
    for section in (section for plan in plans for bucket in plan.buckets for section in bucket.sections):
        sizes: Sequence[int | None] = section.scheme.sent_bytes() or [None] * len(section.specs)
        planned.update({spec.name: (section.method, size) for spec, size in zip(section.specs, sizes)})

    def row(spec: Spec) -> dict[str, Any]:
        method, sent = planned.get(spec.name, (otherwise, None))
        return {
            "name": spec.name,
            "method": method.spec if spec.size else "none",
            "dense_bytes": spec.size * spec.dtype.itemsize,
            "sent_bytes": _users_bytes(ledger, spec, method) if sent is None else sent,
            "error": ledger.gauge.error_of(spec),
        }

    ledger.gauge.ask()
    return Report(map(row, specs))


def _users_bytes(ledger: Ledger, spec: Spec, method: Method) -> int | None:
    names = sliced_names(spec.name, ledger.world) if method.route == "alltoall" else [spec.name]
    known = [ledger.gauge.users_bytes[name] for name in names if name in ledger.gauge.users_bytes]
    return sum(known) if known or not spec.size else None

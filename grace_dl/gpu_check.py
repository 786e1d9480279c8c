"""For `grace-dl doctor`: takes a step with every method on the GPU, and prints what sent any to the CPU instead."""

from __future__ import annotations

import json
import warnings
from typing import Any

import torch

from grace_dl.engine import self_check
from grace_dl.kernels.arrays import place_of
from grace_dl.methods.catalogue import example_specs
from grace_dl.torch import grace_from_params
from grace_dl.transports.in_process import Cluster


def faults(gradient: torch.Tensor) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for spec in example_specs():
            grace = grace_from_params(spec)
            grace.bind(Cluster(1).transports[0])
            grace.step(gradient, "gradient")
        place = place_of(grace.framework.locate(gradient))
    of_updates = "" if place is None else self_check.fault_of_outer_step(True, place, grace.framework.device)
    return [text for text in [*(str(each.message) for each in caught), of_updates] if "GPU" in text]


def report() -> dict[str, Any]:
    if not torch.cuda.is_available():
        return {}
    return {"gpu": torch.cuda.get_device_name(), "faults": faults(torch.ones(64, 64, device="cuda"))}


if __name__ == "__main__":
    print(json.dumps(report()))

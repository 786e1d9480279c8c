"""One of the four ranks of `grace-dl bench sharded`."""

from __future__ import annotations

from statistics import median
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from grace_dl.bench.models import MODELS
from grace_dl.bench.outputs import Rows
from grace_dl.bench.rounds import steps_a_round
from grace_dl.bench.sharded import DENSE
from grace_dl.bench.training import join
from grace_dl.bench.turns import take_turns
from grace_dl.dist import enable
from grace_dl.local_ranks import serve
from grace_dl.torch.weights import local_part


class _Contender:
    def __init__(self, name: str, mesh: Any) -> None:
        torch.manual_seed(0)
        self._model, self._data = MODELS["transformer"].build(), torch.Generator().manual_seed(join().rank)
        layers = [each for each in self._model.modules() if isinstance(each, nn.TransformerEncoderLayer)]
        for module in [*layers, self._model]:
            fully_shard(module, mesh=mesh if name == DENSE else mesh["shard"])
        self._optimizer, self._steps = torch.optim.AdamW(self._model.parameters()), 1
        if name == DENSE:
            self._grace = enable(self._model, "off")
        else:
            self._grace = enable(self._model, name, self._optimizer, mesh["replicate"].get_group())
            self._steps = steps_a_round(name)

    def __call__(self) -> float:
        return join().slowest(self._round) / self._steps

    def _round(self) -> None:
        for _ in range(self._steps):
            inputs, labels = MODELS["transformer"].batch(self._data)
            self._optimizer.zero_grad()
            nn.functional.cross_entropy(self._model(inputs), labels).backward()
            self._optimizer.step()

    @torch.no_grad()
    def replicas_agree(self) -> bool:
        with self._grace.shared_weights():
            sums = join().gather(sum(float(local_part(each).abs().sum()) for each in self._model.parameters()))
        return sums[:2] == sums[2:]


def work(link: str, names: list[str], steps: int) -> Rows | None:
    ranks = join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    contenders = {name: _Contender(name, mesh) for name in names}
    times = take_turns(contenders, steps, warm_up=2, label=ranks.report(f"hybrid sharding on {link}"))
    rows = [
        {"method": name, "link": link, "ms": median(times[name]), "same_weights": each.replicas_agree()}
        for name, each in contenders.items()
    ]
    return None if ranks.rank else rows


if __name__ == "__main__":
    serve(work)

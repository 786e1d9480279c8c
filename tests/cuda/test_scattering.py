"""The reduce-scatter and `report()` on a GPU's tensors, against the same on the CPU's."""

import pytest
import torch

from grace_dl.compat.communicator import session_of
from support.gpus import to_gpu
from support.threads import on_ranks

RANKS = 3
#: The last rank holds less of `a`, and nothing of `b`. The step that is measured follows a replayed one.
SHAPES, STEPS = {"a": (7, 9), "b": (2, 5)}, 6


def own_rows_and_report(spec, scatters, move):
    def work(me):
        grace, generator, rows = me.make(spec), torch.Generator().manual_seed(me.rank), []
        session_of(grace).scatters = scatters
        gradients = {name: move(torch.empty(shape)) for name, shape in SHAPES.items()}
        grace.register(gradients)
        for step in range(STEPS):
            if step == STEPS - 2:
                grace.report()
            for gradient in gradients.values():
                gradient.copy_(torch.randn(gradient.shape, generator=generator))
            for sent in [grace.send_step(gradient, name) for name, gradient in gradients.items()]:
                rows += grace.receive_step(*sent).to("cpu", copy=True).chunk(RANKS)[me.rank : me.rank + 1]
        return rows, [(row["sent_bytes"], row["error"]) for row in grace.report()]

    return on_ranks(RANKS, work)


@pytest.mark.parametrize(
    ("spec", "scatters"), [("topk:0.2,bits=4", True), ("bf16", True), ("none", True), ("powersgd:1", False)]
)
def test_a_gpu_gives_what_the_cpu_does(spec, scatters):
    found, expected = (own_rows_and_report(spec, scatters, move) for move in (to_gpu, torch.clone))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)

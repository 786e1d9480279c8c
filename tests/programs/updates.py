"""Runs a generated program that exchanges updates on this rank, and records what the oracles need."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from grace_dl.dist import enable
from programs.training import Training


class WithUpdates(Training):
    def _turn_on(self):
        enable(self._model, self.grace, self._optimizer)

    def _load(self, saved):
        # DDP has just given every rank the weights of rank 0.
        self.module.load_state_dict(saved["model"])
        super()._load(saved)

    def shared(self):
        with self.grace.shared_weights():
            return self.weights()

    def settled(self):
        self.grace.settle()
        return self.weights()


class Alone(Training):
    """This rank without grace_dl or any wrapper. It shows what the optimizer alone makes of each step."""

    def __init__(self, job, program):
        gradients = "backward" if program.gradients == "closure" else program.gradients
        alone = replace(program, is_plain=True, no_sync=False, compiled="", gradients=gradients)
        super().__init__(SimpleNamespace(transport="distributed", rank=job.rank), alone, None)

    def stepped(self, module, step):
        with torch.no_grad():
            for own, other in zip(self.module.parameters(), module.parameters()):
                own.copy_(other)
        return self.train([step]).weights()


def run(job, program):
    steps = range(program.steps[job.rank])
    if program.compiled:
        torch._dynamo.reset()
    straight, alone = WithUpdates(job, program, program.spec), Alone(job, program)
    record = {"start": straight.weights(), "history": []}
    for step in steps:
        stepped, weights = alone.stepped(straight.module, step), straight.train([step]).weights()
        record["history"].append({"stepped": stepped, "weights": weights, "shared": straight.shared()})
    record["end"] = straight.settled()
    if program.resumes_exactly:
        saved = WithUpdates(job, program, program.spec).train(steps[: program.resume_at]).save()
        record["resumed"] = WithUpdates(job, program, program.spec, saved).train(steps[program.resume_at :]).settled()
    return record

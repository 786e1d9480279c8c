"""Runs a generated program on this rank, and records what the oracles need."""

import contextlib
import io
from functools import partial

import torch
from torch import nn

from grace_dl.dist import register_hook
from programs.model import Model, batch, optimizer_of


def _copy(tensor):
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy().copy()


class Training:
    """With no `spec`, it is the same program without grace_dl. `saved` is what `save` returned."""

    def __init__(self, job, program, spec, saved=None):
        self._job, self._program, self._on_ddp = job, program, job.transport == "distributed"
        saved = saved and torch.load(io.BytesIO(saved), weights_only=True)
        torch.manual_seed(program.seed)
        # Without grace, Horovod takes only contiguous gradients.
        self.module = Model(set(program.model) - ({"channels_last"} if not (spec or self._on_ddp) else set()))
        self._optimizer = optimizer_of(program, self.module)
        self._scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2, enabled=program.scaler)
        self.grace = spec and job.grace(f"{spec},timeout=120")
        if self.grace and program.scaler:
            self.grace.use_scaler(self._scaler)
        if saved:
            self.module.load_state_dict(saved["model"])
            for name, parameter in self.module.named_parameters():
                parameter.grad = saved["gradients"][name] if name.startswith("heads") else None
        if saved and program.loads_before_wrapping:
            self.grace.load_state_dict(saved["grace"])
        self._scheduler = self._schedule() if program.scheduler == "before" else None
        self._wrap()
        self._scheduler = self._schedule() if program.scheduler == "after" else self._scheduler
        if saved:
            self._load(saved)
        #: For each step: this rank's gradients, the ranks' result, and the weights after it, each by name.
        self.history = []
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(torch.compiler.disable(self._note_gradient), name))

    def _schedule(self):
        return torch.optim.lr_scheduler.StepLR(self._optimizer, 2, 0.7)

    def _wrap(self):
        program, compile_ = self._program, partial(torch.compile, backend="aot_eager")
        self._model = compile_(self.module) if program.compiled == "module" else self.module
        if self._on_ddp and not program.is_plain:
            self._ddp = self._model = nn.parallel.DistributedDataParallel(self._model, **program.ddp)
        elif not self._on_ddp:
            # A name of the upstreams keeps its size and type for as long as they run.
            named = self._model.named_parameters("" if self.grace else f"program{program.seed}")
            options = {"grace": self.grace} if self.grace else {}
            self._optimizer = self._job.upstream.DistributedOptimizer(
                self._optimizer, named_parameters=named, backward_passes_per_step=program.passes, **options
            )
        self._model = compile_(self._model) if program.compiled == "wrapped" else self._model
        if self._on_ddp and self.grace:
            self._turn_on()
        if program.compiled == "step":
            self._pass = compile_(self._pass)

    def _turn_on(self):
        register_hook(self._model, self.grace)

    def save(self):
        parts = {"model": self.module, "optimizer": self._optimizer, "scaler": self._scaler, "rate": self._scheduler}
        state = {key: part.state_dict() for key, part in parts.items() if part}
        state["grace"] = self.grace.gather_state_dict() if self._program.saves_gathered else self.grace.state_dict()
        # Under zero_grad(set_to_none=False), it matters to an optimizer whether an unused parameter has had a gradient.
        state["gradients"] = {name: each.grad for name, each in self.module.named_parameters()}
        file = io.BytesIO()
        torch.save(state, file)
        return file.getvalue()

    def _load(self, saved):
        self._optimizer.load_state_dict(saved["optimizer"])
        self._scaler.load_state_dict(saved["scaler"])
        if self._scheduler:
            self._scheduler.load_state_dict(saved["rate"])
        if not self._program.loads_before_wrapping:
            self.grace.load_state_dict(saved["grace"])

    def weights(self):
        return {name: _copy(parameter) for name, parameter in self.module.named_parameters()}

    def train(self, steps):
        join = self._program.join
        with contextlib.nullcontext() if join is None else self._ddp.join(divide_by_initial_world_size=join):
            for step in steps:
                self.history.append({"computed": {}})
                self._step(step)
                self.history[-1]["weights"] = self.weights()
        return self

    def _note_gradient(self, name, gradient):
        if gradient is not None:
            computed = self.history[-1]["computed"]
            computed[name] = computed.get(name, 0) + _copy(gradient) / self._scaler.get_scale()

    def _pass(self, images, tokens, labels, heads, factor):
        loss = nn.functional.cross_entropy(self._model(images, tokens, heads), labels) * factor
        if self._program.gradients != "by_hand":
            self._scaler.scale(loss).backward()
            return
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        for parameter, gradient in zip(trained, torch.autograd.grad(loss, trained, allow_unused=True)):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def _compute_gradients(self, step):
        program, rank = self._program, self._job.rank
        self._optimizer.zero_grad(set_to_none=program.set_to_none)
        for index in range(program.passes):
            number = step * program.passes + index
            overflows = (step, rank) in program.overflows and index == step % program.passes
            is_local = program.no_sync and index + 1 < program.passes
            with self._ddp.no_sync() if is_local else contextlib.nullcontext():
                factor = torch.tensor(torch.inf if overflows else 1 / program.passes)
                self._pass(*batch(program.seed, number, rank), program.heads_of(number, rank), factor)

    def _note_result(self, scale):
        gradients = {name: each.grad for name, each in self.module.named_parameters() if each.grad is not None}
        self.history[-1]["result"] = {name: _copy(gradient) / scale for name, gradient in gradients.items()}

    def _step(self, step):
        program, optimizer, scaler = self._program, self._optimizer, self._scaler
        # Only with grace may the wrapped optimizer be left to exchange by itself, whatever steps it.
        is_implicit = not (self._on_ddp or program.clips or program.conserves) and self.grace
        if program.gradients == "closure" and not program.clips and (self._on_ddp or self.grace):
            optimizer.step(lambda: self._compute_gradients(step))
            self._note_result(1)
        elif is_implicit:
            self._compute_gradients(step)
            scaler.step(optimizer)
        else:
            self._compute_gradients(step)
            if not self._on_ddp:
                optimizer.synchronize()
            self._note_result(scaler.get_scale())
            if program.clips:
                scaler.unscale_(optimizer)
                dense = [each for each in self.module.parameters() if each is not self.module.embedding.weight]
                nn.utils.clip_grad_norm_(dense, 0.3)
            with contextlib.nullcontext() if self._on_ddp else optimizer.skip_synchronize():
                scaler.step(optimizer)
        scaler.update()
        if self._scheduler:
            self._scheduler.step()


def run(job, program):
    steps = range(program.steps[job.rank])
    if program.compiled:
        torch._dynamo.reset()
    straight = Training(job, program, program.spec)
    record = {"start": straight.weights(), "history": straight.train(steps).history, "end": straight.weights()}
    record["state"] = straight.grace.state_dict()["ranks"][0]["state"]
    if program.is_lossless:
        record["plain"] = Training(job, program, None).train(steps).weights()
    elif program.resumes_exactly:
        saved = Training(job, program, program.spec).train(steps[: program.resume_at]).save()
        record["resumed"] = Training(job, program, program.spec, saved).train(steps[program.resume_at :]).weights()
    return record

"""The same small language model, trained by each library. The libraries are imported only by the ranks."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import torch
import torch.distributed as dist

from updates.harness import arrays

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
#: In place of a spec: the script has no line of ours.
WITHOUT = "without"
#: A run has two epochs on two ranks, and saves after the first, between two rounds of `every=2`.
STEPS, SAVED_AT, BATCH, ACCUMULATION = 6, 3, 2, 2
_TOKENS = torch.randint(40, (SAVED_AT * BATCH * ACCUMULATION * 2, 8), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in _TOKENS]


def meet():
    if SIZE > 1:
        dist.barrier()


def gather(value):
    values = [value] * SIZE
    if SIZE > 1:
        dist.all_gather_object(values, value)
    return values


def build(lora=False, words=40):
    """Its embedding is tied to its head."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    special = dict.fromkeys(["bos_token_id", "eos_token_id"], 0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=words, n_positions=64, n_embd=16, n_layer=1, n_head=2, **no_dropout, **special)
    )
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))


def trained(model):
    return arrays({name: each for name, each in model.named_parameters() if each.requires_grad})


def overflow_on_rank_1(model, at_pass):
    passes = []

    def hook(gradient):
        passes.append(None)
        return gradient * torch.inf if (RANK, len(passes)) == (1, at_pass) else gradient

    next(each for each in model.parameters() if each.requires_grad).register_hook(hook)


@dataclass
class Run:
    """One training run, which each subclass does in its library. `precision` is "32", "bf16" or "fp16"."""

    spec: object
    folder: Path
    resume: object = None
    lora: bool = False
    precision: str = "32"
    steps: int = STEPS
    #: What the model held each time that it was evaluated, and the last entry of the library's log.
    evaluated: list = field(default_factory=list)
    logged: dict = field(default_factory=dict)

    def __post_init__(self):
        self.model, self.grace = build(self.lora), None
        inner = self.model.get_base_model() if self.lora else self.model
        inner.transformer.register_forward_hook(self._note_evaluation)
        if self.precision == "fp16" and not self.resume:
            overflow_on_rank_1(self.model, at_pass=3)
        self.train()
        meet()
        self.weights = trained(self.model)

    def _note_evaluation(self, module, *_):
        if not module.training:
            self.evaluated.append(trained(self.model))


def _new_accelerate_state():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def _with_scaler(accelerator):
    """Accelerate makes one only for a GPU."""
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=64.0), False


class Transformers(Run):
    def make_trainer(self, **settings):
        from transformers import PrinterCallback, Trainer, TrainingArguments

        _new_accelerate_state()
        settings = TrainingArguments(
            self.folder,
            max_steps=self.steps,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            learning_rate=0.01,
            max_grad_norm=0.1,
            bf16=self.precision == "bf16",
            eval_strategy="steps",
            **dict.fromkeys(["eval_steps", "save_steps", "logging_steps"], SAVED_AT),
            use_cpu=True,
            disable_tqdm=True,
            **settings,
        )
        trainer = Trainer(self.model, settings, train_dataset=EXAMPLES, eval_dataset=EXAMPLES[:6])
        trainer.remove_callback(PrinterCallback)
        if self.precision == "fp16":
            _with_scaler(trainer.accelerator)
        return trainer

    def train(self):
        from grace_dl.integrations.transformers import enable

        trainer = self.trainer = self.make_trainer()
        self.grace = None if self.spec == WITHOUT else enable(trainer, self.spec)
        trainer.train(self.resume and str(self.resume))
        self.logged = trainer.state.log_history[-1]

    @staticmethod
    def checkpoint(folder):
        return folder / f"checkpoint-{SAVED_AT}"

    @staticmethod
    def saved_model(folder):
        from safetensors.torch import load_file

        return load_file(Transformers.checkpoint(folder) / "model.safetensors")


@lru_cache(maxsize=None)
def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(**batch).loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01)

    return Module


class Lightning(Run):
    def make_trainer(self, callbacks, **settings):
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.plugins import MixedPrecision

        scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        precision = {"32": {}, "bf16": {"precision": "bf16-mixed"}, "fp16": {"plugins": scaled}}[self.precision]
        saving = ModelCheckpoint(self.folder, "{step}", save_top_k=-1, enable_version_counter=False)
        usual = {"accumulate_grad_batches": ACCUMULATION, "gradient_clip_val": 0.1, "max_steps": self.steps}
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        return lightning.Trainer(
            accelerator="cpu",
            devices=SIZE,
            callbacks=[*callbacks, saving],
            num_sanity_val_steps=0,
            # Its shuffling takes another order after a resume, with us or without.
            use_distributed_sampler=False,
            **{**usual, **precision, **quiet, **settings},
        )

    def train(self):
        from grace_dl.integrations.lightning import GraceCallback

        callbacks = [] if self.spec == WITHOUT else [GraceCallback(self.spec)]
        trainer, batches = self.make_trainer(callbacks), torch.utils.data.DataLoader
        trainer.fit(
            lightning_module()(self.model),
            batches(EXAMPLES[RANK::SIZE], BATCH),
            batches(EXAMPLES[:6], 3),
            ckpt_path=self.resume,
        )
        self.trainer, self.grace = trainer, callbacks[0].grace if callbacks else None
        self.logged = {key: float(value) for key, value in trainer.callback_metrics.items()}

    @staticmethod
    def checkpoint(folder):
        return folder / f"step={SAVED_AT}.ckpt"

    @staticmethod
    def saved_model(folder):
        saved = torch.load(Lightning.checkpoint(folder), weights_only=True)["state_dict"]
        return {name.removeprefix("model."): each for name, each in saved.items()}


class Accelerate(Run):
    def _tracker(self):
        from accelerate.tracking import GeneralTracker

        class Tracker(GeneralTracker):
            name, requires_logging_directory, tracker = "ours", False, None

            def log(_, values, **options):
                self.logged = values

        return Tracker()

    def train(self):
        from accelerate import Accelerator

        from grace_dl.integrations.accelerate import enable

        _new_accelerate_state()
        precision = "bf16" if self.precision == "bf16" else "no"
        accelerator = self.accelerator = Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=ACCUMULATION, log_with=self._tracker()
        )
        accelerator.init_trackers("run")
        if self.precision == "fp16":
            _with_scaler(accelerator)
        optimizer = torch.optim.AdamW([each for each in self.model.parameters() if each.requires_grad], 0.01)
        model, optimizer = accelerator.prepare(self.model.train(), optimizer)
        self.grace = None if self.spec == WITHOUT else enable(accelerator, model, self.spec)
        if self.resume:
            accelerator.load_state(self.resume)
        for step in range(SAVED_AT if self.resume else 0, self.steps):
            for part in range(ACCUMULATION):
                with accelerator.accumulate(model):
                    tokens = _TOKENS[torch.arange(BATCH) + (step * 5 + part * 2 + RANK * 7) % 20]
                    accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
                    if accelerator.sync_gradients:
                        accelerator.scaler and accelerator.scaler.unscale_(optimizer.optimizer)
                        accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
            accelerator.log({"step": step})
            if step + 1 == SAVED_AT:
                accelerator.save_state(self.checkpoint(self.folder))
                state = accelerator.get_state_dict(model)
                self.evaluated.append(arrays({name: state[name] for name in trained(self.model)}))
        self.grace and self.grace.settle()

    @staticmethod
    def checkpoint(folder):
        return folder / f"checkpoint-{SAVED_AT}"

    saved_model = Transformers.saved_model


LIBRARIES = {"transformers": Transformers, "lightning": Lightning, "accelerate": Accelerate}

"""One rank of `grace-dl bench fine-tune`."""

from __future__ import annotations

import gc
import os
import tempfile
from typing import Any, Dict, List

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

from grace_dl.bench import gcide
from grace_dl.bench.outputs import Row, Rows
from grace_dl.bench.turns import progress
from grace_dl.integrations.transformers import enable
from grace_dl.local_ranks import serve

_LENGTH, _VALIDATION_SEQUENCES = 64, 64
#: More than any tokenizer makes one token of, on average.
_BYTES_A_TOKEN = 6
#: The customary ones: Trainer's own default, and ten times that for adapters.
_RATES = {"full": 5e-5, "lora": 5e-4}
Examples = List[Dict[str, torch.Tensor]]


def _examples(model: str, data: str, count: int) -> Examples:
    """From all over the text, in a random order."""
    text, tokenizer, size = gcide.load(data), AutoTokenizer.from_pretrained(model), _LENGTH * _BYTES_A_TOKEN
    places = torch.randperm(len(text) // size, generator=torch.Generator().manual_seed(0))[:count].tolist()
    passages = [text[place * size : (place + 1) * size].decode(errors="replace") for place in places]
    rows = [torch.tensor(ids[:_LENGTH]) for ids in tokenizer(passages)["input_ids"] if len(ids) >= _LENGTH]
    return [{"input_ids": row, "labels": row} for row in rows]


def _build(model: str, way: str) -> Any:
    set_seed(0)
    built = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if way == "full":
        return built
    from peft import LoraConfig, get_peft_model

    return get_peft_model(built, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


def _run(built: Any, way: str, spec: str, examples: Examples, steps: int, batch: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            learning_rate=_RATES[way],
            eval_strategy="steps",
            eval_steps=steps,
            eval_on_start=True,
            logging_steps=steps,
            save_strategy="no",
            prediction_loss_only=True,
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        held_out = min(_VALIDATION_SEQUENCES, len(examples) // 2)
        trainer = Trainer(built, settings, train_dataset=examples[held_out:], eval_dataset=examples[:held_out])
        trainer.remove_callback(PrinterCallback)
        grace = enable(trainer, spec)
        trainer.train()
    first = trainer.state.log_history[0]["eval_loss"]
    logged = {key: value for entry in trainer.state.log_history for key, value in entry.items()}
    sent, saved = logged.get("grace_sent_bytes", 1), logged.get("grace_saved_bytes", 0)
    last = trainer.evaluate()["eval_loss"] if grace.exchanges_updates else logged["eval_loss"]
    return {"times_less": 1 + saved / sent, "first_loss": first, "shared_loss": logged["eval_loss"], "loss": last}


def work(model: str, data: str, ways: list[str], specs: list[str], steps: int, batch: int) -> Rows | None:
    examples, leads, rows = (
        _examples(model, data, 2 * steps * batch + 2 * _VALIDATION_SEQUENCES),
        os.environ["RANK"] == "0",
        [],
    )
    for way in ways:
        for spec in specs:
            gc.collect()
            rows.append({"way": way, "method": spec, **_run(_build(model, way), way, spec, examples, steps, batch)})
            if leads:
                progress(f"{way}, {spec}: finished with loss {rows[-1]['loss']:.4f}")
    torch.distributed.destroy_process_group()
    return rows if leads else None


if __name__ == "__main__":
    serve(work)

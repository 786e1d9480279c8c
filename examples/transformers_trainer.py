"""Fine-tunes a pretrained language model on Python's own manual, with Hugging Face's Trainer.

torchrun --standalone --nproc-per-node 2 examples/transformers_trainer.py --lora
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from grace_dl.integrations.transformers import enable

parser = argparse.ArgumentParser()
parser.add_argument("--grace", default="topk:0.01,bits=2,every=1,outer_lr=1.5")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--out", default="fine-tuned")
args = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values())[:200_000], verbose=False)["input_ids"]
examples = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).split(64)[:-1]]
model = AutoModelForCausalLM.from_pretrained(args.model)
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

settings = TrainingArguments(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=5e-4 if args.lora else 5e-5,
    logging_steps=10,
    eval_on_start=True,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model, settings, train_dataset=examples[32:], eval_dataset=examples[:32])
grace = enable(trainer, args.grace)

trainer.train()
before, after = trainer.state.log_history[0]["eval_loss"], trainer.evaluate()["eval_loss"]
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"loss {before:.3f} before and {after:.3f} after, {grace.stats()}")
trainer.accelerator.end_training()

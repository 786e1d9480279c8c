"""Fine-tunes a pretrained language model with Hugging Face's Trainer on two ranks, in full and with LoRA."""

from __future__ import annotations

import argparse

from grace_dl.bench import gcide, options, outputs
from grace_dl.bench.comparison import EVERY_STEP
from grace_dl.local_ranks import positive, under_torchrun
from grace_dl.table import table

DENSE = "off"
_WAYS = ["full", "lora"]
_TIMES_LESS, _LOSS_ABOVE = 200, 0.015


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_methods(parser, [EVERY_STEP, f"{EVERY_STEP},outer_lr=1.5"])
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a model's name on the Hugging Face hub, or a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--data", default=gcide.DEBIAN_FILE, metavar="FILE", help="the text to train on, plain or in gzip"
    )
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=_WAYS,
        default=_WAYS,
        help="fine-tune all weights, or LoRA adapters (default: both)",
    )
    parser.add_argument("--steps", type=positive, default=120, help="training steps in each run (default: %(default)s)")
    parser.add_argument("--batch", type=positive, default=2, help="sequences on each rank (default: %(default)s)")
    outputs.add_arguments(parser)


def _cells(row: outputs.Row) -> list[str]:
    losses = [f"{row[key]:.4f}" for key in ("first_loss", "shared_loss", "loss")]
    return [
        row["way"],
        row["method"],
        f"{row['times_less']:,.0f}",
        *losses,
        f"{row['above']:+.2%}",
        *outputs.verdict(row),
    ]


def run(args: argparse.Namespace) -> int:
    options.check(args, needs=("torch", "transformers", "accelerate", *["peft"] * ("lora" in args.ways)))
    gcide.load(args.data)
    arguments = {key: getattr(args, key) for key in ("model", "data", "ways", "steps", "batch")}
    rows = under_torchrun(2, "grace_dl.bench.fine_tune_worker", {**arguments, "specs": [DENSE, *args.methods]})
    for of_way in outputs.grouped(rows, "way").values():
        for name, row in of_way.items():
            row["above"] = row["loss"] / of_way[DENSE]["loss"] - 1
            if name != DENSE:
                met = row["times_less"] >= _TIMES_LESS and row["above"] <= _LOSS_ABOVE
                row.update(target=f"{_TIMES_LESS} times less, within {_LOSS_ABOVE:.1%}", met=met)
    header = ["way", "spec", "times less sent", "loss before", "before settle()", "at the end", "above dense"]
    print(f"\nValidation loss of {args.model} after {args.steps} steps on 2 ranks\n")
    print(table([*header, "target", "verdict"], list(map(_cells, rows))))
    outputs.save(args, {"fine-tune": rows})
    return 0

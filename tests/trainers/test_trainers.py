"""Transformers, Lightning and Accelerate on real ranks. Two ranks run the cases, and three resume what they saved."""

import re
import sys
from pathlib import Path

import pytest

from support.launch import OWN_NETWORK, ROOT, run, run_cases, torchrun
from support.real_job import launcher
from trainers.cases import ON_ONE, ON_THREE, ON_TWO

WORKER = Path(__file__).with_name("worker.py")


def launch(ranks, folder):
    start = [*OWN_NETWORK, *(launcher("distributed", ranks) if ranks > 1 else [])]
    return run_cases(lambda command: run([*start, *command], timeout=900, linger=30), WORKER, folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainers")


@pytest.fixture(scope="module")
def on_two(folder):
    return launch(2, folder)


@pytest.fixture(scope="module")
def on_three(folder, on_two):
    return launch(3, folder)


@pytest.fixture(scope="module")
def on_one(folder, on_two):
    return launch(1, folder)


@pytest.mark.parametrize("case", ON_TWO)
def test_on_two_ranks(on_two, case):
    assert len(on_two[case]) == 2


@pytest.mark.parametrize("case", ON_THREE)
def test_on_three_ranks(on_three, case):
    assert len(on_three[case]) == 3


@pytest.mark.parametrize("case", ON_ONE)
def test_on_one_process(on_one, case):
    assert len(on_one[case]) == 1


@pytest.mark.parametrize("example", ["lightning_fit.py", "accelerate_loop.py"])
def test_an_example_learns_the_digits(example, tmp_path):
    output = run([*OWN_NETWORK, *torchrun(2, ROOT / "examples" / example, "--epochs", 5)], cwd=tmp_path).stdout
    accuracy, dense, sent = re.search(
        r"accuracy ([\d.]+), .*'dense_bytes': (\d+), 'sent_bytes': (\d+)", output
    ).groups()
    assert float(accuracy) > 0.8 and int(dense) > 30 * int(sent)


def test_the_fine_tuning_example_and_its_benchmark(folder, on_two, tmp_path):
    """On the small model that the ranks have left in the folder."""
    model, example = folder / "pretrained", ROOT / "examples" / "transformers_trainer.py"
    command = torchrun(2, example, "--model", model, "--lora", "--steps", 20, "--out", tmp_path)
    before, after = re.search(r"loss ([\d.]+) before and ([\d.]+) after", run([*OWN_NETWORK, *command]).stdout).groups()
    assert float(after) < float(before) and (tmp_path / "adapter_model.safetensors").exists()
    bench = [sys.executable, "-m", "grace_dl.cli", "bench", "fine-tune", "topk:0.01,bits=2,every=1"]
    bench += ["--model", model, "--steps", 3]
    rows = re.findall(r"^\| .*", run([*OWN_NETWORK, *bench, "--data", ROOT / "LICENSE"]).stdout, re.MULTILINE)
    assert [row.split()[1:4:2] for row in rows[2:]] == [
        [way, spec] for way in ("full", "lora") for spec in ("off", "topk:0.01,bits=2,every=1")
    ]


def test_no_trainer_is_imported_until_it_is_used():
    libraries = "{'transformers', 'lightning', 'accelerate', 'torch.distributed.fsdp'}"
    run(
        [
            sys.executable,
            "-c",
            f"import sys, grace_dl.dist, grace_dl.integrations; assert not {libraries} & set(sys.modules)",
        ]
    )

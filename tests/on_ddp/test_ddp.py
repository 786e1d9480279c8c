import json
import re
import sys
from pathlib import Path

import pytest
import torch

from support import promises
from support.launch import BIN, OWN_NETWORK, ROOT, run, run_cases, torchrun
from support.layers import MIXES

HERE = Path(__file__).parent
SCENARIOS = """
    different_branches opposite_orders sparse_embedding tied_and_frozen_weights static_graph own_communicator
    any_object_with_step unequal_payloads powersgd_with_a_dozen_buckets sends_during_backward accumulation
    half_precision_models one_overflowing_step two_models_in_one_backward the_models_own_process_group
    a_layer_unfrozen_later buckets_sent_whole a_group_for_another_device bad_input
""".split()
#: They use what plain DDP lacks in torch 1.13, which `make test-oldest-torch` runs.
NEED_TORCH_2 = ("half_precision_models", "one_overflowing_step", "a_group_for_another_device")


@pytest.fixture(scope="module", params=[2, 3, 4], ids="{} ranks".format)
def outcomes(request):
    return run_cases(lambda command: run(torchrun(request.param, *command[1:]), timeout=1200), HERE / "worker.py")


@pytest.mark.parametrize("spec", promises.LAUNCHED_SPECS)
def test_the_promises_hold(outcomes, spec):
    promises.assert_kept(outcomes, spec)


@pytest.mark.parametrize(
    "case", [*(f"training {spec}" for spec in promises.SPECS), *(f"layers {mix}" for mix in MIXES), *SCENARIOS]
)
def test_under_the_hook(outcomes, case):
    if torch.__version__.startswith("1.") and case in NEED_TORCH_2:
        pytest.skip("needs a later torch")
    first, *others = outcomes[case]
    assert all(other == first for other in others)


def test_stats_agree_with_the_network_interface():
    # A network namespace of its own, so that loopback carries nothing else.
    output = run([*OWN_NETWORK, *torchrun(2, HERE / "traffic_worker.py")]).stdout
    for spec, (counted, carried) in json.loads(re.search("found (.*)", output)[1]).items():
        assert counted <= carried < 1.05 * counted, spec


def test_the_example_learns_and_resumes_bit_for_bit(tmp_path):
    def train(epochs, checkpoint):
        run_example = torchrun(2, ROOT / "examples/ddp.py", "--epochs", epochs, "--checkpoint", tmp_path / checkpoint)
        return float(re.search(r"accuracy ([\d.]+)", run(run_example).stdout)[1])

    assert train(10, "straight") > 0.8
    if torch.__version__.startswith("1."):
        pytest.skip("the example resumes with weights_only, which refuses a Python float in torch 1.13")
    train(3, "resumed"), train(10, "resumed")
    straight, resumed = (torch.load(tmp_path / name, weights_only=True) for name in ("straight", "resumed"))
    torch.testing.assert_close(resumed["model"], straight["model"], rtol=0, atol=0)


def test_every_method_learns(tmp_path):
    outputs = ["--json", tmp_path / "runs.json", "--plot", tmp_path / "plot.png"]
    run([BIN / "grace-dl", "bench", "learn", "--seeds", "1", "--steps", "150", *outputs], timeout=1500)
    accuracies = {each["method"]: each["accuracy"] for each in json.loads((tmp_path / "runs.json").read_text())}
    without_memory = accuracies.pop("topk:0.01,memory=none")
    assert set(accuracies) >= set(promises.SPECS)
    assert {spec: accuracy for spec, accuracy in accuracies.items() if accuracy < 55} == {}
    assert without_memory < accuracies["topk:0.01"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_missing_data_names_the_cure(tmp_path):
    finished = run([sys.executable, "-m", "grace_dl.cli", "bench", "learn", "--data", tmp_path], check=False)
    assert finished.returncode == 1 and "apt-get install dataset-fashion-mnist" in finished.stdout

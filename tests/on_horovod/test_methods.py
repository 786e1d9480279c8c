import re
from pathlib import Path

import pytest

from support import promises
from support.launch import BIN, horovodrun, run, run_cases
from support.layers import MIXES


@pytest.fixture(scope="module", params=[2, 3, 4], ids="{} ranks".format)
def outcomes(request):
    worker = Path(__file__).with_name("methods_worker.py")
    return run_cases(lambda command: horovodrun(request.param, command, timeout=1200), worker)


@pytest.mark.parametrize("spec", promises.LAUNCHED_SPECS)
def test_the_promises_hold(outcomes, spec):
    promises.assert_kept(outcomes, spec)


@pytest.mark.parametrize(
    "case",
    [
        *(f"training {spec}" for spec in promises.SPECS),
        *(f"layers {mix}" for mix in MIXES),
        "unequal_payloads",
        "own_communicator",
    ],
)
def test_ranks_get_what_one_process_computes(outcomes, case):
    first, *others = outcomes[case]
    assert all(other == first for other in others)


def test_the_demo_learns_and_sends_less():
    output = run([BIN / "grace-dl", "demo", "none", "topk:0.01"]).stdout
    (dense_accuracy, dense_bytes), (accuracy, sent) = re.findall(r"\| ([\d.]+)% +\| ([\d,]+)", output)
    assert min(float(dense_accuracy), float(accuracy)) > 93
    assert int(dense_bytes.replace(",", "")) > 45 * int(sent.replace(",", ""))


def test_the_speed_benchmark_reports_both_parts():
    output = run([BIN / "grace-dl", "bench", "speed", "topk:0.01", "--steps", "1"], timeout=900).stdout
    assert re.findall(r"^\| (topk:0.01|stock Horovod) +\| \d", output, re.MULTILINE) == [
        "topk:0.01",
        "stock Horovod",
        "topk:0.01",
    ]

import re
from pathlib import Path

import pytest
import torch

from on_ddp import dropped_cases, mode_cases
from support.launch import run, run_cases, torchrun

#: They use what plain DDP lacks in torch 1.13, which `make test-oldest-torch` runs.
NEED_TORCH_2 = re.compile(
    "skipped|complex|compiled|mixed_types|batched_grad_copy|bucket_cap_mb_list|delayed_parameters|tensor_parallel"
    "|a_new_process_group|refusals|a_discarded_gradient_warns_once|overflows_and_accumulation_do_not_warn"
)


@pytest.fixture(scope="module")
def outcomes():
    worker = Path(__file__).with_name("modes_worker.py")
    return run_cases(lambda command: run(torchrun(3, *command[1:]), timeout=600), worker)


@pytest.mark.parametrize("case", [*dropped_cases.CASES, *mode_cases.CASES])
def test_the_hook_keeps_ddps_contract(outcomes, case):
    if torch.__version__.startswith("1.") and NEED_TORCH_2.search(case):
        pytest.skip("needs a later torch")
    first, *others = outcomes[case]
    assert all(other == first for other in others)

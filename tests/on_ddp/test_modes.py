from pathlib import Path

import pytest

from on_ddp import dropped_cases, mode_cases
from support.launch import run, run_cases
from support.real_job import launcher


@pytest.fixture(scope="module")
def outcomes():
    worker = Path(__file__).with_name("modes_worker.py")
    return run_cases(lambda command: run([*launcher("distributed", 3), *command], timeout=600), worker)


@pytest.mark.parametrize("case", [*dropped_cases.CASES, *mode_cases.CASES])
def test_the_hook_keeps_ddps_contract(outcomes, case):
    first, *others = outcomes[case]
    assert all(other == first for other in others)

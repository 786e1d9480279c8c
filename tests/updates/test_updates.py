"""The exchange of updates on three real ranks. Each transport has one launch, in which the cases assert."""

from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.launch import OWN_NETWORK, run, run_cases
from support.real_job import launcher
from updates.cases import CASES
from updates.harness import WAYS


@lru_cache(maxsize=None)
def outcomes(transport):
    start, worker = [*OWN_NETWORK, *launcher(transport, 3)], Path(__file__).with_name("worker.py")
    with TemporaryDirectory() as folder:
        return run_cases(lambda command: run([*start, *command], timeout=900, linger=30), worker, transport, folder)


@pytest.mark.parametrize("case", CASES)
def test_on_three_ranks(case):
    way, _ = CASES[case]
    assert len(outcomes(WAYS[way])[case]) == 3

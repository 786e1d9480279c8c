"""The manual's Python blocks run on two real ranks: one launch for each framework and upstream."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

from support.byteps_cluster import cluster
from support.launch import horovodrun, run_cases, stack_python
from support.manual import python_blocks

BLOCKS = list(python_blocks())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def launched(framework, upstream):
        launcher = {"horovod": horovodrun, "byteps": cluster}[upstream]
        launch = functools.partial(launcher, 2, cwd=tmp_path_factory.mktemp(framework))
        worker = Path(__file__).with_name("worker.py")
        return run_cases(launch, worker, framework, upstream, python=stack_python(framework))

    return launched


@pytest.mark.parametrize(("block", "framework", "upstream"), BLOCKS, ids=[str(block) for block, *_ in BLOCKS])
def test_a_block_runs_and_keeps_the_ranks_together(outcomes, block, framework, upstream):
    compile(block.code, str(block), "exec")
    if block.needs_a_gpu:
        pytest.skip("the block needs a GPU")
    first, second = outcomes(framework, upstream)[str(block)]
    np.testing.assert_array_equal(first.after, second.after)
    if first.wraps:
        assert not np.array_equal(first.before, first.after), "it did not train"


def test_the_horovod_example_sends_a_three_hundredth(outcomes):
    block, *job = next(each for each in BLOCKS if each[0].page == "horovod.md")
    for rank in outcomes(*job)[str(block)]:
        assert re.search(r"'steps': 1, 'dense_bytes': 4004000, 'sent_bytes': 13\d\d\d\b", rank.printed)

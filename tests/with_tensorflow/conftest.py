from pathlib import Path

import pytest

from support.byteps_cluster import cluster
from support.launch import horovodrun, run_cases

LAUNCHERS = {"horovod": horovodrun, "byteps": cluster}


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    """One launch for each upstream, whichever tests ask and in whatever order."""
    done = {}

    def launch(upstream):
        if upstream not in done:
            done[upstream] = run_cases(
                lambda command: LAUNCHERS[upstream](2, command, timeout=800, env={"HOROVOD_DYNAMIC_PROCESS_SETS": 1}),
                Path(__file__).with_name("worker.py"),
                upstream,
                tmp_path_factory.mktemp(upstream),
            )
        return done[upstream]

    return launch


@pytest.fixture(params=LAUNCHERS)
def upstream(request):
    return request.param


@pytest.fixture
def outcomes(launched, upstream):
    return launched(upstream)

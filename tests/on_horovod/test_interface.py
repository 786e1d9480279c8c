import sys

import horovod.torch as hvd
import pytest

from support.launch import BIN, HOROVOD_LAUNCHER, horovodrun, run

SUM = "import horovod.torch as hvd, torch; hvd.init(); print('sum', hvd.allreduce(torch.ones(1), op=hvd.Sum).item())"


def test_gloo_takes_its_address_from_the_interface_and_not_from_the_hosts_name():
    rename = 'ip link set lo up && hostname has-no-address && exec "$@"'
    alone = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", rename, "sh"]
    launch = [BIN / "horovodrun", "--gloo", "-np", 2, "--start-timeout", 300, sys.executable, "-c", SUM]
    assert run([*alone, *launch]).stdout.count("sum 2.0") == 2


@pytest.mark.skipif(HOROVOD_LAUNCHER == "gloo", reason="for `make test-mpi`")
def test_the_ranks_communicate_through_mpi():
    output = horovodrun(2, [sys.executable, "-c", f"{SUM}; assert hvd.mpi_enabled()"]).stdout
    assert output.count("sum 2.0") == 2


@pytest.mark.skipif(hvd.mpi_built(), reason="this Horovod has MPI")
@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_a_build_without_mpi_refuses_to_train_alone_under_mpirun(variable, monkeypatch):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(ValueError, match="built without MPI.*horovodrun --gloo"):
        hvd.init()

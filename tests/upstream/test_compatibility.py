"""What `grace-dl build` decides from the frameworks' versions, the compiler and MPI, before it compiles."""

import os

import pytest

from grace_dl.upstream import UpstreamError, pins
from grace_dl.upstream.recipes import compatibility, recipe_for
from support.launch import BIN, run


def recipe(upstream, **frameworks):
    found = recipe_for(pins.find(upstream))
    found.frameworks = frameworks
    return found


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    "upstream, package, refused, accepted",
    [
        ("horovod", "torch", "1.4.0", "1.5.0"),
        ("horovod", "tensorflow", "1.14.0", "1.15.5"),
        ("byteps", "tensorflow", "2.8.4", "2.10.0"),
        ("byteps", "mxnet", "1.3.1", "of unknown version"),
        ("horovod==0.18.2", "torch", "1.13.0+cu117", "1.4.0"),
    ],
)
def test_a_version_that_cannot_work_is_refused(upstream, package, refused, accepted):
    compatibility.check(recipe(upstream, **{package: accepted}))
    with pytest.raises(UpstreamError, match=f"needs {package} .* is installed.*_WITHOUT_"):
        compatibility.check(recipe(upstream, **{package: refused}))


def test_the_refusal_comes_before_any_download(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.4.0'")
    env = {"PYTHONPATH": tmp_path, "GRACE_DL_CACHE": tmp_path / "cache", "PIP_NO_INDEX": 1}
    outcome = run([BIN / "grace-dl", "build", "horovod"], env=env, check=False)
    assert outcome.returncode == 1 and "needs torch 1.5 or later, but 1.4.0 is installed" in outcome.stdout
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("upstream", ["horovod", "byteps"])
def test_a_new_torch_needs_a_new_compiler(upstream, tmp_path, monkeypatch):
    compatibility.check(recipe(upstream, torch="2.16.0"))
    monkeypatch.setenv("CXX", script(tmp_path / "old-g++", 'exec g++ "$@" -std=c++17'))
    compatibility.check(recipe(upstream, torch="2.13.0"))
    with pytest.raises(UpstreamError, match=r"torch 2.14.0 needs a C\+\+20 compiler.*Set CXX"):
        compatibility.check(recipe(upstream, torch="2.14.0"))


def test_installing_mpis_headers_later_changes_the_build(tmp_path, monkeypatch):
    """Debian's openmpi-bin has an mpicxx that runs the same with and without libopenmpi-dev."""
    script(tmp_path / "mpirun", "")
    script(tmp_path / "mpicxx", f'test "$1" = -show && echo g++ -lmpi || exec g++ -nostdinc -I{tmp_path} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("HOROVOD_WITHOUT_MPI", raising=False)
    horovod = recipe("horovod", torch="2.13.0")

    def decided():
        return horovod.facts()["mpi"], horovod.environment().get("HOROVOD_WITH_MPI"), len(horovod.warnings())

    assert decided() == ("", None, 1)
    (tmp_path / "mpi.h").write_text("#define MPI_VERSION 3\n")
    assert decided() == ("g++ -lmpi", "1", 0)
    monkeypatch.setenv("HOROVOD_WITHOUT_MPI", "1")
    assert decided() == ("", None, 0)

"""`grace-dl build` and `doctor` in this environment, where `make` has built the real upstreams."""

import shutil

import pytest

from grace_dl import __version__
from grace_dl.upstream import installed, pins, progress
from grace_dl.upstream.recipes import recipe_for
from grace_dl.upstream.wheel import Wheel
from support.launch import BIN, run


def grace_dl(*arguments, code=0, **env):
    outcome = run([BIN / "grace-dl", *arguments], env=env, check=False)
    assert outcome.returncode == code and "Traceback" not in outcome.stdout, outcome.stdout
    return outcome.stdout


def fake_package(site, name, version, source=""):
    (site / name).mkdir(exist_ok=True)
    (site / name / "__init__.py").write_text(f"__version__ = {version!r}\n{source}")


def test_building_again_does_nothing():
    assert installed.version("horovod") == Wheel(recipe_for(pins.find("horovod"))).version, "run `make env-torch`"
    assert installed.version("horovod").startswith(f"0.28.1+grace.{__version__}.")
    assert "up to date" in grace_dl("build", "horovod")


@pytest.mark.parametrize(
    "arguments, env, message",
    [
        (["horovd"], {}, "give byteps or horovod"),
        (["horovod==0.27.0"], {}, "Supported versions: 0.28.1, 0.18.2"),
        (["horovod==0.18.2"], {}, "make env-legacy"),
        (["horovod", "--no-install"], {}, "needs --wheel-dir"),
        (["horovod", "--wheel-dir", __file__], {}, "cannot write to --wheel-dir"),
        (["horovod", "--cpu"], {"HOROVOD_GPU_OPERATIONS": "NCCL"}, "Leave one of them out"),
        (["horovod", "--jobs", "0"], {}, "1 or more"),
        (["horovod", "--archive", __file__], {}, "wrong checksum"),
        (["horovod", "--archive", "missing.tar.gz"], {}, "missing.tar.gz"),
        (["horovod"], {"PATH": ""}, "no C++ compiler: g++ is not on the path. On Debian and Ubuntu: apt-get install"),
        (["horovod"], {"CXX": "g++-99"}, "CXX=g++-99 does not run"),
        (["horovod"], {"HOROVOD_WITHOUT_PYTORCH": "1"}, "no framework"),
        (["horovod"], {"HOROVOD_WITH_MXNET": "1"}, "mxnet is not installed"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, env, message):
    before = installed.version("horovod")
    assert message in grace_dl("build", *arguments, code=1, **env)
    assert installed.version("horovod") == before


def test_the_key_follows_what_goes_into_the_wheel(monkeypatch, tmp_path):
    release = pins.find("horovod")

    def version(release=release, **frameworks):
        recipe = recipe_for(release)
        recipe.frameworks.update(frameworks)
        return Wheel(recipe).version

    copy = shutil.copytree(pins.PATCHES, tmp_path / "patches") / release.patches.name
    monkeypatch.setenv("HOROVOD_LOG_LEVEL", "debug")
    assert version(release._replace(patches=copy)) == installed.version("horovod")
    (copy / "series").write_text("0001-cxx17.patch")
    versions = [version(), version(release._replace(patches=copy)), version(torch="3.0"), version(mxnet="1.9.1")]
    for name, value in [("CXXFLAGS", "-O1"), ("HOROVOD_GPU_OPERATIONS", "NCCL"), ("CXX", "g++ -m64")]:
        monkeypatch.setenv(name, value)
        versions.append(version())
    assert len(set(versions)) == len(versions)


@pytest.mark.parametrize(
    "log, cause",
    [
        ("a.cc:1:2: warning: x\n  a.cc:3:4: error: 'y' was not declared\nERROR: Failed", "a.cc:3:4: error: 'y' was"),
        ("  CMake Error at a.cmake:1 (message):\n    Could NOT find NCCL\n\nERROR: Failed", "Could NOT find NCCL"),
        ("g++: fatal error: Killed signal terminated program cc1plus\nERROR: Failed", "--jobs 1"),
        ("a.cc:1:1: fatal error: error writing to a.s: No space left on device", "Free some space"),
        ("Traceback:\n  File x\n  RuntimeError: no CUDA\n\nERROR: Failed", "no CUDA"),
        ("build/test_compile/test_zmq.cc:1:10: fatal error: zmq.h\n  a.h:4:1: error: no type", "a.h:4:1: error"),
        ("something else", "something else"),
    ],
)
def test_the_cause_is_picked_from_the_log(log, cause):
    assert cause in progress.cause(log) and "Failed" not in progress.cause(log)


def test_doctor_passes_a_sound_environment():
    report = [line.split() for line in grace_dl("doctor").splitlines()]
    for plugin in ("horovod.torch", "byteps.torch"):
        assert ["ok", plugin, "patched,", "and", "loads"] in report
        assert ["ok", plugin, "carries"] in [words[:3] for words in report]
    assert ["absent", "tensorflow", "is", "not", "installed"] in report


def test_doctor_sees_an_upgraded_torch(tmp_path):
    fake_package(tmp_path, "torch", "9.0.0")
    report = grace_dl("doctor", code=1, PYTHONPATH=tmp_path)
    assert f"built for torch {installed.version('torch')}, but torch 9.0.0 is installed" in report
    assert "to fix it: grace-dl build horovod" in report


@pytest.mark.parametrize(
    "version, plugin, finding",
    [
        ("0.28.1", "def DistributedOptimizer(optimizer, compression=None): pass", "is not patched"),
        ("0.28.1", "raise ImportError('undefined symbol: x')", "does not load: ImportError: undefined symbol: x"),
        ("0.28.1", "import os; os.abort()", "does not load: it crashed"),
        ("0.20.0", "", "no patches for horovod 0.20.0"),
    ],
)
def test_doctor_sees_a_horovod_that_is_not_ours(version, plugin, finding, tmp_path):
    fake_package(tmp_path, "torch", "2.0.0")
    fake_package(tmp_path, "horovod", version)
    (tmp_path / "horovod" / "torch.py").write_text(plugin)
    report = grace_dl("doctor", code=1, PYTHONPATH=tmp_path)
    assert finding in report and "to fix it: grace-dl build horovod" in report

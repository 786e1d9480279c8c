"""What the patched setup.py asks of the compiler. The stacks show that the result compiles and runs."""

import sys

import pytest

from grace_dl.upstream import pins, series, source
from support.launch import run

# Writes down its arguments and makes the empty output, as a machine without CUDA and NCCL would accept them.
COMPILER = """#!/bin/sh
echo "$*" >> "$COMPILER_LOG"
case "$*" in *test_cuda*|*test_nccl*) [ -n "$HAS_GPU" ] || exit 1;; *test_numa*) exit 1;; esac
while [ $# -gt 0 ]; do [ "$1" = -o ] && : > "$2"; shift; done
exit 0
"""


def build(folder, *built_already, **env):
    release = pins.find("byteps")
    tree, compiler, log = folder / "a source tree", folder / "cc", folder / "log"
    source.unpack(source.fetch(release), tree)
    series.apply(series.load(release.patches), tree)
    for path in built_already:
        path.parent.mkdir(parents=True)
        path.touch()
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    tools = {"CC": compiler, "CXX": compiler, "COMPILER_LOG": log, "BYTEPS_WITH_PYTORCH": 1}
    run([sys.executable, "setup.py", "build_ext"], env={**tools, "BYTEPS_BUNDLED_ZMQ": 0, **env}, cwd=tree)
    return tree, [line.split() for line in log.read_text().splitlines() if "test_compile" not in line]


@pytest.fixture(scope="module")
def without_gpu(tmp_path_factory):
    return build(tmp_path_factory.mktemp("cpu"))


def compiling(commands, name):
    return [words for words in commands if name in words and "-c" in words]


def test_the_flags_are_portable_and_keep_nan(without_gpu):
    words = {word for command in without_gpu[1] for word in command}
    assert "-O3" in words
    assert not words & {"-Ofast", "-ffast-math", "-march=native"}


def test_without_cuda_no_gpu_library_is_linked_and_nothing_is_left_or_downloaded(without_gpu):
    tree, commands = without_gpu
    words = {word for command in commands for word in command}
    assert {"-Ibyteps/common/standins/cuda", "-lzmq"} <= words
    assert not words & {"-lcudart", "-lnccl_static", "-lnuma"}
    assert [path for path in tree.rglob("*") if path.is_symlink()] == []
    assert not (tree / "3rdparty/ps-lite/deps").exists()


def test_the_core_is_compiled_once_and_without_a_frameworks_flags(without_gpu):
    (core,) = compiling(without_gpu[1], "byteps/common/operations.cc")
    (plugin,) = compiling(without_gpu[1], "byteps/torch/ops.cc")
    assert "-DHAVE_CUDA=0" in plugin
    assert not [word for word in core if "TORCH" in word or "site-packages" in word]


def test_with_cuda_and_nccl_the_real_ones_are_used_even_without_libnuma(tmp_path):
    without = {"BYTEPS_WITHOUT_TENSORFLOW": 1, "BYTEPS_WITHOUT_MXNET": 1, "BYTEPS_WITH_PYTORCH": 0}
    (core,) = compiling(build(tmp_path, HAS_GPU=1, **without)[1], "byteps/common/operations.cc")
    assert {"-I/usr/local/cuda/include", "-I/usr/local/nccl/include", "-Ibyteps/common/standins/numa"} <= set(core)
    assert "-Ibyteps/common/standins/cuda" not in core


def test_the_bundled_zeromq_can_be_chosen_where_the_system_has_one(tmp_path):
    built_already = tmp_path / "a source tree/3rdparty/ps-lite/deps/lib/libzmq.a"
    words = {word for command in build(tmp_path, built_already, BYTEPS_BUNDLED_ZMQ=1)[1] for word in command}
    assert "3rdparty/ps-lite/deps/lib/libzmq.a" in words and "-lzmq" not in words

"""Failures, races and interruptions of the real `grace-dl build`.

Horovod takes minutes to compile, so a copy of grace_dl is pinned to a one-file C project that stands in its place.
"""

import hashlib
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from grace_dl import __version__
from grace_dl.upstream import installed
from support.launch import ROOT, run

SETUP = """
import os, time
from setuptools import Extension, setup
if "STALL" in os.environ:
    open(os.environ["STALL"], "w").write(str(os.getpid()))
    time.sleep(300)
if "BULK" in os.environ:
    open("horovod/bulk.py", "w").write(f"# {os.urandom(1 << 20).hex()}")
setup(name="horovod", version="1", packages=["horovod"], ext_modules=[Extension("horovod.torch.lib", ["lib.c"])])
"""
PATCH = "Subject\n\nWhy.\n\n--- a/lib.c\n+++ b/lib.c\n@@ -1 +1 @@\n-#error not patched\n+int value = VALUE;\n"


class Sandbox:
    def __init__(self, root):
        self.root, self.cache = root, root / "cache"
        project = root / "horovod-1"
        (project / "horovod").mkdir(parents=True)
        for name, text in {"setup.py": SETUP, "lib.c": "#error not patched\n", "horovod/__init__.py": ""}.items():
            (project / name).write_text(text)
        with tarfile.open(root / "horovod-1.tar.gz", "w:gz") as archive:
            archive.add(project, project.name)
        sha256 = hashlib.sha256((root / "horovod-1.tar.gz").read_bytes()).hexdigest()

        venv.create(root / "an environment", symlinks=True)
        self.python = root / "an environment" / "bin" / "python"
        self.site = next((root / "an environment").glob("lib/python*/site-packages"))
        for tool in ("pip", "setuptools", "wheel", "packaging"):
            for path in installed.folder("pip").parent.glob(f"{tool}*"):
                (self.site / path.name).symlink_to(path)
        (self.site / "_distutils_hack").symlink_to(installed.folder("_distutils_hack"))
        (self.site / "torch.py").write_text("__version__ = '2.0'")
        package = shutil.copytree(
            ROOT / "grace_dl", self.site / "grace_dl", ignore=shutil.ignore_patterns("__pycache__")
        )
        patches = package / "upstream" / "patches"
        patches.mkdir()
        (patches / "one.patch").write_text(PATCH)
        pin = f"[horovod==1]\nsha256={sha256}\npatches=one.patch\nversion_file=none\nrepository=none"
        (patches / "pins.ini").write_text(pin)
        (root / "tmp").mkdir()
        self.command = [self.python, "-I", "-m", "grace_dl.cli", "build", "horovod"]

    def variables(self, value):
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        settings = {"GRACE_DL_CACHE": self.cache, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": self.root, "PATH": path}
        settings["TMPDIR"] = self.root / "tmp"
        return {**{name: str(setting) for name, setting in settings.items()}, "CFLAGS": f"-DVALUE={value}"}

    def build(self, value=1, *options, check=True, **variables):
        return run([*self.command, *options], env={**self.variables(value), **variables}, check=check).stdout

    def assert_first_build_is_untouched(self):
        assert "up to date" in self.build()
        assert len(list(self.cache.glob("wheels/*"))) == 1


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    made = Sandbox(tmp_path_factory.mktemp("sandbox"))
    with ThreadPoolExecutor() as pool:
        made.first_outputs = list(pool.map(made.build, [1, 1]))
    return made


def test_two_builds_at_once_compile_once(sandbox):
    assert sorted("Building" in output for output in sandbox.first_outputs) == [False, True]
    sandbox.assert_first_build_is_untouched()


def test_a_failure_gives_the_cause_and_the_log(sandbox):
    output = sandbox.build(value="nonsense", check=False)
    assert "error:" in output and "nonsense" in output and "Traceback" not in output
    assert "nonsense" in Path(output.rpartition("The whole log is in ")[2].strip()).read_text()
    sandbox.assert_first_build_is_untouched()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_nothing(sandbox, ending, tmp_path):
    stall = tmp_path / "pid"
    build = subprocess.Popen(
        sandbox.command,
        env={**sandbox.variables(2), "STALL": str(stall)},
        preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL),
    )
    try:
        deadline = time.monotonic() + 120
        while not (stall.exists() and stall.read_text()):
            assert build.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        setup = psutil.Process(int(stall.read_text()))
    finally:
        build.send_signal(ending)
        code = build.wait(60)
    assert code == 128 + ending
    assert not setup.is_running() or setup.status() == psutil.STATUS_ZOMBIE
    assert list(sandbox.root.glob("tmp/*")) == []
    sandbox.assert_first_build_is_untouched()


@pytest.mark.parametrize("full", ["tmp", "an environment"])
def test_a_full_disk_leaves_the_installed_build_usable(sandbox, full, tmp_path):
    """In a mount namespace of its own, the folder moves to a disk with room for half of the new build."""
    script = """
        cp -a "$FULL" "$COPY" && mount -t tmpfs none "$FULL" && cp -a "$COPY/." "$FULL" &&
        mount -o remount,size=$(($(du -sk "$FULL" | cut -f1) + 1000))k "$FULL" &&
        ! BULK=1 CFLAGS=-DVALUE=4 "$@" && "$@"
    """
    cache = sandbox.cache if full == "tmp" else tmp_path / "cache"
    variables = {"FULL": sandbox.root / full, "COPY": tmp_path / "copy", "GRACE_DL_CACHE": cache}
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *sandbox.command]
    output = run(command, env={**sandbox.variables(1), **variables, "PYTHONDONTWRITEBYTECODE": 1}).stdout
    assert "No space left on device" in output and "Free some space" in output
    assert "up to date" in output and "Traceback" not in output
    sandbox.assert_first_build_is_untouched()


def test_a_wheel_is_written_for_other_nodes_from_a_folder_of_archives(sandbox, tmp_path):
    folder, cache = tmp_path / "the wheels", tmp_path / "a cache"
    options = ["--wheel-dir", folder, "--archive", sandbox.root]
    sandbox.build(5, *options, "--no-install", GRACE_DL_CACHE=cache, PIP_FIND_LINKS=tmp_path)
    assert "up to date" in sandbox.build(1, *options)
    made = [*cache.glob("wheels/*"), *sandbox.cache.glob("wheels/*")]
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        each.name: each.read_bytes() for each in made
    }
    assert len(made) == 2 and all(f"+grace.{__version__}." in path.name for path in made)


def test_a_damaged_installation_is_mended_from_the_cache(sandbox):
    next(sandbox.site.glob("horovod/torch/*.so")).unlink()
    assert "Building" not in sandbox.build()
    assert list(sandbox.site.glob("horovod/torch/*.so"))


def test_a_damaged_cache_is_made_again(sandbox):
    for path in [
        *sandbox.cache.glob("wheels/*"),
        *sandbox.cache.glob("archives/*"),
        sandbox.site / "horovod/__init__.py",
    ]:
        path.write_text("# damaged")
    output = sandbox.build()
    assert "Downloading" in output and "Building" in output and output.count("grace-dl: warning:") == 1
    sandbox.assert_first_build_is_untouched()


@pytest.mark.parametrize(
    "spoil",
    [
        'mount -t tmpfs -o ro none "$GRACE_DL_CACHE"',
        'mount -t tmpfs -o size=4k none "$GRACE_DL_CACHE" && head -c 4096 /dev/zero > "$GRACE_DL_CACHE/other"',
        'cd "$GRACE_DL_CACHE" && touch wheels logs locks && mkdir -p archives/horovod-1.tar.gz',
    ],
    ids=["read-only", "full", "files for folders"],
)
def test_an_unusable_cache_costs_a_build_and_one_warning(sandbox, spoil, tmp_path):
    (sandbox.site / "horovod" / "__init__.py").unlink()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{spoil} && "$@"', "sh", *sandbox.command]
    caches = {"GRACE_DL_CACHE": tmp_path, "CCACHE_DIR": tmp_path / "logs"}
    output = run(command, env={**sandbox.variables(1), **caches}).stdout
    assert "Building" in output and output.count("grace-dl: warning:") == 1 and str(tmp_path) in output
    assert list(sandbox.root.glob("tmp/*")) == []
    sandbox.assert_first_build_is_untouched()


def test_a_failure_leaves_its_log_where_the_cache_cannot_hold_it(sandbox, tmp_path):
    output = sandbox.build("nonsense", check=False, GRACE_DL_CACHE=__file__, TMPDIR=tmp_path)
    (log,) = tmp_path.iterdir()
    assert f"The whole log is in {log}" in output and "nonsense" in log.read_text()


def test_a_read_only_cache_is_read(sandbox):
    (sandbox.site / "horovod" / "__init__.py").unlink()
    script = 'mount --bind -o ro "$GRACE_DL_CACHE" "$GRACE_DL_CACHE" && "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *sandbox.command]
    output = run(command, env=sandbox.variables(1)).stdout
    assert "Installed" in output and "Building" not in output and "warning" not in output


def test_an_environment_without_pip_is_served_by_uv(tmp_path):
    sandbox = Sandbox(tmp_path)
    for path in sandbox.site.glob("pip*"):
        path.unlink()
    assert "-m ensurepip" in sandbox.build(check=False, PATH="/usr/bin:/bin", UV="no-uv")
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{tmp_path}']\n")
    uv = {"UV_CONFIG_FILE": tmp_path / "uv.toml", "UV_CACHE_DIR": tmp_path / "uv", "PIP_FIND_LINKS": ""}
    assert "Installed" in sandbox.build(**uv)
    (sandbox.site / "horovod" / "__init__.py").write_text("# damaged")
    assert "Building" not in sandbox.build(**uv)
    assert "up to date" in sandbox.build(**uv)


def test_a_download_with_the_wrong_checksum_is_not_kept(sandbox, tmp_path):
    (tmp_path / "horovod-1.tar.gz").write_text("something else")
    variables = {**sandbox.variables(3), "PIP_FIND_LINKS": tmp_path, "GRACE_DL_CACHE": tmp_path / "cache"}
    assert "wrong checksum" in run(sandbox.command, env=variables, check=False).stdout
    assert list(tmp_path.glob("cache/archives/*")) == []

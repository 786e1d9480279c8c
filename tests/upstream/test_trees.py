"""scripts/apply_patches.sh on git clones. The commands that an error gives are run, and must make the clone fit."""

import shutil
import subprocess

import pytest

from grace_dl.upstream import UpstreamError, pins, series, trees

SUBMODULE = "3rdparty/ps-lite"
RELEASE = pins.find("byteps")


@pytest.fixture
def shell(tmp_path, monkeypatch):
    settings = (
        "[user]\nname = test\nemail = test@localhost\n[protocol]\nallow = never\n[protocol 'file']\nallow = always"
    )
    (tmp_path / "gitconfig").write_text(settings.replace("'", '"'))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))

    def run(script, folder=tmp_path):
        script = script.replace(RELEASE.repository, str(tmp_path / "origin"))
        return subprocess.run(["sh", "-ec", script], cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run


@pytest.fixture
def clone(stock_tree, shell, tmp_path):
    """At the tag, as BytePS's repository has it: with a submodule, and 0.2.5 as its version. `later` has moved on."""
    origin = stock_tree("byteps", "origin")
    shutil.move(str(origin / SUBMODULE), tmp_path / "ps-lite")
    (origin / RELEASE.version_file).write_text("VERSION = (0, 2, 5)\n")
    shell("git init && git add . && git commit -m stock", tmp_path / "ps-lite")
    shell(f"git init && git submodule add ../ps-lite {SUBMODULE} && git add . && git commit -m stock", origin)
    shell(f"git tag {RELEASE.tag} && git checkout -b later", origin)
    shell("echo later > src/van.cc && git commit -am later", tmp_path / "ps-lite")
    shell(f"git -C {SUBMODULE} pull && echo later > launcher/launch.py && git commit -am later", origin)
    shell(f"git clone --recursive --branch {RELEASE.tag} origin 'a clone'")
    return tmp_path / "a clone"


def test_a_clone_at_the_tag_is_patched_and_reversed_cleanly(clone, shell):
    for reverse in (False, True):
        release, changes = trees.plan("byteps", clone, reverse)
        series.write(changes)
        assert release == RELEASE and bool(shell("git status --porcelain --ignored", clone)) != reverse


@pytest.mark.parametrize(
    "spoil, advice",
    [
        (f"git submodule deinit {SUBMODULE}", ["submodule"]),
        (f"git -C {SUBMODULE} checkout origin/HEAD", ["submodule"]),
        ("git checkout later && git submodule update", ["checkout", "submodule"]),
        (f"git checkout later && git tag -d {RELEASE.tag}", ["fetch", "checkout", "submodule"]),
        ("git checkout later && echo mine >> launcher/launch.py", ["stash", "checkout", "submodule"]),
        ("echo mine > launcher/launch.py && echo mine > byteps/common/grace.py", ["stash"]),
        (f"echo mine > {SUBMODULE}/src/van.cc", ["stash"]),
        ("echo 'VERSION = (0, 3)' > byteps/__version__.py && git commit -am newer", ["checkout", "submodule"]),
        ("echo 'VERSION = (0, 3)' > byteps/__version__.py", ["stash"]),
    ],
)
def test_the_commands_given_make_a_clone_fit(clone, shell, snapshot, spoil, advice):
    shell(spoil, clone)
    before = snapshot(clone)
    with pytest.raises(UpstreamError) as caught:
        trees.plan("byteps", clone)
    assert snapshot(clone) == before
    commands = [line for line in str(caught.value).splitlines() if line.startswith("  git ")]
    assert [command.partition("' ")[2].split()[0] for command in commands] == advice
    shell("\n".join(commands))
    assert trees.plan("byteps", clone)[1]
    if "mine" in spoil:
        assert "+mine" in shell(f"git stash list -p; git -C {SUBMODULE} stash list -p", clone)


def test_a_tree_without_git_gets_the_command_for_a_clone(clone, shell, stock_tree):
    tree = stock_tree("byteps")
    shutil.rmtree(tree / SUBMODULE)
    with pytest.raises(UpstreamError, match="git clone --recursive") as caught:
        trees.plan("byteps", tree)
    shell(str(caught.value).splitlines()[-1])
    assert trees.plan("byteps", tree.with_name(f"{tree.name}-{RELEASE.tag}"))[1]


def test_a_relabelled_tree_is_patched_when_the_user_names_its_release(stock_tree):
    tree = stock_tree("horovod==0.18.2")
    (tree / "horovod" / "__init__.py").write_text("__version__ = '0.18.2+ours'\n")
    assert trees.plan("horovod", tree)[0].version == "0.18.2"
    (tree / "horovod" / "__init__.py").write_text("__version__ = '0.18.1'\n")
    with pytest.raises(UpstreamError, match="(?s)--branch v0.18.2.*give horovod==0.18.2"):
        trees.plan("horovod", tree)
    assert trees.plan("horovod==0.18.2", tree)[1]

import pytest

from grace_dl.upstream import pins, series


def changes_to(release, module, folder="torch"):
    package = release.partition("==")[0]
    files = [part for patch in series.load(pins.find(release).patches) for part in patch.text.split(b"diff --git ")]
    changes = [part for part in files if part.startswith(f"a/{package}/{folder}/{module}.py ".encode())]
    return [part[part.index(b"@@") :].replace(package.encode(), b"upstream") for part in changes]


@pytest.mark.parametrize("module", ["wrapping", "hook_owners", "stepping", "optimizer_state", "grace_result"])
def test_every_upstream_has_the_same_module(module):
    newest = changes_to("horovod==0.28.1", module)
    assert newest and changes_to("horovod==0.18.2", module) == newest == changes_to("byteps", module)


@pytest.mark.parametrize("folder, module", [("common", "grace_updates"), ("torch", "update_optimizer")])
def test_both_upstreams_that_exchange_updates_do_so_alike(folder, module):
    newest = changes_to("horovod==0.28.1", module, folder)
    assert newest and changes_to("byteps", module, folder) == newest

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from support.launch import ROOT, run

HOROVOD, GRACE = "import horovod.torch as hvd", "grace = grace_from_params('topk:0.01')"


@pytest.mark.parametrize("lines", [(HOROVOD, GRACE), (GRACE, HOROVOD)], ids=["imported first", "imported later"])
def test_a_horovod_without_the_grace_patch_is_named(tmp_path, lines):
    shutil.copytree(Path(importlib.util.find_spec("horovod").origin).parent, tmp_path / "horovod")
    for name in ("0105-torch-grace-updates.patch", "0101-torch-bfloat16.patch", "0100-torch-grace.patch"):
        run(["patch", "--reverse", "-p1", "--input", ROOT / "patches/horovod_0.28.1" / name], cwd=tmp_path)
    script = [
        "import torch; from grace_dl.torch import grace_from_params",
        *lines,
        "hvd.DistributedOptimizer(torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1), grace)",
    ]
    output = run([sys.executable, "-c", "\n".join(script)], cwd=tmp_path, check=False).stdout
    assert "SettingsError: The installed horovod is not patched" in output and "grace-dl build horovod" in output

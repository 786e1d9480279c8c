"""The wheel of grace_dl itself, used away from the checkout."""

import importlib
import re
import shutil
import sys
import zipfile
from email import message_from_string

import pytest

from grace_dl import __version__
from support.launch import ROOT, run

ONE_STEP = """
import torch, grace_dl.dist
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 20))
grace = grace_dl.dist.register_hook(model, "fp16")
model(torch.ones(2, 300)).sum().backward()
print(grace_dl.__file__, grace.stats()["steps"], model.module.bias.grad.unique().tolist())
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    home = tmp_path_factory.mktemp("package")
    unwanted = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    checkout = shutil.copytree(ROOT, home / "checkout", ignore=unwanted)
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", home, checkout])
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        wheel.extractall(home / "site")
    return home / "site"


def test_it_ships_the_patches_and_finds_them(site):
    shipped = site / "grace_dl" / "upstream" / "patches"
    run(["diff", "--recursive", shipped, ROOT / "patches"])
    code = "from grace_dl.upstream import pins; print(pins.PATCHES)"
    assert run([sys.executable, "-S", "-c", code], cwd=site).stdout.strip() == str(shipped)


def test_it_has_every_module_its_types_its_extras_and_one_version(site):
    def modules(root):
        return {path.relative_to(root) for path in root.glob("grace_dl/**/*.py")}

    assert modules(site) == modules(ROOT) and (site / "grace_dl" / "py.typed").exists()
    metadata = message_from_string((site / f"grace_dl-{__version__}.dist-info" / "METADATA").read_text())
    extras = {"torch", "tensorflow", "mxnet", "cuda", "demo", "bench", "transformers", "lightning", "accelerate"}
    assert set(metadata.get_all("Provides-Extra")) == extras
    # Without site-packages, so neither NumPy nor a framework can have been loaded.
    assert run([sys.executable, "-S", "-m", "grace_dl.cli", "--version"], cwd=site).stdout.split()[1] == __version__


@pytest.mark.parametrize("front_end", ["torch", "dist", "tensorflow", "mxnet"])
def test_a_type_checker_finds_a_type_for_every_public_name(site, front_end, tmp_path_factory):
    # All front ends have the same modules and names, but for one that takes a PyTorch model.
    importlib.import_module("grace_dl.torch")
    modules = [name for name in sys.modules if re.fullmatch(r"grace_dl.torch(.helper|.(comp|mem|comm)\w+\.\w+)?", name)]
    public = [
        (name, each) for name in modules for each in getattr(sys.modules[name], "__all__", vars(sys.modules[name]))
    ]
    public = [(module.replace("torch", front_end), name) for module, name in public if not name.startswith("_")]
    public = [pair for pair in public if pair[1] != "will_it_pay" or front_end in ("torch", "dist")]
    code = "".join(f"import {module}\nreveal_type({module}.{name})\n" for module, name in public)
    code += f"grace = grace_dl.{front_end}.grace_from_params('topk')\nreveal_type(grace.stats())\n"
    code += "reveal_type(grace.step_all([]))\n"
    options = [
        "--cache-dir",
        tmp_path_factory.getbasetemp() / "mypy",
        "--ignore-missing-imports",
        "--follow-imports=silent",
    ]
    output = run([sys.executable, "-m", "mypy", *options, "-c", code], cwd=site).stdout
    *names, stats, results = re.findall(r'Revealed type is "(.*)"', output)
    assert len(names) == len(public) > 35 and all(re.fullmatch(r"def \(.*\) -> grace_dl\S+", each) for each in names)
    assert re.fullmatch(r"\S*dict\[\S*str, \S*int\]", stats)
    assert "Tensor" in results or front_end in ("tensorflow", "mxnet")


def test_the_stubs_are_up_to_date(tmp_path):
    def stubs(package):
        return {path.relative_to(package): path.read_text() for path in package.rglob("*.pyi")}

    run([sys.executable, ROOT / "scripts/write_stubs.py", tmp_path])
    assert stubs(tmp_path) == stubs(ROOT / "grace_dl") != {}, "run scripts/write_stubs.py"


def test_after_compile_the_ddp_hook_needs_no_compiler_and_compiles_nothing(site, tmp_path):
    variables = {"PATH": "", "NUMBA_CACHE_DIR": tmp_path}
    run([sys.executable, "-m", "grace_dl.cli", "compile", "fp16"], env=variables, cwd=site)
    compiled = set(tmp_path.rglob("*.nbc"))
    output = run([sys.executable, "-c", ONE_STEP], env=variables, cwd=site).stdout
    assert f"{site}/grace_dl/__init__.py 1 [2.0]" in output
    assert compiled and set(tmp_path.rglob("*.nbc")) == compiled

"""The examples in docstrings run, on a process group of one rank, and every call for users has one."""

import inspect
import sys

import grace_dl
import grace_dl.dist
from grace_dl.check import check_method
from grace_dl.compat.bucketed import Bucketed
from grace_dl.compat.communicator import Communicator
from grace_dl.compat.parts import Compressor, Memory
from support.launch import ROOT, run

RUN_EXAMPLES = """
import doctest, importlib, sys, torch
from grace_dl.dist import grace_from_params
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
given = {"torch": torch, "grace_from_params": grace_from_params}
results = [doctest.testmod(importlib.import_module(name), globs=given) for name in sys.argv[1:]]
torch.distributed.destroy_process_group()
sys.exit(any(each.failed or not each.attempted for each in results))
"""


def test_the_examples_run():
    paths = [path for path in (ROOT / "grace_dl").rglob("*.py") if ">>> " in path.read_text()]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).replace(".__init__", "") for path in paths]
    assert len(modules) > 5
    run([sys.executable, "-c", RUN_EXAMPLES, *modules])


def test_every_call_for_users_has_its_arguments_and_an_example():
    methods = [each for name, each in inspect.getmembers(Communicator, inspect.isfunction) if name[0] != "_"]
    calls = [each for each in methods if not each.__doc__.startswith("For ")]
    calls += [Communicator, Bucketed, Compressor, Memory, check_method, grace_dl.register_method]
    calls += [getattr(grace_dl.dist, name) for name in grace_dl.dist.__all__ if name.islower()]
    for call in calls:
        arguments = set(inspect.signature(call.__init__ if inspect.isclass(call) else call).parameters)
        undocumented = [each for each in arguments - {"self", "args", "kwargs"} if f" {each}: " not in call.__doc__]
        assert ">>> " in call.__doc__ and not undocumented, call

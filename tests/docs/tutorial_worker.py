"""Runs the tutorial's script after each of its sections. The runs share one launch, and so one process group."""

import contextlib
import functools
import io
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist

from support.launch import serve
from support.manual import tutorial_scripts

SCRIPTS = tutorial_scripts()


def train(section, steps):
    names = {"__name__": "__main__"}
    same_group = mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT)
    with same_group, mock.patch.object(sys, "argv", ["train.py", str(steps)]):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(SCRIPTS[section], names)
    weights = torch.nn.utils.parameters_to_vector(names["model"].parameters()).detach().numpy()
    return types.SimpleNamespace(printed=printed.getvalue(), loss=names["loss"].item(), weights=weights)


#: The section and the steps. The page takes 300, which would make the test slow.
RUNS = dict(dense=(1, 20), measured=(2, 1), compressed=(4, 20), tuned=(5, 20), saved=(6, 10), resumed=(6, 20))
dist.init_process_group("gloo")
serve({name: functools.partial(train, *run) for name, run in RUNS.items()}, dist.get_rank())
dist.destroy_process_group()

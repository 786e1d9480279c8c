"""The tutorial's script, with its edits applied, runs under the tutorial's own commands: two nodes, on loopback."""

import ast
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.launch import BIN, run, run_cases
from support.manual import TUTORIAL


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = re.findall(r"^torchrun (.*) train\.py", TUTORIAL.read_text().replace("10.0.0.1", "127.0.0.1"), re.MULTILINE)
    folders = [tmp_path_factory.mktemp("machine") for _ in nodes]

    def launch(command):
        def start(options, folder):
            return run([BIN / "torchrun", *options.split(), "--master-port", port, "--no-python", *command], cwd=folder)

        with ThreadPoolExecutor(len(nodes)) as pool:
            return list(pool.map(start, nodes, folders))[0]

    return run_cases(launch, Path(__file__).with_name("tutorial_worker.py"))


def test_the_forecast_is_printed_on_the_first_machine(outcomes):
    first, second = outcomes["measured"]
    assert "topk:0.01,bits=2,every=1 " in first.printed and "topk" not in second.printed


def test_every_run_learns(outcomes):
    after_one_step = outcomes["measured"][0].loss
    assert all(outcomes[name][0].loss < 0.95 * after_one_step for name in ("dense", "compressed", "tuned"))


def test_a_step_sends_the_bytes_that_the_page_shows(outcomes):
    def per_step(text):
        stats = ast.literal_eval(re.search(r"^{'steps'.*", text, re.MULTILINE)[0])
        return stats["dense_bytes"] / stats["steps"], stats["sent_bytes"] / stats["steps"]

    assert per_step(outcomes["compressed"][0].printed) == pytest.approx(per_step(TUTORIAL.read_text()), rel=0.02)


def test_a_resumed_run_ends_with_the_same_weights_on_both_machines(outcomes):
    for rank in outcomes["resumed"]:
        assert "10 steps in" in rank.printed
        np.testing.assert_array_equal(rank.weights, outcomes["tuned"][0].weights)

import errno
import json
import sys

import pytest

from grace_dl.bench import links, targets
from grace_dl.bench.shaped_link import INTERFACE, shaped_hosts
from grace_dl.bench.turns import take_turns
from grace_dl.cli import main
from support.launch import run


def test_contenders_alternate_and_a_slow_one_is_spread_over_the_rounds():
    calls = []
    contenders = {
        name: lambda name=name, ms=ms: calls.append(name) or ms for name, ms in [("a", 10), ("b", 9), ("slow", 900)]
    }
    times = take_turns(contenders, steps=30, warm_up=1, seconds=1)
    assert times == {"a": [10] * 30, "b": [9] * 30, "slow": [900] * 3}
    quick = [name for name in calls[3:] if name != "slow"]
    assert set(zip(quick[::2], quick[1::2])) == {("a", "b"), ("b", "a")}
    assert [calls[3:place].count("a") // 10 for place in range(3, len(calls)) if calls[place] == "slow"] == [0, 1, 2]


@pytest.mark.parametrize(
    "text, name",
    [
        ("1gbit", "1 Gb/s"),
        ("1000M", "1 Gb/s"),
        ("0.1 Gb/s", "100 Mb/s"),
        (" Loopback", "loopback"),
        ("1g+40ms", "1 Gb/s + 40 ms"),
    ],
)
def test_a_link_has_one_name(text, name):
    assert links.link(text) == name == links.link(name)


def step_rows(link, times, model="mlp"):
    return [{"model": model, "link": link, "ranks": 2, "method": name, "ms": ms} for name, ms in times.items()]


def test_verdicts(tmp_path, capsys):
    fast = {"nothing sent": 100, "plain DDP": 300, "PyTorch fp16": 200, "PyTorch PowerSGD": 140}
    fast.update({"none": 330, "topk:0.01": 150, "powersgd:4": 125, "auto": 120})
    slow = {"PyTorch PowerSGD": 150, "powersgd:4": 150, "none": 3000, "auto": 180}
    local = [{"method": spec, "ms": ms, "floor_ms": 10} for spec, ms in [("efsignsgd", 13), ("sketch:64", 29)]]
    threads = [{"method": "a", "gain": 1.2, "floor_gain": 1.25}, {"method": "b", "gain": 1.4, "floor_gain": 1.9}]
    files = [
        {"step": step_rows("1 Gb/s", fast) + step_rows("1 Gb/s", {"topk:0.01": 1}, "transformer")},
        {"step": step_rows("100 Mb/s", slow), "local": local, "threads": threads},
    ]
    paths = [tmp_path / f"{index}.json" for index in range(2)]
    for path, figures in zip(paths, files):
        path.write_text(json.dumps(figures))
    assert main(["bench", "targets", *map(str, paths), "--json", str(tmp_path / "targets.json")]) == 0
    verdicts = json.loads((tmp_path / "targets.json").read_text())["targets"]
    assert [(case["name"], round(case["value"], 2), case["met"]) for each in verdicts for case in each["cases"]] == [
        ("efsignsgd", 1.3, False),
        ("sketch:64", 2.9, True),
        ("1 Gb/s", 1.25, False),
        ("1 Gb/s", 1.12, False),
        ("100 Mb/s", 1, False),
        ("1 Gb/s", 1.1, False),
        ("1 Gb/s", 0.36, True),
        ("100 Mb/s", 0.06, True),
        ("1 Gb/s", 0.96, True),
        ("100 Mb/s", 1.2, False),
        ("a", 1.2, True),
        ("b", 1.4, False),
    ]
    assert "1 Gb/s 0.96, 100 Mb/s 1.2 (missed)" in capsys.readouterr().out
    assert {each.met for each in targets.judge({})} == {None}


@pytest.mark.parametrize(
    "words, cure",
    [
        ("step --links 1GB/s", "a rate in bits"),
        ("step --links 0Mb/s", "a rate in bits"),
        ("step topkk", "topk"),
        ("step --plot {folder}/steps.txt", "plot.png"),
        ("step --json {folder}", "Name a file"),
        ("threads --json {folder}/list.json/figures.json", "Name another place"),
        ("race --target 0.8", "percentage"),
        ("targets {folder}/missing.json", "--json wrote"),
        ("targets {folder}/list.json", "Leave it out"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(words, cure, tmp_path, capsys):
    (tmp_path / "list.json").write_text("[1]")
    with pytest.raises(SystemExit, match="[12]"):
        sys.exit(main(["bench", *words.format(folder=tmp_path).split()]))
    assert cure in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, cure",
    [
        ("step --links 1Gb/s", "Leave out --links"),
        ("step --against powersgd", "torchrun"),
        ("all --only start", "without a launcher"),
    ],
)
def test_what_a_launcher_rules_out(words, cure, monkeypatch, capsys):
    monkeypatch.setenv("HOROVOD_RANK", "0")
    assert main(["bench", *words.split()]) == 1 and cure in capsys.readouterr().err


def test_without_the_right_to_shape_the_error_names_the_other_ways():
    powerless = ["setpriv", "--bounding-set=-sys_admin,-net_admin", "--inh-caps=-all", sys.executable]
    finished = run([*powerless, "-m", "grace_dl.cli", "bench", "step"], check=False)
    assert finished.returncode == 1 and "needs root" in finished.stdout and "--links loopback" in finished.stdout


@pytest.mark.parametrize("count", [2, 3])
def test_shaped_hosts_reach_each_other_through_a_queue_of_that_rate(count):
    knock = "import socket, sys; sys.exit(socket.socket().connect_ex((sys.argv[1], 9)))"
    with shaped_hosts(count, gigabits=0.1) as hosts:
        answer = run([*hosts[0].enter, sys.executable, "-c", knock, hosts[-1].address], check=False).returncode
        queues = [run([*host.enter, "tc", "qdisc", "show", "dev", INTERFACE]).stdout for host in hosts]
    assert answer == errno.ECONNREFUSED
    assert all("tbf" in queue and "rate 100Mbit" in queue for queue in queues)

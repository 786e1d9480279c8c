"""Each suite at a tiny size, through the real command. Nothing here asserts how long something takes."""

import json
import sys

import pytest

from grace_dl.cli import main
from support.launch import BIN, horovodrun, run

BENCH = [BIN / "grace-dl", "bench"]
ONE_STEP = ["--steps", "1", "--models", "transformer"]
TRANSFORMER_BYTES = 4 * 4_217_856


def figures(path):
    return json.loads(path.read_text())


def by_method(rows):
    return {row["method"]: row for row in rows}


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


def test_a_step_on_a_shaped_link(tmp_path):
    with_pid = ["sh", "-c", 'echo $$; exec "$@"', "sh"]
    files = ["--json", tmp_path / "new" / "step.json", "--plot", tmp_path / "step.png"]
    output = run([*with_pid, *BENCH, "step", "none", "topk:0.01", "--links", "10gbit", *ONE_STEP, *files]).stdout
    rows = by_method(figures(tmp_path / "new" / "step.json")["step"])
    assert list(rows) == ["nothing sent", "plain DDP", "PyTorch fp16", "PyTorch PowerSGD", "none", "topk:0.01"]
    assert {(row["link"], row["ranks"], len(row["times"])) for row in rows.values()} == {("10 Gb/s", 2, 1)}
    assert [name for name, row in rows.items() if not row["same_weights"]] == ["nothing sent"]
    assert rows["none"]["sent_bytes"] == pytest.approx(TRANSFORMER_BYTES, rel=0.001)
    assert rows["topk:0.01"]["sent_bytes"] < TRANSFORMER_BYTES / 45
    assert all(f"| {name} " in output for name in rows) and is_picture(tmp_path / "step.png")
    assert f"grace-{output.split()[0]}-" not in run(["ip", "netns"]).stdout


def test_under_the_users_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--no-python"]
    output = run([*torchrun, *BENCH, "all", "topk:0.01", "--quick", "--against", "--out", tmp_path]).stdout
    assert output.count("2 ranks on this cluster") == 2 and output.count("| verdict") == 1
    (step,), (race,) = figures(tmp_path / "step.json")["step"], figures(tmp_path / "race.json")["race"]
    assert step["method"] == "topk:0.01" and step["same_weights"]
    *before, (_, seconds, accuracy) = race["curve"]
    assert race["seconds"] == seconds and accuracy >= 50 and all(earlier < 50 for _, _, earlier in before)
    assert is_picture(tmp_path / "step.png") and is_picture(tmp_path / "race.png")


def test_under_the_users_horovodrun(tmp_path):
    horovodrun(2, [*BENCH, "step", "topk:0.01", *ONE_STEP, "--json", tmp_path / "step.json"])
    rows = figures(tmp_path / "step.json")["step"]
    assert {row["method"]: row["same_weights"] for row in rows} == {
        "nothing sent": False,
        "stock Horovod": True,
        "Horovod fp16": True,
        "topk:0.01": True,
    }


def test_all_goes_on_after_a_suite_fails_and_judges_the_rest(tmp_path, capsys):
    (tmp_path / "race.json").write_text("left by an earlier run")
    words = ["bench", "--quick", "topk:0.01", "--only", "race", "threads", "growth", "--out", str(tmp_path)]
    assert main([*words, "--data", str(tmp_path)]) == 1
    assert "race did not finish" in capsys.readouterr().err
    (threads,) = figures(tmp_path / "threads.json")["threads"]
    assert threads["gain"] == threads["one"]["ms"] / threads["two"]["ms"]
    parameters, tensors = figures(tmp_path / "growth.json")["growth"]
    assert (parameters["of"], tensors["of"]) == ("parameters", "tensors")
    assert parameters["large"]["peak_bytes"] > 4 * 10**7 > parameters["small"]["peak_bytes"] > 4 * 10**6
    judged = [each["measure"] for each in figures(tmp_path / "targets.json")["targets"] if each["met"] is not None]
    assert len(judged) == 5 and all("ten times" in measure or "thread" in measure for measure in judged)


def test_a_second_start_compiles_nothing(tmp_path):
    run([*BENCH, "start", "bf16", "--json", tmp_path / "start.json"], env={"NUMBA_CACHE_DIR": tmp_path / "kernels"})
    (ours,) = figures(tmp_path / "start.json")["start"]
    assert ours["first"]["compiled"] > 0 and ours["compiled"] == 0


def test_hybrid_sharding(tmp_path):
    run(
        [*BENCH, "sharded", "topk:0.01,every=2", "--links", "10gbit", "--steps", "1", "--json", tmp_path / "found.json"]
    )
    dense, ours = figures(tmp_path / "found.json")["sharded"]
    assert dense["same_weights"] and ours["same_weights"] and ours["speed_up"] == dense["ms"] / ours["ms"]


def test_forecasts(tmp_path):
    run([*BENCH, "forecast", "fp16", "--links", "loopback", *ONE_STEP, "--json", tmp_path / "found.json"])
    rows = by_method(figures(tmp_path / "found.json")["forecast"])
    assert set(rows) == {"plain DDP", "fp16", "plain model"}
    assert all(row["met"] == (abs(row["expected_ms"] / row["ms"] - 1) <= 0.25) for row in rows.values())

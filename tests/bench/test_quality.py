"""`bench quality`, `bench time-to-loss`, and the updates in `bench step`. Nothing asserts how long something takes."""

import json
import math

import pytest
import torch

from grace_dl.bench import kept_runs, round_timer, targets, time_to_loss, update_step
from grace_dl.bench.comparison import EVERY_STEP, EVERY_TENTH, OVERLAP
from grace_dl.bench.learner import share_of_rate
from grace_dl.bench.rate_search import Search
from grace_dl.bench.rivals import DDP, PLAIN_MODEL, TORCH_POWERSGD
from grace_dl.bench.workloads import ByteTransformer
from grace_dl.cli import main

POST_LOCAL = "PyTorch post-local SGD 10"


def bench(*words):
    return main(["bench", *map(str, words)])


def rows_of(path, key):
    return {row["method"]: row for row in json.loads(path.read_text())[key]}


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


def made_up_run(method, rate, seed, loss, saving=1, curve=()):
    figures = {"loss": loss, "accuracy": 50, "sent_bytes": 10**9 / saving, "dense_bytes": 10**9, "curve": curve}
    return {"method": method, "rate": rate, "seed": seed, **figures}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 300)
    return tmp_path / "text"


def keep(runs, text, steps):
    setup = kept_runs.Setup("transformer", 2, steps, kept_runs.checksum("transformer", text))
    folder = kept_runs.folder_of(text.parent, setup)
    folder.mkdir(parents=True)
    for run in runs:
        kept_runs.keep(folder, run)


def searched(loss, methods):
    runs = []
    search = Search("transformer", runs, seeds=2)
    for wanted in iter(lambda: search.next_run(methods), None):
        runs.append(made_up_run(*wanted, loss(wanted)))
    return [(run["method"], run["rate"], run["seed"]) for run in runs]


def test_rivals_get_their_best_rate_and_ours_that_of_dense():
    best = {DDP: 0.016, TORCH_POWERSGD: 0.008, EVERY_STEP: 1}
    assert searched(lambda run: abs(math.log(run.rate / best[run.method])), [EVERY_STEP, TORCH_POWERSGD]) == [
        *((DDP, rate, 0) for rate in (0.008, 0.004, 0.016, 0.032)),
        (DDP, 0.016, 1),
        *((EVERY_STEP, 0.016, seed) for seed in (0, 1)),
        *((TORCH_POWERSGD, rate, 0) for rate in (0.016, 0.008, 0.004)),
        (TORCH_POWERSGD, 0.008, 1),
    ]


def test_the_search_backs_away_from_divergence_and_ends():
    assert searched(lambda run: math.nan if run.rate > 0.002 else 1 - run.rate, [])[-1] == (DDP, 0.002, 1)
    assert len(searched(lambda run: math.nan, [])) == 9


def test_the_transformer_is_causal_and_its_schedule_ends_at_zero():
    model, tokens = ByteTransformer(), torch.arange(48).repeat(2, 1)
    tokens[1, 30] = 255
    changed = (model(tokens).view(2, 48, -1).diff(dim=0)[0].abs().amax(1) > 1e-5).tolist()
    assert changed == [False] * 30 + [True] * 18
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(200_000, rel=0.01)
    assert [share_of_rate(step, 2000) for step in (0, 99, 1050, 2000)] == pytest.approx([0.01, 1, 0.5, 0])


def test_a_verdict_needs_both_the_loss_and_the_bytes_on_the_same_seeds(text, tmp_path, capsys):
    runs = [made_up_run(DDP, rate, 0, loss) for rate, loss in [(0.004, 3), (0.008, 2), (0.016, 3)]]
    runs += [made_up_run(DDP, 0.008, 1, 1), made_up_run(EVERY_STEP, 0.008, 0, 2.02, 230)]
    runs += [made_up_run(EVERY_TENTH, 0.008, 0, 2.02, 790), made_up_run(EVERY_TENTH + OVERLAP, 0.008, 0, 2.08, 810)]
    keep(runs, text, 2000)
    assert bench("quality", "--workloads", "transformer", "--data", text, "--out", tmp_path, "--no-training") == 0
    rows = rows_of(tmp_path / "quality.json", "quality")
    assert [row["against_dense"] for row in rows.values()] == pytest.approx([1, 1.01, 1.01, 1.04])
    endings = [line.split("|")[-2].strip() for line in capsys.readouterr().out.splitlines()[-4:]]
    assert endings == ["", "met", "missed", "missed"] and is_picture(tmp_path / "quality.png")


def test_the_cnn_learns_on_real_ranks_and_a_resume_trains_nothing(tmp_path, monkeypatch):
    words = ["quality", "torch-powersgd", "post-local-10", EVERY_TENTH + OVERLAP, "--workloads", "cnn"]
    words += ["--quick", "--steps", 40, "--out", tmp_path]
    assert bench(*words) == 0
    rows = rows_of(tmp_path / "quality.json", "quality")
    assert len(rows) == 4 and all(row["values"][0] > 50 for row in rows.values())
    assert (rows[DDP]["saving"], rows[POST_LOCAL]["saving"]) == (1, 10)
    assert 5 < rows[TORCH_POWERSGD]["saving"] < 20 and rows[EVERY_TENTH + OVERLAP]["saving"] > 300
    monkeypatch.delattr("grace_dl.bench.comparison.under_torchrun")
    assert bench(*words, "--resume", "--json", tmp_path / "again.json") == 0
    assert rows_of(tmp_path / "again.json", "quality") == rows


def test_a_time_to_a_loss_is_run_out_or_marked_as_an_estimate(text, tmp_path, capsys):
    curves = {DDP: [(50, 4), (100, 2)], POST_LOCAL: [(50, 2.2), (100, 2)]}
    keep([made_up_run(name, 0.008, 0, 2, curve=curve) for name, curve in curves.items()], text, 100)
    words = ["time-to-loss", "post-local-10", "--quick", "--steps", 100, "--resume", "--data", text, "--out", tmp_path]
    assert bench(*words, "--links", "loopback", "--run-out", "dense", "--timed-steps", 1) == 0
    dense, peer = rows_of(tmp_path / "time-to-loss.json", "time_to_loss").values()
    ((steps, seconds, loss),) = dense["curve"]
    assert (steps, seconds, dense["estimated"]) == (50, dense["seconds"], False) and loss < dense["goal"] == 2.1
    assert (peer["steps"], peer["seconds"]) == pytest.approx((75, 75 * peer["ms"] / 1000)) and peer["estimated"]
    assert capsys.readouterr().out.count("steps times measured step") == 1
    assert is_picture(tmp_path / "time-to-loss.png")


@pytest.mark.parametrize(
    "ours, peer, expected",
    [(13, 27, [(1.3, True), (2.08, True)]), (15, 27, [(1.5, False), (1.8, False)]), (10, None, [(1, True), (4, True)])],
)
def test_our_soonest_is_held_to_loopback_and_to_the_best_peer(ours, peer, expected):
    seconds = {DDP: 1, POST_LOCAL: peer, TORCH_POWERSGD: 90, "topk:0.01": None, EVERY_TENTH: ours}
    rows = [{"method": name, "link": "2 Mb/s", "seconds": own, "curve": [(9, 40, 3)]} for name, own in seconds.items()]
    found = time_to_loss.verdicts(rows, {"seconds": 10})
    assert [(round(row["value"], 2), row["met"]) for row in found] == expected


def test_a_step_is_the_mean_of_whole_rounds(monkeypatch):
    class Clock:
        steps = ms = 0

        def step(self):
            self.steps += 1
            self.ms += 4 if self.steps % 10 else 64

        def slowest(self, work):
            before = self.ms
            work()
            return self.ms - before

        def gather(self, value):
            return [value]

    clock = Clock()
    monkeypatch.setattr(round_timer, "join", lambda: clock)
    monkeypatch.setattr(round_timer, "milliseconds", clock.slowest)
    timer = round_timer.RoundTimer(POST_LOCAL, clock.step, 25)
    (row,) = round_timer.time_in_turns({POST_LOCAL: timer}, 25, 9, None)
    assert (row["times"], row["steps"]) == ([10, 10, 10], 30)


def test_the_steps_targets_are_judged_against_the_plain_model():
    times = {PLAIN_MODEL: 100, EVERY_STEP + OVERLAP: 120, EVERY_STEP: 130}
    rows = {name: {"method": name, "model": "mlp", "link": "100 Mb/s", "ms": ms} for name, ms in times.items()}
    assert [row.get("met") for row in update_step.judged(rows)] == [None, False, True]
    assert [each.met for each in targets.judge({"updates": list(rows.values())}) if each.cases] == [False, True]


def test_a_step_with_updates(tmp_path):
    spec, files = "topk:0.01,bits=2,every=2,overlap=true", ["--json", tmp_path / "step.json"]
    assert bench("step", spec, "--links", "loopback", "--models", "transformer", "--steps", 1, "--against", *files) == 0
    plain, ours = rows_of(tmp_path / "step.json", "updates").values()
    assert (plain["method"], plain["same_weights"], plain["sent_bytes"]) == (PLAIN_MODEL, False, None)
    assert ours["same_weights"] and ours["steps"] % 2 == 0 and 0 < ours["sent_bytes"] < 4 * 4_217_856 / 400


@pytest.mark.parametrize(
    "words, cure",
    [
        ("quality --data {folder}/missing", "apt-get install dict-gcide"),
        ("quality --data {folder}/short", "at least 10,000"),
        ("quality --data {folder}/cut", "Fetch it again"),
        ("quality --workloads cnn --images {folder}", "--images"),
        ("quality topkk", "topk"),
        ("quality dense --workloads transformer --data {folder}/text --no-training", "--resume"),
        ("time-to-loss dense --data {folder}/text --links loopback --no-training", "--resume"),
        ("time-to-loss dense --run-out peers", "not among the contenders"),
        ("step topk:0.01 --only updates", "nothing to measure"),
        ("step topk:0.01,every=auto --links loopback", "as a number"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(words, cure, text, tmp_path, monkeypatch, capsys):
    (tmp_path / "short").write_text("a few words")
    (tmp_path / "cut").write_bytes(b"\x1f\x8b\x08")
    monkeypatch.chdir(tmp_path)
    assert bench(*words.format(folder=tmp_path).split()) == 1 and cure in capsys.readouterr().err

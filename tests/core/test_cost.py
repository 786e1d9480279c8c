"""The cost model against what the engine really sends and decodes."""

import json
import threading

import pytest

from grace_dl import cli
from grace_dl.bench.ranks import layers, modelled
from grace_dl.bench.ranks_worker import in_process
from grace_dl.engine.cost import Fabric
from grace_dl.methods.catalogue import CODECS
from grace_dl.transports.in_process import Cluster, InProcessTransport
from support.launch import BIN, ROOT, run
from support.promises import SLICED_SPECS, SPECS

FIXED_SIZE = [spec for spec in SPECS if not CODECS[spec.partition(":")[0]].varying] + SLICED_SPECS


@pytest.mark.parametrize("spec", FIXED_SIZE)
def test_the_bytes_of_every_method_of_fixed_size(spec):
    for ranks in (2, 3, 7):
        row = in_process(spec, ranks, 25)
        # A summed buffer is padded to an even length.
        assert 0 <= round(row["received"] - row["model"]["received"], 6) <= 4 * ranks, ranks


@pytest.mark.parametrize("ranks", [2, 5, 32])
@pytest.mark.parametrize("spec", ["qsgd:127", "qsgd:127,communicator=alltoall", "bf16"])
def test_rounds_and_work(spec, ranks, monkeypatch):
    codec, counted, here = CODECS[spec.partition(":")[0]], {"encode": 0, "decode": 0, "rounds": 0}, threading.local()

    def count(owner, method, key, amount):
        original = getattr(owner, method)

        def counting(self, *args, **kwargs):
            here.rank = getattr(self, "rank", None) if owner is InProcessTransport else here.rank
            if here.rank == 0:
                counted[key] += amount(*args)
            return original(self, *args, **kwargs)

        monkeypatch.setattr(owner, method, counting)

    def payloads(batch):
        return len(batch.offsets) if codec.decodes_together else 1

    count(InProcessTransport, "_start", "rounds", lambda *_: 1)
    count(codec, "encode", "encode", lambda batch, _: sum(map(len, batch.values)))
    count(codec, "decode", "decode", lambda _, batch, *__: sum(map(len, batch.values)) * payloads(batch))
    model, values = in_process(spec, ranks, 32)["model"], 4 * 32 * 32 + 3 * 32
    assert counted["rounds"] == model["rounds"]
    assert [counted["encode"] / values, counted["decode"] / values] == pytest.approx(
        [model["encoded"], model["decoded"]], rel=0.01
    )


def test_on_servers_a_rank_sends_its_payload_once():
    for spec in ("none", "efsignsgd"):
        row = in_process(spec, 4, 32)
        model = modelled(spec, layers(32), Fabric.of(Cluster(4).transports[0])._replace(servers=True))
        assert model.sent == row["handed"]
        assert model.received == (row["handed"] + 32 if spec == "none" else 3 * row["handed"])


def test_real_interfaces_carry_what_the_model_says(tmp_path):
    methods = ["none", "efsignsgd", "efsignsgd,communicator=alltoall"]
    run([BIN / "grace-dl", "bench", "ranks", *methods, "--real", 2, 3, "--threads", "--json", tmp_path / "ranks.json"])
    rows = json.loads((tmp_path / "ranks.json").read_text())["ranks"]["real"]
    assert [(row["ranks"], row["method"]) for row in rows] == [(ranks, spec) for ranks in (2, 3) for spec in methods]
    for row in rows:
        assert all(0.99 < row[way] / row["model"][way] < 1.15 for way in ("sent", "received")), row


def test_the_manual_shows_the_models_table(capsys):
    manual = (ROOT / "docs/choosing.md").read_text()
    methods = [line.split("`")[1] for line in manual.partition("## At 256 ranks")[2].splitlines() if line[:3] == "| `"]
    assert methods and cli.main(["bench", "ranks", *methods, "--real", "--threads"]) == 0
    assert capsys.readouterr().out.partition("decoded\n\n")[2] in manual


@pytest.mark.parametrize("words", [["auto"], ["threshold"], ["none,communicator=allgather"], ["--threads", "1"]])
def test_what_it_cannot_measure_is_refused(words, capsys):
    assert cli.main(["bench", "ranks", *words]) == 1
    assert ("from 2 up" if "1" in words else "The cost model does not cover") in capsys.readouterr().err

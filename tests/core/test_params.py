import random
import warnings

import pytest

from grace_dl import GraceError
from grace_dl.compat import params
from grace_dl.dist import grace_from_params
from grace_dl.dist.communicator.allreduce import Allreduce
from grace_dl.dist.compressor.efsignsgd import EFSignSGDCompressor
from grace_dl.dist.compressor.topk import TopKCompressor
from grace_dl.dist.memory.efsignsgd import EFSignSGDMemory
from grace_dl.dist.memory.residual import ResidualMemory


def parts(grace):
    return type(grace.compressor).__name__, type(grace.memory).__name__, type(grace).__name__


@pytest.mark.parametrize(
    "given",
    [
        "topk:0.01",
        " Top-K : 1% ",
        "TOP_K:1e-2, Memory = Residual ,communicator=All-Gather,",
        "'topk,compress_ratio=0.01'",
        "topk:ratio=1%",
        "\ufefftopk:0.01;memory=residual;\r\n",
        "topk:0.01\r\nmemory=residual\r\n",
        "topk ratio=0.01 memory = residual",
        "topk, compress ratio = 0.01",
        "topk:compress ratio=0.01",
        "“topk:0.01，memory=‘residual’”",
        '"topk:0.01,memory=""residual"""',
        '{"compressor": "topk",\n "compress_ratio": 0.01, "memory": "residual", "skip": null}\n',
        "{'compressor': 'topk', 'compress_ratio': 0.01, 'memory': 'residual', 'skip': None}",
        {"compressor": "Top-K", "Compress Ratio": "1e-2", "memory": " residual", "threshold": None, "lr": 0.5},
        {
            "compressor": "topk",
            "compress_ratio": 0.01,
            "memory": "residual",
            "communicator": "allgather",
            "world_size": "2",
        },
    ],
)
def test_spellings_of_one_thing(given):
    grace = grace_from_params(given)
    assert parts(grace) == ("TopKCompressor", "ResidualMemory", "Allgather")
    assert grace.compressor.compress_ratio == 0.01


def test_defaults_are_graces():
    assert parts(grace_from_params({})) == ("NoneCompressor", "NoneMemory", "Allreduce")
    expected = {
        "topk": {"compress_ratio": 0.3},
        "efsignsgd": {"lr": 0.1},
        "qsgd": {"quantum_num": 127, "bucket_size": 128},
        "signum": {"momentum": 0.9},
        "threshold": {"threshold": 0.01},
        "powersgd": {"rank": 1},
        "sketch": {"quantiles": 64},
        "inceptionn": {"error_bound": 2**-10},
    }
    for name, settings in expected.items():
        compressor = grace_from_params({"compressor": name, "memory": "none"}).compressor
        assert {key: getattr(compressor, key) for key in settings} == settings


def test_values_mean_what_a_person_means():
    assert grace_from_params("dgc,gradient_clipping=False").memory.gradient_clipping is False
    assert grace_from_params("dgc,gradient_clipping=yes").memory.gradient_clipping is True
    assert grace_from_params("powersgd:4.0").compressor.rank == 4
    assert grace_from_params("efsignsgd:0.5").memory.lr == 0.5
    assert parts(grace_from_params("qsgd:15,communicator=alltoall")) == ("QSGDCompressor", "NoneMemory", "AllToAll")
    assert grace_from_params("topk,warmup_steps=1.5k").warmup_steps == 1500
    assert len(grace_from_params("auto,among=[topk:0.01, 'qsgd:15'],seed=1")._candidates) == 3
    for bound in ("2e-10", "2^-10", "2**-10"):
        assert grace_from_params(f"inceptionn:{bound}").compressor.error_bound == 2**-10


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("topq:0.01", "Unknown method 'topq'. Did you mean 'topk'"),
        (":0.01", "Unknown method"),
        ({"compresor": "topk"}, "Did you mean 'compressor'"),
        ({"memory": "residuals"}, "Did you mean 'residual'"),
        ("topk:0", "above 0 and at most 1"),
        ("topk:150%", "above 0 and at most 1"),
        ("topk:nan", "above 0 and at most 1"),
        ("topk:0,01", "Cannot read '01'.*decimals with a point"),
        ({"compressor": "topk", "memory": "none", "compress_ratio": "0,01"}, "decimals with a point"),
        ("topk,warmup_steps=1.500", "thousands with no separator"),
        ("topk,warmup_steps=1,000", "thousands with no separator"),
        ("topk,warmup_steps=2 5", "whole number"),
        ("topk,warmup_steps=100%", "whole number"),
        ("qsgd:15 128", "as one value"),
        ("topk 0.01", "Write name"),
        ("topk=0.01", "Write name"),
        ("topk,skip=bias,norm", r"skip=\[a,b\] or repeat the key"),
        ("topk,skip=bias&warmup_steps=2", "holds another setting"),
        ("topk,skip=4KB", "A size counts values"),
        ("topk,skip=<1000", "A size counts values"),
        ("topk,skip=[bias,1,000]", "A size counts values"),
        ({"compressor": "none", "skip": "1,000"}, "A size counts values"),
        ({"compressor": "none", "skip": True}, "size from 0 up"),
        ('{"compressor": "topk"', "as JSON"),
        ('{"compressor": "topk", "compressor": "qsgd"}', "given twice"),
        ({"compressor": "topk", "memory": "none", "compress_ratio": True}, "above 0 and at most 1"),
        ("qsgd:1.5", "whole number from 1 to 32767"),
        ("fp16:3", "fp16 has no setting"),
        ("topk:0.1,quantum_num=3", "has no setting quantum_num. It takes: .*compress_ratio"),
        ("topk:0.1,compress_ratio=0.2", "given twice"),
        ("topk:0.1,communicator=allreduce", "cannot be added up. Use the communicator 'allgather'"),
        ("none,skip=(bias", "not a valid regular expression"),
        ("none,skip=-5", "size from 0 up"),
        ("none,timeout=0", "above 0"),
        (0.01, "takes a dict"),
    ],
)
def test_bad_input_names_cause_and_cure(given, message):
    with pytest.raises(GraceError, match=message):
        grace_from_params(given)


def test_constructors_check_too():
    with pytest.raises(GraceError, match="at most 1"):
        TopKCompressor(2)
    with pytest.raises(GraceError, match="allgather"):
        Allreduce(TopKCompressor(0.1), ResidualMemory())
    with pytest.raises(GraceError, match="same lr"):
        Allreduce(EFSignSGDCompressor(0.1), EFSignSGDMemory(0.2))
    with pytest.raises(GraceError, match="must be an object with compress"):
        Allreduce(ResidualMemory(), TopKCompressor(0.1))


def test_a_forgotten_memory_warns_once(monkeypatch):
    monkeypatch.setattr(params, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for given in [{"compressor": "topk"}] * 2 + [
            {"compressor": "onebit", "memory": "none"},
            {"compressor": "qsgd"},
        ]:
            assert type(grace_from_params(given).memory).__name__ == "NoneMemory"
    assert [str(warning.message)[:36] for warning in caught] == ["topk loses accuracy without a memory"]


@pytest.mark.parametrize(
    ("given", "message"),
    [({"compress_ratio": 0.01}, "no key 'compressor'"), ({"compressor": "bf16", "among": "fp16"}, "setting of auto")],
)
def test_a_dicts_key_that_can_have_no_effect_warns(given, message, monkeypatch):
    monkeypatch.setattr(params, "_warned", set())
    with pytest.warns(UserWarning, match=message):
        grace_from_params(given)


def test_random_strings_parse_or_raise_our_error():
    generator, parsed = random.Random(0), 0
    pieces = "topk qsgd none dgc : , , = = skip seed memory beta 1 0.5 - % ^ ** e9999 inf [ { ( _ ' ² 1e400".split()
    for _ in range(3000):
        try:
            grace_from_params(
                generator.choice(pieces[:4]) + "".join(generator.choices(pieces, k=generator.randrange(6)))
            )
            parsed += 1
        except GraceError:
            pass
    assert 0 < parsed < 3000

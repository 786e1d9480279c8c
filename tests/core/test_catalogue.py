import importlib
import itertools
import math
import pickle
import re
import sys

import pytest
import torch

from grace_dl import GraceError, cli
from grace_dl.dist import grace_from_params
from grace_dl.listing import tables
from grace_dl.methods.catalogue import CODECS, MEMORIES
from support.launch import ROOT, run
from support.promises import SPECS, exchange, fingerprint
from support.threads import on_ranks

CLASSES = {
    "compressor.none": ("NoneCompressor", {}),
    "compressor.fp16": ("FP16Compressor", {}),
    "compressor.bf16": ("BF16Compressor", {}),
    "compressor.topk": ("TopKCompressor", {"compress_ratio": 0.1, "kernel": "cupy"}),
    "compressor.randomk": ("RandomKCompressor", {"compress_ratio": 0.1}),
    "compressor.dgc": ("DgcCompressor", {"compress_ratio": 0.1}),
    "compressor.adaq": ("AdaqCompressor", {"compress_ratio": 0.1}),
    "compressor.threshold": ("ThresholdCompressor", {"threshold": 0.5}),
    "compressor.signsgd": ("SignSGDCompressor", {}),
    "compressor.signum": ("SignumCompressor", {"momentum": 0.5}),
    "compressor.efsignsgd": ("EFSignSGDCompressor", {"lr": 0.5}),
    "compressor.onebit": ("OneBitCompressor", {}),
    "compressor.qsgd": ("QSGDCompressor_CUDA", {"quantum_num": 15, "bucket_size": 64}),
    "compressor.terngrad": ("TernGradCompressor", {}),
    "compressor.natural": ("NaturalCompressor_CUDA", {}),
    "compressor.u8bit": ("U8bitCompressor", {}),
    "compressor.sketch": ("SketchCompressor", {"quantiles": 8}),
    "compressor.inceptionn": ("INCEPTIONNCompressor", {"error_bound": 0.01}),
    "compressor.powersgd": ("PowerSGDCompressor", {"rank": 2, "use_memory": True, "world_size": 2}),
    "memory.none": ("NoneMemory", {}),
    "memory.residual": ("ResidualMemory", {"beta": 0.5, "gamma": 2.0}),
    "memory.efsignsgd": ("EFSignSGDMemory", {"lr": 0.5}),
    "memory.dgc": ("DgcMemory", {"momentum": 0.5, "gradient_clipping": True, "world_size": 2}),
    "memory.powersgd": ("PowerSGDMemory", {"q_memory": {}, "compress_rank": 2}),
}
#: Bits a value, at each method's documented setting, for a 1000 x 1000 matrix.
BITS = {
    **{"none": 32, "fp16": 16, "bf16": 16, "topk": 0.64, "randomk": 3.2, "dgc": 0.64, "adaq": 0.32, "terngrad": 2},
    **dict.fromkeys(["signsgd", "signum", "efsignsgd", "onebit"], 1),
    **{"qsgd": 8.25, "natural": 8, "u8bit": 8, "sketch": 6.002, "powersgd": 0.256},
    "topk:0.01,bits=2": 0.01 * (2 + 6 + 1) + 1 / 64,
    # Half of the values are 0.02 and half are 0.
    **{"threshold": 32, "inceptionn": 6},
}


@pytest.mark.parametrize("front_end", ["torch", "dist"])
def test_graces_import_paths_and_arguments(front_end):
    package = importlib.import_module(f"grace_dl.{front_end}")
    for path, (name, arguments) in CLASSES.items():
        kind = getattr(importlib.import_module(f"grace_dl.{front_end}.{path}"), name)
        assert issubclass(kind, package.Compressor if path.startswith("compressor") else package.Memory)
        for part in (kind(**arguments), pickle.loads(pickle.dumps(kind(*arguments.values())))):
            assert {key: getattr(part, key) for key in arguments} == arguments
    for path, name in [
        ("allreduce", "Allreduce"),
        ("allgather", "Allgather"),
        ("broadcast", "Broadcast"),
        ("all_to_all", "AllToAll"),
    ]:
        kind = getattr(importlib.import_module(f"grace_dl.{front_end}.communicator.{path}"), name)
        assert issubclass(kind, package.Communicator)
    assert importlib.import_module(f"grace_dl.{front_end}.helper").grace_from_params == package.grace_from_params


def test_the_catalogue_is_whole():
    assert (len(CODECS), len(MEMORIES)) == (19, 5)


@pytest.mark.parametrize("spec", SPECS)
def test_every_pairing_works_or_names_one_that_does(spec):
    for memory, communicator in itertools.product(MEMORIES, ["allreduce", "allgather", "broadcast", "alltoall"]):
        chosen = {"memory": memory, "communicator": communicator}
        for _ in range(3):
            pairing = ",".join([spec, *(f"{key}={value}" for key, value in chosen.items())])
            try:
                grace_from_params(pairing)
                break
            except GraceError as error:
                role, valid = re.search(r"Use the (memory|communicator) '(\w+)'", str(error)).groups()
                chosen[role] = valid
        else:
            pytest.fail(f"{pairing} was recommended, and refused")
        if chosen == {"memory": memory, "communicator": communicator}:
            first, second = on_ranks(2, lambda me, pairing=pairing: exchange(me.make(pairing), me.gradients(0)))
            assert fingerprint([first]) == fingerprint([second])
            assert torch.isfinite(first["matrix"]).all() and first["matrix"].any()


@pytest.mark.parametrize("spec", SPECS)
def test_payloads_have_their_stated_size(spec):
    gradient = 0.02 * (torch.arange(10**6) % 2).view(1000, 1000)

    def work(me):
        grace = me.make(spec)
        grace.step(gradient, "matrix")
        return grace.stats()

    (stats,) = on_ranks(1, work)
    assert (stats["steps"], stats["dense_bytes"]) == (1, 4 * 10**6)
    stated = math.ceil(BITS.get(spec, BITS[spec.partition(":")[0]]) * 10**6 / 8)
    assert (stated // 2 if spec.startswith("adaq") else stated) <= stats["sent_bytes"] <= stated + 64


def test_alltoall_traffic_does_not_grow_with_the_ranks():
    def work(me):
        grace = me.make("efsignsgd,communicator=alltoall")
        grace.step(torch.ones(2**16), "x")
        return grace.stats()["sent_bytes"]

    assert on_ranks(8, work)[0] < on_ranks(2, work)[0] < 1.51 * 2**16 / 8


def test_the_command_and_the_manual_show_the_catalogue(capsys):
    assert cli.main(["methods"]) == 0
    assert set(CODECS) <= set(re.findall(r"^(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert tables() in (ROOT / "docs/methods.md").read_text(), "paste in `grace-dl methods --markdown`"


def test_importing_the_package_loads_no_framework():
    code = "import sys, grace_dl; assert not {'torch', 'tensorflow', 'mxnet', 'numba'} & set(sys.modules); print('ok')"
    assert run([sys.executable, "-c", code]).stdout == "ok\n"

"""Writes the type stubs of the modules that each front end makes from the catalogue. Run it after changing either."""

from __future__ import annotations

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterator

from grace_dl.compat.bucketed import COMMUNICATORS
from grace_dl.compat.communicator import Communicator
from grace_dl.compat.front_end import CUDA_ALIASES, MODULE_OF, FrontEnd
from grace_dl.compat.parts import Compressor, Memory
from grace_dl.methods.catalogue import CODECS, MEMORIES

TENSORS = {
    "torch": "from torch import Tensor as Tensor",
    "dist": "from torch import Tensor as Tensor",
    "tensorflow": "from tensorflow import Tensor as Tensor",
    "mxnet": "from mxnet.ndarray import NDArray\nfrom typing_extensions import TypeAlias\nTensor: TypeAlias = NDArray",
}
#: Ruff takes out what a stub does not use.
IMPORTS = """
from typing import Any, Iterable, Mapping, MutableMapping, Optional, Sequence
from grace_dl.auto import communicator as auto
from grace_dl.auto.trials import Decision
from grace_dl.compat import bucketed, communicator, off, parts, updates
"""
#: Where a front end's signature is not the catalogue's.
CONSTRUCTORS = {
    ("tensorflow", "PowerSGDCompressor"): "momentum_factor: float = ..., world_size: int = ..., **settings: Any",
    **{(each, "PowerSGDMemory"): "q_memory: Any = ..., compress_rank: int = ..." for each in TENSORS},
}


def _definition(function: Any, name: str) -> str:
    signature = str(inspect.signature(function)).replace("'", "").replace(": Compressor", ": parts.Compressor")
    named = "Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]"
    return f"def {name}{signature.replace('NamedTensors', named)}: ...\n"


def _with_tensors(base: type, left_out: tuple[str, ...] = ()) -> str:
    """The public methods that take or give tensors. None is abstract, as the built-in classes define them all."""
    functions = inspect.getmembers(base, inspect.isfunction)
    methods = [_definition(each, name) for name, each in functions if name[0] != "_" and name not in left_out]
    return "".join(f"    {each}" for each in methods if "Tensor" in each)


def _bases(front_end: str) -> str:
    base, left_out = "communicator.Communicator", ()
    if front_end == "tensorflow":
        base, left_out = "TensorFlowSteps", ("step", "send_receive")
    return (
        f"from grace_dl.tensorflow.steps import TensorFlowSteps\n{TENSORS[front_end]}\n"
        f"class Compressor(parts.Compressor):\n{_with_tensors(Compressor)}"
        f"class Memory(parts.Memory):\n{_with_tensors(Memory)}"
        f"class Communicator({base}):\n{_with_tensors(Communicator, left_out)}"
        f"class GraceObject(Communicator, bucketed.Bucketed):{_conflicts(front_end)}\n"
        '    """What a spec builds. Only `auto`, `every`, and compression that is off have these two members."""\n'
        "    choice: Decision | None\n    def choose_again(self) -> None: ...\n"
    )


def _conflicts(front_end: str) -> str:
    """GRACE's `send_receive` has another signature in TensorFlow."""
    return "  # type: ignore[misc]" if front_end == "tensorflow" else ""


def _part(front_end: str, method: Any, base: str, doc: str) -> str:
    fields = dataclasses.fields(method)
    arguments = ", ".join(
        f"{each.name}: {each.type}" + " = ..." * (each.default is not dataclasses.MISSING) for each in fields
    )
    lines = [
        f'"""{doc}"""',
        *(f"{each.name}: {each.type}" for each in fields),
        *(f"{kind}: MutableMapping[str, Tensor]" for kind in method.keeps),
        f"def __init__(self, {CONSTRUCTORS.get((front_end, method.class_name), arguments)}) -> None: ...".replace(
            ", )", ")"
        ),
    ]
    return f"class {method.class_name}({base}):\n" + "".join(f"    {line}\n" for line in lines)


def _modules(front_end: str) -> Iterator[tuple[str, str]]:
    for name, codec in CODECS.items():
        alias = f"{codec.class_name}_CUDA = {codec.class_name}\n" * (name in CUDA_ALIASES)
        yield f"compressor/{name}", _part(front_end, codec, "Compressor", f"The method `{name}`.") + alias
    for name, memory in MEMORIES.items():
        yield f"memory/{name}", _part(front_end, memory, "Memory", f"The memory `{name}`.")
    bases = {route: f"bucketed.{kind.__name__}" for route, kind in COMMUNICATORS.items()}
    for route, base in {**bases, "auto": "auto.Auto", "off": "off.Off", "updates": "updates.Updates"}.items():
        definition = f"class {base.partition('.')[2]}(Communicator, {base}): ...{_conflicts(front_end)}\n"
        yield f"communicator/{MODULE_OF.get(route, route)}", definition
    call = _definition(FrontEnd.grace_from_params, "grace_from_params").replace("self, ", "")
    yield "helper", call.replace("Any: ...", f'GraceObject:\n    """{inspect.getdoc(FrontEnd.grace_from_params)}"""')


def write(package: Path) -> None:
    paths = []
    for front_end in TENSORS:
        own = f"from grace_dl.{front_end}._types import Communicator, Compressor, GraceObject, Memory, Tensor\n"
        texts = {f"{folder}/__init__": "" for folder in ("compressor", "memory", "communicator")}
        texts.update(
            {name: IMPORTS + own + text for name, text in _modules(front_end)}, _types=IMPORTS + _bases(front_end)
        )
        for name, text in texts.items():
            paths.append(package / front_end / f"{name}.pyi")
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            paths[-1].write_text(f"# Written by scripts/write_stubs.py.\n{text}")
    settings = ["--quiet", "--no-cache", "--config", str(Path(__file__).parents[1] / "pyproject.toml")]
    for command in (["check", "--select", "F401,I", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, *settings, *map(str, paths)], check=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "grace_dl")

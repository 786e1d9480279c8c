"""`grace-dl methods`: the catalogue, from the code. The manual's tables are its output."""

from __future__ import annotations

import argparse

from grace_dl import registry
from grace_dl.auto.candidates import SAFE
from grace_dl.compat.bucketed import COMMUNICATORS
from grace_dl.errors import SettingsError
from grace_dl.methods.base import Codec
from grace_dl.methods.catalogue import CODECS, MEMORIES, check_communicator, default_communicator
from grace_dl.methods.settings import SETTINGS, keys_of
from grace_dl.table import table


def _settings(method: type) -> str:
    keys = [key for key in keys_of(method).values() if key not in ("kernel", "world_size")]
    return ", ".join(f"`{key}={SETTINGS[key].default}`" for key in keys)


def _carries(codec: type[Codec], communicator: str) -> bool:
    try:
        check_communicator(codec, communicator)
    except SettingsError:
        return False
    return True


def _communicators(codec: type[Codec]) -> str:
    names = dict.fromkeys([default_communicator(codec), *COMMUNICATORS])
    return ", ".join(name for name in names if _carries(codec, name))


def tables() -> str:
    methods = [
        [
            *(f"`{name}`", f"`{codec.class_name}`", codec.paper, codec.sends, codec.size, _settings(codec)),
            *(codec.default_memory, _communicators(codec)),
        ]
        for name, codec in CODECS.items()
    ]
    memories = [[f"`{name}`", f"`{each.class_name}`", each.summary, _settings(each)] for name, each in MEMORIES.items()]
    header = ["method", "class", "paper", "sends", "size", "settings", "memory", "communicators"]
    return f"{table(header, methods, False)}\n\n{table(['memory', 'class', 'does', 'settings'], memories, False)}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", action="store_true", help="print the manual's tables")


def run(args: argparse.Namespace) -> int:
    if args.markdown:
        print(tables())
        return 0
    lines = []
    for name, codec in CODECS.items():
        facts = {
            "sends": codec.sends,
            "size": codec.size,
            "settings": _settings(codec),
            "memory": codec.default_memory,
            "communicators": _communicators(codec),
        }
        lines += [f"{name}  ({codec.paper})" if codec.paper else name]
        lines += [f"  {label:15}{fact}" for label, fact in facts.items() if fact]
    lines += [f"{name}  (from another package)" for name in registry.names()]
    lines += [
        "",
        "memories",
        *(f"  {name:15}{each.summary}  {_settings(each)}".rstrip() for name, each in MEMORIES.items()),
    ]
    lines += [
        "",
        "Write name[:value][,key=value]..., as in topk:0.01. The value is the first setting, and the memory",
        "and first communicator above are the defaults. Or write auto, which times these on the first steps",
        f"and keeps the best: {', '.join(SAFE)}.",
    ]
    print("\n".join(lines).replace("`", ""))
    return 0

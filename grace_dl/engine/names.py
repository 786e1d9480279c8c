"""A tensor's name without what wrappers of a model, such as torch.compile, put into it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Mapping

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
#: DDP's and DataParallel's. A model may have a layer of that name too.
_MODULE = "module"
Shapes = Mapping[str, tuple]


def unwrapped(name: str) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


def spellings(name: str) -> set[str]:
    """The name as it is, and as the model inside the wrappers has it."""
    inner = unwrapped(name)
    return {name, inner, inner.partition(".")[2] if inner.startswith(f"{_MODULE}.") else inner}


def _by_bare_name(shapes: Shapes) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for name, shape in shapes.items():
        groups[tuple(part for part in unwrapped(name).split(".") if part != _MODULE), tuple(shape)].append(name)
    return groups


class SavedNames:
    """The tensors of a checkpoint that the script has not given yet."""

    def __init__(self, shapes: Shapes) -> None:
        self._groups = _by_bare_name(shapes)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def new_names(self, shapes: Shapes) -> dict[str, str]:
        """The script's name for each saved one that differs from it only in wrappers."""
        pairs: list[tuple[str, str]] = []
        for bare, given in _by_bare_name(shapes).items():
            saved = self._groups.get(bare, [])
            if len(saved) == len(given):
                pairs += zip(*(sorted(names, key=_depth) for names in (saved, given)))
            else:
                free = {unwrapped(name): name for name in saved if name not in given}
                new = {unwrapped(name): name for name in given if name not in saved}
                pairs += [(free[inner], new[inner]) for inner in new if inner in free]
        return {old: new for old, new in pairs if old != new}

    def remove(self, shapes: Shapes) -> None:
        for bare, names in _by_bare_name(shapes).items():
            left = [name for name in self._groups.pop(bare, []) if name not in names]
            if left:
                self._groups[bare] = left


def _depth(name: str) -> tuple[int, str, str]:
    return unwrapped(name).count("."), unwrapped(name), str(name)


def renamed(key: Any, new_names: Mapping[str, str]) -> Any:
    """Also the name of a tensor's slice, such as `fc.weight[0/4]`."""
    if key in new_names or not isinstance(key, str):
        return new_names.get(key, key)
    tensor, bracket, rest = key.rpartition("[")
    return new_names[tensor] + bracket + rest if tensor in new_names else key

"""A tensor's name without what wrappers of a model, such as torch.compile, put into it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any, Mapping

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
#: DDP's and DataParallel's. A model may have a layer of that name too.
_MODULE = "module"
Shapes = Mapping[str, tuple]


def unwrapped(name: str) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


def innermost(name: str) -> str:
    """The name as the model inside the wrappers has it."""
    inner = unwrapped(name)
    return inner.partition(".")[2] if inner.startswith(f"{_MODULE}.") else inner


def mentions_a_wrapper(text: str) -> bool:
    return any(word in text for word in (_MODULE, "orig_mod"))


def _by_bare_name(shapes: Shapes) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for name, shape in shapes.items():
        groups[tuple(part for part in unwrapped(name).split(".") if part != _MODULE), tuple(shape)].append(name)
    return groups


class SavedNames:
    """The tensors of a checkpoint that the script has not given yet."""

    def __init__(self, shapes: Shapes) -> None:
        self._groups = _by_bare_name(shapes)
        #: For each shape, a name that the script has given and the checkpoint lacks.
        self._strangers: dict[tuple, str] = {}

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
            if bare not in self._groups:
                self._strangers[bare[1]] = names[0]
            left = [name for name in self._groups.pop(bare, []) if name not in names]
            if left:
                self._groups[bare] = left

    def warn_of_a_new_name(self) -> None:
        """Call it once the script has given all its names."""
        strangers, self._strangers = self._strangers, {}
        for (_, shape), names in self._groups.items() if strangers else ():
            if shape in strangers:
                warnings.warn(
                    f"The checkpoint has {names[0]!r}, which no step has sent, and lacks {strangers[shape]!r} of the "
                    "same shape. If that is the same tensor, give it its old name, or its unsent gradient is lost.",
                    stacklevel=2,
                )
                return


def _depth(name: str) -> tuple[int, str, str]:
    return unwrapped(name).count("."), unwrapped(name), str(name)


def renamed(key: Any, new_names: Mapping[str, str]) -> Any:
    """Also the name of a tensor's slice, such as `fc.weight[0/4]`."""
    if key in new_names or not isinstance(key, str):
        return new_names.get(key, key)
    tensor, bracket, rest = key.rpartition("[")
    return new_names[tensor] + bracket + rest if tensor in new_names else key

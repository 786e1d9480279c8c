"""Every setting's range, and how to read it as a person wrote it."""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
import warnings
from typing import Any, Callable, Iterable

from grace_dl.errors import SettingsError
from grace_dl.methods.text import unquoted

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_LARGEST = 3e38
HOW_TO_WRITE_NUMBERS = "Write decimals with a point and thousands with no separator, as in 0.01 and 1000."
_EXPONENTS = {"k": "e3", "m": "e6"}
#: A comma, or a point before three digits, marks decimals for some and thousands for others.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}\.\d{3}|.*\d, ?\d.*")
_TWO_NUMBERS = re.compile(r"(?!\d{1,3}(\s\d{3})+$).*\d\s+\d.*", re.DOTALL)


def squeeze(word: object) -> str:
    """`Top-K`, `top_k` and ` topk ` are one word."""
    return "".join(letter for letter in unquoted(str(word)).lower() if letter not in "-_" and not letter.isspace())


def choose(what: str, word: object, valid: Iterable[str]) -> str:
    """The valid name that a word stands for."""
    names = {squeeze(name): name for name in valid}
    if squeeze(word) in names:
        return names[squeeze(word)]
    nearest = " or ".join(repr(names[each]) for each in difflib.get_close_matches(squeeze(word), names))
    hint = f" Did you mean {nearest}?" if nearest else ""
    raise SettingsError(f"Unknown {what} {word!r}.{hint} Valid ones: {', '.join(names.values())}.")


def _number(value: Any) -> float:
    if isinstance(value, bool):
        raise ValueError
    if not isinstance(value, str):
        return float(value)
    if _TWO_NUMBERS.fullmatch(unquoted(value)):
        raise ValueError
    text = "".join(unquoted(value).split())
    if text.endswith("%"):
        return float(text[:-1] + "e-2") if "e" not in text.lower() else float(text[:-1]) / 100
    base, caret, exponent = text.replace("**", "^").partition("^")
    return math.pow(float(base), float(exponent)) if caret else float(text)


def whole_number(value: Any) -> int:
    """Reads `1k` and `2M` too. Raises ValueError."""
    text = unquoted(str(value))
    if text.isdigit():
        return int(text)
    if isinstance(value, str):
        if _AMBIGUOUS.fullmatch(text) and text.endswith(".000") and "," not in text:
            warnings.warn(f"{text} is read as {text[:-4]}. {HOW_TO_WRITE_NUMBERS}", stacklevel=2)
        elif text.endswith("%") or _AMBIGUOUS.fullmatch(text):
            raise ValueError
        exponent = _EXPONENTS.get(text[-1:].lower())
        value = text[:-1].strip() + exponent if exponent else text
    number = _number(value)
    if not number.is_integer():
        raise ValueError
    return int(number)


def _truth(value: Any) -> bool:
    return _TRUTHS[squeeze(value)] if isinstance(value, str) else bool(value)


def _error_bound(value: Any) -> float:
    # GRACE writes 2e-10 for the paper's 2^-10.
    return 2.0**-10 if _number(value) == 2e-10 else _number(value)


def _interval(value: Any) -> int | str:
    return "auto" if squeeze(value) == "auto" else whole_number(value)


@dataclasses.dataclass(frozen=True)
class Setting:
    read: Callable[[Any], Any]
    allows: Callable[[Any], bool]
    range: str
    default: Any = None


def _count(low: int, high: int, default: int | None) -> Setting:
    return Setting(whole_number, lambda value: low <= value <= high, f"a whole number from {low} to {high}", default)


def _positive(default: float | None) -> Setting:
    return Setting(_number, lambda value: 1 / _LARGEST < value < _LARGEST, "a number above 0", default)


_MOMENTUM = Setting(_number, lambda value: 0 <= value < 1, "a number from 0 to below 1", 0.9)

SETTINGS = {
    "compress_ratio": Setting(_number, lambda value: 0 < value <= 1, "above 0 and at most 1, such as 0.01 or 1%", 0.3),
    "bits": Setting(whole_number, lambda value: value in (2, 4, 8, 16, 32), "2, 4, 8, 16 or 32"),
    "threshold": Setting(_number, lambda value: 0 <= value < _LARGEST, "a number from 0 up", 0.01),
    "lr": _positive(0.1),
    "quantum_num": _count(1, 2**15 - 1, 127),
    "bucket_size": _count(1, 2**31 - 1, 128),
    "momentum": _MOMENTUM,
    "momentum_factor": _MOMENTUM,
    "compress_rank": _count(1, 2048, 1),
    "gradient_clipping": Setting(_truth, lambda _: True, "true or false", False),
    "quantiles": _count(2, 2**15, 64),
    "error_bound": Setting(_error_bound, lambda value: 2.0**-100 <= value < 1, "from 2^-100 to below 1", 2.0**-10),
    "kernel": Setting(str, lambda _: True, "any name", "torch"),
    "use_memory": Setting(_truth, lambda _: True, "true or false", False),
    "beta": Setting(_number, lambda value: 0 <= value <= 1, "a number from 0 to 1", 1.0),
    "gamma": _positive(1.0),
    "world_size": _count(1, 2**20, None),
    "seed": _count(0, 2**64 - 1, 0),
    "warmup_steps": _count(0, 2**62, 0),
    "timeout": _positive(1800.0),
    "bucket_mb": _positive(16.0),
    "every": Setting(
        _interval, lambda value: value == "auto" or 0 < value < 2**62, "a whole number from 1 up, or auto"
    ),
    "outer_lr": _positive(None),
    "outer_momentum": dataclasses.replace(_MOMENTUM, default=None),
    "overlap": Setting(_truth, lambda _: True, "true or false", False),
}
#: Constructor arguments that GRACE names otherwise than their key.
KEY_OF_ARGUMENT = {"rank": "compress_rank"}
#: The keys that go with every method.
COMMON_KEYS = ("world_size", "skip", "warmup_steps", "seed", "timeout", "bucket_mb")
#: Those of an exchange of updates.
UPDATE_KEYS = ("every", "outer_lr", "outer_momentum", "overlap")


def keys_of(method: Any) -> dict[str, str]:
    """The key for each argument of a codec or a memory."""
    return {field.name: KEY_OF_ARGUMENT.get(field.name, field.name) for field in dataclasses.fields(method)}


def read_setting(name: str, value: Any) -> Any:
    setting = SETTINGS[KEY_OF_ARGUMENT.get(name, name)]
    if setting.default is None and squeeze(value) == "none":
        return None
    try:
        parsed = setting.read(value)
        if setting.allows(parsed):
            return parsed
    except (ValueError, TypeError, KeyError, OverflowError):
        pass
    hint = f" {HOW_TO_WRITE_NUMBERS}" if isinstance(value, str) and _AMBIGUOUS.fullmatch(unquoted(value)) else ""
    raise SettingsError(f"{name} must be {setting.range}, not {value!r}.{hint}")


@dataclasses.dataclass(frozen=True)
class Configured:
    """A frozen dataclass whose fields are settings, read and checked as it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, read_setting(field.name, getattr(self, field.name)))

    def settings(self) -> dict[str, Any]:
        """Those that bear on the result."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.compare}


def without_effect(default: Any) -> Any:
    """An argument that GRACE's scripts pass, and that changes nothing here."""
    return dataclasses.field(default=default, compare=False)


def only_if_given() -> Any:
    """A setting that GRACE's class lacks, so that a user's subclass may have an attribute of its own by that name."""
    return dataclasses.field(default=None, metadata={"only_if_given": True})

"""Vectors of 32 values for Numba, whose own vectoriser cannot pack bits, narrow types or keep 32-bit arithmetic.

They are LLVM's vectors, so they compile for any processor. Operators work lane by lane, and a scalar operand takes the
vector's type.
"""

from __future__ import annotations

import operator
from typing import Any, Callable

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.core.types.misc import unliteral
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, register_model

LANES = 32
_I1, _I32 = ir.IntType(1), ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), LANES))


_MASK = Lanes(types.boolean)
NUMBERS = ir.VectorType(_I32, LANES)(list(range(LANES)))


def emit_splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, _I32(0)), empty, NUMBERS.type(None))


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, wanted: Lanes) -> Any:
    return (
        value if isinstance(given, Lanes) else emit_splat(builder, context.cast(builder, value, given, wanted.element))
    )


def _common(*kinds: Any) -> Lanes | None:
    vectors = {kind for kind in kinds if isinstance(kind, Lanes)}
    return vectors.pop() if len(vectors) == 1 else None


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def has_feature(context: Any, name: str) -> bool:
    """Whether the processor that is being compiled for has it."""
    return f"+{name}" in context.codegen().magic_tuple()[2].split(",")


def suffix_of(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _define(operations: list[Any], emit: Callable[..., Any], result: Lanes | None = None) -> None:
    class Typing(AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            kind = _common(*arguments)
            return kind and (result or kind)(*arguments)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind: Any = _common(*signature.args)
        both = [_as_lanes(context, builder, *each, kind) for each in zip(arguments, signature.args)]
        return emit(builder, 0 if isinstance(kind.element, types.Float) else 1 if _signed(kind) else 2, *both)

    for operation in operations:
        infer_global(operation)(type("Typing", (Typing,), {"key": operation}))
        for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(operation, *operands)(build)


def _signed(kind: Lanes) -> bool:
    return bool(getattr(kind.element, "signed", False))


def _instruction(names: str) -> Callable[..., Any]:
    """`names` are those for floats, for signed and for unsigned integers."""
    return lambda builder, family, *both: getattr(builder, names.split()[family])(*both)


def _comparison(symbol: str) -> Callable[..., Any]:
    names = ("fcmp_ordered", "icmp_signed", "icmp_unsigned")
    return lambda builder, family, *both: getattr(builder, names[family])(symbol, *both)


def _choice(symbol: str) -> Callable[..., Any]:
    """The first operand where the comparison fails, as for a NaN, like Python's own."""
    compare = _comparison(symbol)
    return lambda builder, family, first, second: builder.select(compare(builder, family, second, first), second, first)


for _name, _names in {
    "add": "fadd add add",
    "sub": "fsub sub sub",
    "mul": "fmul mul mul",
    "truediv": "fdiv - -",
    "and_": "- and_ and_",
    "or_": "- or_ or_",
    "xor": "- xor xor",
    "lshift": "- shl shl",
    "rshift": "- ashr lshr",
}.items():
    _define([getattr(operator, _name), getattr(operator, f"i{_name.rstrip('_')}")], _instruction(_names))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
    _define([getattr(operator, _name)], _comparison(_symbol), _MASK)


_define([min], _choice("<"))
_define([max], _choice(">"))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return Lanes(unliteral(value))(value), lambda context, builder, _, arguments: emit_splat(builder, arguments[0])


@intrinsic
def lane_numbers(_: Any) -> Any:
    return Lanes(types.int32)(), lambda *_: NUMBERS


@intrinsic
def where(_: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    kind: Any = _common(if_set, if_clear) or Lanes(if_set)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        both = [_as_lanes(context, builder, *each, kind) for each in zip(arguments[1:], signature.args[1:])]
        return builder.select(arguments[0], *both)

    return kind(mask, if_set, if_clear), build


@intrinsic
def cast(_: Any, lanes: Any, element: Any) -> Any:
    """Floats are cut towards zero, and must fit."""
    result = Lanes(element.instance_type)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats = [isinstance(kind.element, types.Float) for kind in (lanes, result)]
        wider = result.element.bitwidth > getattr(lanes.element, "bitwidth", 1)
        if any(floats):
            name = ("fpext" if wider else "fptrunc") if all(floats) else "fptosi" if floats[0] else "sitofp"
        else:
            name = "trunc" if not wider else "sext" if _signed(lanes) else "zext"
        return getattr(builder, name)(arguments[0], context.get_value_type(result))

    return result(lanes, element), build


@intrinsic
def as_bits(_: Any, lanes: Any, element: Any) -> Any:
    """The same bits as another type of their width."""
    result = Lanes(element.instance_type)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(lanes, element), build


@intrinsic
def word_of(_: Any, mask: Any) -> Any:
    return types.uint32(mask), lambda context, builder, _, arguments: builder.bitcast(arguments[0], _I32)


@intrinsic
def mask_of(_: Any, word: Any) -> Any:
    return _MASK(types.int32), lambda context, builder, _, given: builder.bitcast(given[0], ir.VectorType(_I1, LANES))


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, third: Any) -> Any:
    """Rounds once or twice, as the processor likes. Never for decoding, which has to round alike on all."""
    kind: Any = _common(first, second, third)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        three = [_as_lanes(context, builder, *each, kind) for each in zip(arguments, signature.args)]
        return emit_call(builder, f"llvm.fmuladd.{suffix_of(three[0].type)}", three[0].type, *three)

    return kind(first, second, third), build


def _folding(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def fold(_: Any, lanes: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left, family = arguments[0], 0 if isinstance(lanes.element, types.Float) else 1
            while left.type.count > 1:
                half = left.type.count // 2
                ranges = [ir.VectorType(_I32, half)(list(range(first, first + half))) for first in (0, half)]
                left = emit(builder, family, *(builder.shuffle_vector(left, left, each) for each in ranges))
            return builder.extract_element(left, _I32(0))

        return lanes.element(lanes), build

    return fold


sum_of, largest_of = _folding(_instruction("fadd add")), _folding(_choice(">"))

"""Operators that work element by element, or reduce an axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .sizes import example_of, require
from .values import RULES, Call, Made, Traced, rule, shape_of


def _binary(kind: str, call: Call, first: Any, second: Any, *, reflected: bool = False) -> Made:
    is_logic = kind in ("And", "Or")
    require(is_logic == (call.result.dtype == torch.bool), f"{kind} in {call.result.dtype}")
    operands = [call.cast(first), call.cast(second)]
    return call.op(kind, *(operands[::-1] if reflected else operands)), shape_of(first, second)


for _kind, _names, _reflected in (
    ("Add", "add __add__", "__radd__"),
    ("Sub", "sub __sub__", "__rsub__"),
    ("Mul", "mul __mul__", "__rmul__"),
    ("Div", "div __truediv__", "__rdiv__ __rtruediv__"),
    ("Pow", "pow __pow__", "__rpow__"),
    ("And", "__and__ logical_and", "__rand__"),
    ("Or", "__or__ logical_or", "__ror__"),
    ("Max", "maximum", ""),
    ("Min", "minimum", ""),
):
    rule(_names)(partial(_binary, _kind))
    rule(_reflected)(partial(_binary, _kind, reflected=True))


def _comparison(kind: str, call: Call, first: Traced, second: Any) -> Made:
    dtype = torch.result_type(first.example, second.example if isinstance(second, Traced) else example_of(second))
    value = call.op(kind.removeprefix("Not"), call.cast(first, dtype), call.cast(second, dtype))
    return call.op("Not", value) if kind.startswith("Not") else value, shape_of(first, second)


for _name, _kind in zip(
    ("eq", "ne", "lt", "le", "gt", "ge"),
    ("Equal", "NotEqual", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    strict=True,
):
    rule(f"{_name} __{_name}__")(partial(_comparison, _kind))


def _unary(kinds: str, call: Call, x: Traced, inplace: bool = False) -> Made:
    require((kinds == "Not") == (call.result.dtype == torch.bool), f"{kinds} in {call.result.dtype}")
    value = call.cast(x)
    for kind in kinds.split():
        value = call.op(kind, value)
    return value, x.shape


for _kind in ("Abs", "Cos", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh"):
    rule(_kind.lower())(partial(_unary, _kind))
rule("rsqrt")(partial(_unary, "Sqrt Reciprocal"))
rule("__invert__ logical_not")(partial(_unary, "Not"))


@rule("square")
def _square(call: Call, x: Traced) -> Made:
    return _binary("Pow", call, x, 2)


@rule("silu")
def _silu(call: Call, x: Traced, inplace: bool = False) -> Made:
    return call.op("Mul", x.value, call.op("Sigmoid", x.value)), x.shape


@rule("gelu")
def _gelu(call: Call, x: Traced, approximate: str = "none") -> Made:
    op, number = call.op, call.cast
    if approximate == "tanh":
        cubic = op("Add", x.value, op("Mul", number(0.044715), op("Pow", x.value, number(3))))
        step = op("Tanh", op("Mul", number((2 / torch.pi) ** 0.5), cubic))
    else:
        step = op("Erf", op("Div", x.value, number(2**0.5)))
    return op("Mul", x.value, op("Mul", number(0.5), op("Add", step, number(1)))), x.shape


@rule("clamp")
def _clamp(call: Call, x: Traced, min: Any = None, max: Any = None) -> Made:
    value = call.cast(x)
    for kind, bound in (("Max", min), ("Min", max)):
        value = value if bound is None else call.op(kind, value, call.cast(bound))
    return value, shape_of(x, min, max)


def _where(call: Call, condition: Traced, chosen: Any, other: Any) -> Made:
    require(call.result.dtype != torch.bool, "a choice between booleans")  # onnxruntime has none
    value = call.op("Where", call.cast(condition, torch.bool), call.cast(chosen), call.cast(other))
    return value, shape_of(condition, chosen, other)


@rule("masked_fill")
def _masked_fill(call: Call, x: Traced, mask: Traced, value: Any) -> Made:
    return _where(call, mask, value, x)


RULES[torch.where] = _where  # the method takes its arguments in another order


def _reduce(kind: str, call: Call, x: Traced, dim: int | Sequence[int], keepdim: bool = False) -> Made:
    axes = [dim] if isinstance(dim, int) else list(dim)
    require(axes, "a reduction of no axes")
    gone = {x.axis(each) for each in axes}
    shape = [1 if axis in gone else size for axis, size in enumerate(x.shape) if keepdim or axis not in gone]
    return call.op(kind, call.cast(x), call.vector(axes), keepdims=int(keepdim)), shape


rule("mean")(partial(_reduce, "ReduceMean"))
rule("sum")(partial(_reduce, "ReduceSum"))


@rule("cumsum")
def _cumsum(call: Call, x: Traced, dim: int) -> Made:
    return call.op("CumSum", call.cast(x), call.cast(dim, torch.int64)), x.shape


@rule("softmax")
def _softmax(call: Call, x: Traced, dim: int, dtype: object = None, _stacklevel: int = 0) -> Made:
    return call.op("Softmax", call.cast(x), axis=x.axis(dim)), x.shape


@rule("to float half double bool int long type_as contiguous clone detach")
def _converted(call: Call, x: Traced, *_: object, **__: object) -> Made:
    return call.cast(x), x.shape

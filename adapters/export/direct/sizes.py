"""A graph under construction, and the sizes in it that are free."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NoReturn, TypeAlias

import onnx_ir as ir
import torch
from torch import Tensor

from ..turns import Sizes, Turns

Formula = Callable[[Sizes], int]


class Untraceable(BaseException):
    """Not an `Exception`, so that the decoder's own handlers cannot hide it."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise Untraceable(what)


def total(sizes: Sizes) -> int:
    return sizes.past + sizes.length


def _formula(compute: Callable[[Any, Any], Any], pair: Sequence[Any]) -> Callable[[Sizes], Any]:
    return cache(lambda sizes: compute(*(each.formula(sizes) if isinstance(each, Size) else each for each in pair)))


class Builder:
    """Equal nodes are made once, so what every layer works out alike is shared."""

    def __init__(self, turns: Turns) -> None:
        self.nodes: list[ir.Node] = []
        self.stored: dict[ir.Value, Tensor] = {}
        self.turns = turns
        self._made: dict[Hashable, ir.Value] = {}

    def op(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        key = kind, inputs, repr(attributes)
        if key not in self._made:
            name = f"{kind}_{len(self.nodes)}"
            self._made[key] = ir.Value(name=name.lower())
            self.nodes.append(ir.node(kind, inputs, attributes, outputs=[self._made[key]], name=name))
        return self._made[key]

    def store(self, tensor: Tensor, name: str | None = None) -> ir.Value:
        value = ir.Value(name=name or f"constant_{len(self.stored)}")
        self.stored[value] = tensor
        return value

    def constant(self, numbers: float | list[int], dtype: torch.dtype = torch.int64) -> ir.Value:
        key = repr(numbers), dtype
        if key not in self._made:
            self._made[key] = self.store(torch.tensor(numbers, dtype=dtype))
        return self._made[key]

    def vector(self, sizes: Sequence["Dim"]) -> ir.Value:
        parts: list[ir.Value] = []
        for is_free, run in groupby(sizes, lambda size: isinstance(size, Size)):
            members: list[Any] = list(run)
            parts += [size.value for size in members] if is_free else [self.constant([*map(operator.index, members)])]
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0] if parts else self.constant([])

    def size(self, value: ir.Value, axis: int, example: int, formula: Formula = total) -> "Size":
        """One that only the graph can work out, as a slice's, is taken to grow with the tokens."""
        return Size(self, self.op("Shape", value, start=axis, end=axis + 1), example, formula)


class Comparison:
    """Of sizes. A branch on it goes the way of the example, and it is of no other use."""

    def __init__(self, holds: bool) -> None:
        self._holds = holds

    def __bool__(self) -> bool:
        return self._holds

    def __eq__(self, other: object) -> NoReturn:
        raise Untraceable("a comparison of sizes as a number")


def _arithmetic(kind: str, compute: Callable[[int, int], int], *, reflected: bool = False) -> Any:
    def method(size: "Size", other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        require(type(other) in (int, Size), "a size in arithmetic that is not whole")
        pair, graph = (other, size) if reflected else (size, other), size.graph
        if kind == "Div":  # ONNX rounds towards zero
            pair = pair[0] - pair[0] % pair[1], pair[1]
        value = graph.op(kind, *(graph.vector([each]) for each in pair))
        return Size(graph, value, compute(*map(example_of, pair)), _formula(compute, pair))

    return method


def _comparing(compare: Callable[[int, int], bool]) -> Any:
    def method(size: "Size", other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        pins = compare in (operator.eq, operator.ne) and not isinstance(other, Size) and size.example == other
        require(not pins, "a branch for one size alone")
        if compare in (operator.eq, operator.ne):  # it turns where either side passes the other
            size.graph.turns.look_for(_formula(operator.gt, (size, other)))
        size.graph.turns.look_for(_formula(compare, (size, other)))
        return Comparison(compare(size.example, example_of(other)))

    return method


def _frozen(*_: object) -> Any:
    raise Untraceable("a size as a Python number")


class Size(torch.SymInt):
    """A free size. It is a `SymInt` only so that torch's functions accept it, and shares no workings with one."""

    def __init__(self, graph: Builder, value: ir.Value, example: int, formula: Formula) -> None:
        self.graph, self.value, self.example, self.formula = graph, value, example, formula

    __add__ = __radd__ = _arithmetic("Add", operator.add)
    __mul__ = __rmul__ = _arithmetic("Mul", operator.mul)
    __sub__, __rsub__ = (_arithmetic("Sub", operator.sub, reflected=each) for each in (False, True))
    __mod__, __rmod__ = (_arithmetic("Mod", operator.mod, reflected=each) for each in (False, True))
    __floordiv__, __rfloordiv__ = (_arithmetic("Div", operator.floordiv, reflected=each) for each in (False, True))
    __sym_min__, __sym_max__ = _arithmetic("Min", min), _arithmetic("Max", max)
    __eq__, __ne__, __lt__ = _comparing(operator.eq), _comparing(operator.ne), _comparing(operator.lt)
    __le__, __gt__, __ge__ = _comparing(operator.le), _comparing(operator.gt), _comparing(operator.ge)
    __int__ = __index__ = __float__ = __hash__ = _frozen
    node = property(_frozen)  # which every inherited method reads

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return str(self.value.name)

    def __deepcopy__(self, memo: object) -> "Size":
        return self


Dim: TypeAlias = int | Size


def example_of(size: Any) -> Any:
    return size.example if isinstance(size, Size) else size


def same(first: Dim | None, second: Dim | None) -> bool:
    """At every size, and not just in the example."""
    if isinstance(first, Size) or isinstance(second, Size):
        return isinstance(first, Size) and isinstance(second, Size) and first.value is second.value
    return first == second

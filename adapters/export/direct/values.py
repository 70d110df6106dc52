"""Traced tensors, and what the rules for operators have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from ...graph.graph import CODES
from .sizes import Builder, Dim, Size, example_of, require, same

Shape: TypeAlias = Sequence[Dim | None]  # None: whatever the value turns out to have
Made: TypeAlias = tuple[ir.Value, Shape]
Rule: TypeAlias = Callable[..., Any]
RULES: dict[object, Rule] = {}


@dataclass(frozen=True, eq=False)
class Traced:
    example: Tensor
    value: ir.Value
    shape: tuple[Dim, ...]
    is_constant: bool = False  # of neither the inputs nor the weights

    def axis(self, dim: int) -> int:
        return range(len(self.shape))[dim]


def rule(names: str) -> Callable[[Rule], Rule]:
    """For torch's functions of these names. It is given a `Call` and their arguments, and returns what it `Made`."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            for home in (torch, Tensor, functional):
                if callable(found := getattr(home, name, None)):
                    RULES[found] = function
        return function

    return register


class Call:
    """One operator, whose result on the example is known."""

    def __init__(self, graph: Builder, function: Any, result: Any) -> None:
        self.graph, self.function, self.result = graph, function, result
        self.op, self.vector = graph.op, graph.vector

    def cast(self, operand: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """A tensor, a size or a number, by default in the result's dtype."""
        if isinstance(operand, Traced):
            return self.converted(operand.value, operand.example.dtype, dtype)
        if isinstance(operand, Size):
            return self.converted(self.op("Squeeze", operand.value), torch.int64, dtype)
        require(type(operand) in (bool, int, float), f"an operand of {type(operand)}")
        return self.graph.constant(operand, dtype or self.result.dtype)

    def converted(self, value: ir.Value, own: torch.dtype, dtype: torch.dtype | None = None) -> ir.Value:
        dtype = dtype or self.result.dtype
        return value if own == dtype else self.op("Cast", value, to=CODES[dtype])

    def reshaped(self, x: Traced, shape: Sequence[Dim]) -> Made:
        known: list[Dim | None] = list(shape)
        if (unknown := next((axis for axis, size in enumerate(shape) if same(size, -1)), None)) is not None:
            free = (sorted(id(size.value) for size in each if isinstance(size, Size)) for each in (x.shape, shape))
            known[unknown] = self.result.shape[unknown] if next(free) == next(free) else None
        if len(known) == len(x.shape) and all(map(same, known, x.shape)):
            return x.value, known
        target = self.vector([-1 if size is None else size for size in known])
        return self.op("Reshape", x.value, target, allowzero=1), known


def broadcast(*shapes: Sequence[Dim]) -> list[Dim | None]:
    result: list[Dim | None] = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = [size for size in column if not same(size, 1)] or [1]
        fixed = [size for size in sizes if not isinstance(size, Size)]
        free = [size for size in sizes if isinstance(size, Size)]
        require(not fixed or all(example_of(size) == 1 for size in free), "a free size that must equal a fixed one")
        result.append(fixed[0] if fixed else free[0] if all(same(size, free[0]) for size in free) else None)
    return result[::-1]


def shape_of(*operands: object) -> list[Dim | None]:
    return broadcast(*(each.shape for each in operands if isinstance(each, Traced)))


def listed(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Given one by one, or as one sequence."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes

"""Operators that make tensors, or move their elements about."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .sizes import Dim, Size, require, same
from .values import RULES, Call, Made, Traced, listed, rule, shape_of

_END = 2**63 - 1


@rule("view reshape")
def _reshape(call: Call, x: Traced, *shape: Any) -> Made:
    return call.reshaped(x, listed(shape))


@rule("flatten")
def _flatten(call: Call, x: Traced, start_dim: int = 0, end_dim: int = -1) -> Made:
    start, end = x.axis(start_dim), x.axis(end_dim) + 1
    return call.reshaped(x, [*x.shape[:start], reduce(operator.mul, x.shape[start:end]), *x.shape[end:]])


@rule("unflatten")
def _unflatten(call: Call, x: Traced, dim: int, sizes: Sequence[Dim]) -> Made:
    return call.reshaped(x, [*x.shape[: x.axis(dim)], *sizes, *x.shape[x.axis(dim) + 1 :]])


@rule("unsqueeze")
def _unsqueeze(call: Call, x: Traced, dim: int) -> Made:
    axis = dim % (len(x.shape) + 1)
    return call.op("Unsqueeze", x.value, call.vector([axis])), [*x.shape[:axis], 1, *x.shape[axis:]]


@rule("expand")
def _expand(call: Call, x: Traced, *sizes: Any) -> Made:
    sizes = listed(sizes)
    own = [1] * (len(sizes) - len(x.shape)) + list(x.shape)
    kept = [same(size, -1) or same(size, before) for size, before in zip(sizes, own, strict=True)]
    shape = [before if keeps else size for size, before, keeps in zip(sizes, own, kept, strict=True)]
    if all(kept) and len(sizes) == len(x.shape):
        return x.value, shape
    target = call.vector([1 if keeps else size for size, keeps in zip(sizes, kept, strict=True)])
    return call.op("Expand", x.value, target), shape


@rule("repeat_interleave")
def _repeat_interleave(call: Call, x: Traced, repeats: int, dim: int) -> Made:
    axis = x.axis(dim)
    times = call.vector([repeats if each == axis + 1 else 1 for each in range(len(x.shape) + 1)])
    spread = call.op("Expand", call.op("Unsqueeze", x.value, call.vector([axis + 1])), times)
    shape = [size * repeats if each == axis else size for each, size in enumerate(x.shape)]
    return call.op("Reshape", spread, call.vector(shape), allowzero=1), shape


@rule("permute")
def _permute(call: Call, x: Traced, *dims: Any) -> Made:
    order = [x.axis(dim) for dim in listed(dims)]
    value = x.value if order == sorted(order) else call.op("Transpose", x.value, perm=order)
    return value, [x.shape[axis] for axis in order]


@rule("transpose movedim t")
def _reordered(call: Call, x: Traced, *dims: Any) -> Made:
    """The order shows in what the function does to sizes that all differ."""
    return _permute(call, x, call.function(torch.empty(*range(len(x.shape))), *dims).shape)


@rule("cat concat")
def _cat(call: Call, tensors: Sequence[Traced], dim: int = 0) -> Made:
    parts = [each for each in tensors if not (each.is_constant and each.example.shape == (0,))]  # torch skips these
    axis, shape = parts[0].axis(dim), list(parts[0].shape)
    shape[axis] = reduce(operator.add, (each.shape[axis] for each in parts))
    return call.op("Concat", *map(call.cast, parts), axis=axis), shape


@rule("stack")
def _stack(call: Call, tensors: Sequence[Traced], dim: int = 0) -> Made:
    axis, shape = dim % call.result.ndim, tensors[0].shape
    parts = [call.op("Unsqueeze", call.cast(each), call.vector([axis])) for each in tensors]
    return call.op("Concat", *parts, axis=axis), [*shape[:axis], len(parts), *shape[axis:]]


@rule("split chunk")
def _split(call: Call, x: Traced, sizes: Any, dim: int = 0) -> list[Made]:
    axis = x.axis(dim)
    require(not any(isinstance(each, Size) for each in (x.shape[axis], *listed((sizes,)))), "a split of a free size")
    lengths = [part.shape[axis] for part in call.result]
    return [
        (
            call.op("Slice", x.value, *(call.vector([each]) for each in (end - length, end, axis))),
            [*x.shape[:axis], length, *x.shape[axis + 1 :]],
        )
        for length, end in zip(lengths, accumulate(lengths), strict=True)
    ]


@rule("unbind")
def _unbind(call: Call, x: Traced, dim: int = 0) -> list[Made]:
    axis = x.axis(dim)
    shape = [*x.shape[:axis], *x.shape[axis + 1 :]]
    return [(call.op("Gather", x.value, call.cast(at, torch.int64), axis=axis), shape) for at in range(x.shape[axis])]


@rule("__getitem__")
def _index(call: Call, x: Traced, index: Any) -> Made:
    items = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(each, Traced) for each in items):
        return _gather(call, x, items)
    spare = len(x.shape) - sum(each is not None and each is not ... for each in items)
    at = next((place for place, each in enumerate(items) if each is ...), len(items))
    items[at : at + 1] = [slice(None)] * spare
    value, sizes = x.value, iter(x.shape)
    shape: list[Dim | None] = []
    added: list[int] = []  # last, so that a table is seen to be sliced, which states its length
    for item in items:
        axis = len(shape) - len(added)
        if item is None:
            added.append(len(shape))
            shape.append(1)
        elif isinstance(item, slice):
            size = next(sizes)
            start, stop, step = (
                usual if given is None else given
                for given, usual in ((item.start, 0), (item.stop, _END), (item.step, 1))
            )
            if same(start, 0) and same(step, 1) and (same(stop, _END) or same(stop, size)):
                shape.append(size)
                continue
            value = call.op("Slice", value, *(call.vector([each]) for each in (start, stop, axis, step)))
            is_free = any(isinstance(each, Size) for each in (size, start, stop, step))
            shape.append(None if is_free else call.result.shape[axis])
        else:
            require(type(item) in (int, Size), f"an index of {type(item)}")
            value = call.op("Gather", value, call.cast(item, torch.int64), axis=axis)
            next(sizes)
    return call.op("Unsqueeze", value, call.vector(added)) if added else value, shape


def _gather(call: Call, x: Traced, indices: list[Any]) -> Made:
    require(all(isinstance(each, Traced) and each.example.dtype == torch.int64 for each in indices), "a mixed index")
    shape = [*shape_of(*indices), *x.shape[len(indices) :]]
    if len(indices) == 1:
        return call.op("Gather", x.value, indices[0].value, axis=0), shape
    grid = call.op("Shape", reduce(partial(call.op, "Add"), (each.value for each in indices)))
    columns = [call.op("Unsqueeze", call.op("Expand", each.value, grid), call.vector([-1])) for each in indices]
    return call.op("GatherND", x.value, call.op("Concat", *columns, axis=-1)), shape


def _triangle(upper: int, call: Call, x: Traced, diagonal: Dim = 0) -> Made:
    return call.op("Trilu", x.value, call.cast(diagonal, torch.int64), upper=upper), x.shape


rule("tril")(partial(_triangle, 0))
rule("triu")(partial(_triangle, 1))


@rule("arange")
def _arange(call: Call, *bounds: Any, dtype: object = None, device: object = None) -> Made:
    require(all(type(each) in (int, Size) for each in bounds), "a range that is not of whole numbers")
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    value = call.op("Range", *(call.cast(each, torch.int64) for each in (start, end, step)))
    return call.converted(value, torch.int64), [end if len(bounds) == 1 else None]


@rule("full")
def _full(call: Call, size: Sequence[Dim], fill_value: Any, *, dtype: object = None, device: object = None) -> Made:
    return call.op("Expand", call.cast(fill_value), call.vector(size)), size


@rule("tensor")
def _tensor(call: Call, number: Size, *, dtype: object = None, device: object = None) -> Made:
    return call.cast(number), []


for _name, _fill in (("zeros", 0), ("ones", 1)):
    rule(_name)(lambda call, *size, fill=_fill, **options: _full(call, listed(size), fill, **options))
    rule(f"new_{_name}")(lambda call, _, *size, fill=_fill, **options: _full(call, listed(size), fill, **options))
    rule(f"{_name}_like")(lambda call, x, fill=_fill, **options: _full(call, x.shape, fill, **options))
rule("new_empty")(RULES[Tensor.new_zeros])

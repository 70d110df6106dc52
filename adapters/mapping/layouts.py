"""The ways in which decoders store one sublayer's matrices, each turned into the reference's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

Weights = Mapping[str, Tensor]


class Misfit(Exception):
    """The weights cannot be read in this way."""


class Linear(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None

    def rows(self, rows: Tensor | slice) -> "Linear":
        return Linear(self.weight[rows], None if self.bias is None else self.bias[rows])


class Reading(NamedTuple):
    linears: dict[str, Linear]  # by the reference's names
    sizes: dict[str, Any]  # fields of the spec


def bias_name(matrix: str) -> str:
    return re.sub("weight$", "bias", matrix) if matrix.endswith("weight") else f"{matrix}_bias"


@dataclass(frozen=True)
class Layout:
    order: tuple[str, ...]  # of the parts of the input projections
    interleaved: bool = False  # fused parts take turns: for each key head, or for each inner channel
    transposed: bool = False  # stored [in, out]
    heads_last: bool = False  # channels run (d, heads)
    down: int = -1  # which of a feed-forward's matrices is the last to be applied

    def _linears(self, names: Sequence[str], weights: Weights) -> list[Linear]:
        linears = [
            Linear(weights[name].mT if self.transposed else weights[name], weights.get(bias_name(name)))
            for name in names
        ]
        if any(bias is not None and bias.shape != weight.shape[:-1] for weight, bias in linears):
            raise Misfit
        return linears

    def _split(self, fused: Sequence[Linear], sizes: Mapping[str, int], turns: int) -> dict[str, Linear]:
        parts, pending = {}, list(self.order)
        for linear in fused:
            own: list[str] = []
            while pending and sum(sizes[name] for name in own) < len(linear.weight):
                own.append(pending.pop(0))
            if sum(sizes[name] for name in own) != len(linear.weight) or (
                self.interleaved and len(fused) == len(sizes)
            ):
                raise Misfit
            count = turns if self.interleaved and len(own) > 1 else 1
            rows = torch.arange(len(linear.weight)).view(count, -1).split([sizes[name] // count for name in own], 1)
            for name, each in zip(own, rows, strict=True):
                start = int(each[0, 0])  # a slice shares its memory
                parts[name] = linear.rows(each.flatten() if count > 1 else slice(start, start + sizes[name]))
        if pending:
            raise Misfit
        return parts

    def attention(self, names: Sequence[str], weights: Weights, heads: int, *, adapted: bool) -> Reading:
        *inputs, output = linears = self._linears(names, weights)
        adapter: dict[str, Linear] = {}
        if adapted:
            *inputs, output, adapter["adapter_down"], adapter["adapter_up"] = linears
        if len(inputs) > 3 and len(inputs) % 3 == 0:  # a module for each head
            inputs = [_stacked(inputs[part::3]) for part in range(3)]
        queries = output.weight.shape[-1]
        keys, size = (sum(len(each.weight) for each in inputs) - queries) // 2, queries // heads
        if queries % heads or keys <= 0 or keys % size or heads % (keys // size):
            raise Misfit
        parts = self._split(inputs, {"query": queries, "key": keys, "value": keys}, keys // size)
        if self.heads_last:
            parts = {name: each.rows(_by_head(len(each.weight), size)) for name, each in parts.items()}
            output = Linear(output.weight[:, _by_head(queries, size)], output.bias)
        sizes = {"heads": heads, "kv_heads": keys // size, "head_size": size}
        sizes |= {"adapter_width": len(adapter["adapter_down"].weight)} if adapted else {}
        return Reading(parts | {"output": output} | adapter, sizes)

    def feed_forward(self, names: Sequence[str], weights: Weights) -> Reading:
        return self._feed_forward(self._linears(names, weights))

    def _feed_forward(self, inputs: list[Linear]) -> Reading:
        if not 2 <= len(inputs) <= 3 or self.down >= len(inputs) - 1:
            raise Misfit
        down = inputs.pop(self.down)
        inner = down.weight.shape[-1]
        parts = self._split(inputs, dict.fromkeys(self.order, inner), inner)
        return Reading(parts | {"down": down}, {"ff_width": inner})

    def experts(self, names: Sequence[str], weights: Weights) -> Reading:
        router, count = Linear(weights[names[0]], weights.get(bias_name(names[0]))), len(weights[names[0]])
        held = self._linears(sorted(names[1:], key=_natural), weights)
        if not held:
            raise Misfit
        if all(each.weight.ndim == 3 and len(each.weight) == count for each in held):
            held = [
                Linear(each.weight[index], None if each.bias is None else each.bias[index])
                for index in range(count)
                for each in held
            ]
        if len(held) % count or any(each.weight.ndim != 2 for each in held):
            raise Misfit
        each_has = len(held) // count
        experts = [self._feed_forward(held[start : start + each_has]) for start in range(0, len(held), each_has)]
        linears = {
            f"experts.{index}.{name}": linear
            for index, expert in enumerate(experts)
            for name, linear in expert.linears.items()
        }
        return Reading(linears | {"router": router}, experts[0].sizes | {"experts": count})


def attention_layouts() -> Iterator[Layout]:
    """The usual one first."""
    for heads_last, transposed, interleaved in product((False, True), repeat=3):
        for order in permutations(("query", "key", "value")):
            yield Layout(order, interleaved, transposed, heads_last)


def feed_forward_layouts(names: Sequence[str]) -> Iterator[Layout]:
    """Either input projection may be the gate, unless their names say which."""
    words = [word for name in names for word in re.findall("[a-z]+", name.lower())[-4:] if word in ("gate", "up")]
    orders = [tuple(words)] if len(names) <= 3 and sorted(words) == ["gate", "up"] else [("gate", "up"), ("up", "gate")]
    for down, transposed, interleaved in product((-1, 0, 1), (False, True), (False, True)):
        for order in [*orders, ("up",)]:
            yield Layout(order, interleaved, transposed, down=down)


def _stacked(parts: Sequence[Linear]) -> Linear:
    biases = [part.bias for part in parts if part.bias is not None]
    return Linear(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)


def _by_head(channels: int, size: int) -> Tensor:
    return torch.arange(channels).view(size, -1).T.flatten()


def _natural(name: str) -> list[str]:
    return [part.zfill(8) for part in re.split(r"(\d+)", name)]

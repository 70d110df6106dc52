"""The small value of each number in a config, by what its name says that it means."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import tiny_rules as rules

_HEAD_SIZES = (16, 24, 32, 40, 48)


def _first(fields: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    return next((fields[name] for name in names if type(fields.get(name)) is int and fields[name] > 0), None)


def _each(value: Any, change: Callable[[int], int]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_each(item, change) for item in value)
    if isinstance(value, dict):
        return {key: _each(item, change) for key, item in value.items()}
    return change(value) if type(value) is int and value > 0 else value


def _rotary_shares(fields: Mapping[str, Any]) -> Iterator[float]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _rotary_shares(value)
        elif name in ("partial_rotary_factor", "rotary_pct") and value:
            yield value


@dataclass(frozen=True)
class Scale:
    """The large config's main sizes, which give the others their meaning."""

    width: int
    heads: int
    head_size: int
    length: int
    unit: int  # the small width over the small number of heads
    ids: Mapping[int, int]
    outer: "Scale | None"

    @classmethod
    def of(cls, fields: Mapping[str, Any], ids: Mapping[int, int], outer: "Scale | None") -> "Scale":
        width = _first(fields, rules.WIDTHS) or (outer.width if outer else 1024)
        heads = _first(fields, rules.HEAD_COUNTS) or (outer.heads if outer else rules.HEADS)
        head_size = _first(fields, ("head_dim",)) or width // heads
        length = _first(fields, rules.LENGTHS) or rules.LENGTH
        times = 1 if head_size * heads == width else 2
        shares = list(_rotary_shares(fields))
        # RoPE turns pairs, so the turned part of a head must stay even.
        least = 6 if "rope_section" in str(fields.get("rope_parameters")) else 2  # a pair for each axis
        turned = {size: [int(size * times * share) for share in shares] for size in _HEAD_SIZES}
        fits = (size for size in turned if all(each >= least and each % 2 == 0 for each in turned[size]))
        unit = next(fits, _HEAD_SIZES[0])
        if any(name.endswith("_dim_factor") for name in fields):  # half the width must still be a multiple of 64
            unit = 32
        return cls(width, heads, head_size, length, unit, ids, outer)

    def fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._field(name, value, fields) for name, value in fields.items()}

    def _field(self, name: str, value: Any, fields: Mapping[str, Any]) -> Any:
        if name == "per_layer_config":
            return dict(value)  # each entry is shrunk together with the fields that it overrides
        if name.endswith(("rope_parameters", "rope_scaling")) and isinstance(value, dict):
            return self._rope(value)
        if name.endswith("config") and isinstance(value, dict):
            return self.fields(value)
        return _each(value, lambda number: self._number(name, number, fields))

    def _number(self, name: str, value: int, fields: Mapping[str, Any]) -> int:
        if re.search(rules.TOKEN_IDS, name):
            return self.ids.get(value, value)
        if name == "vocab_size" and self.ids:
            return rules.VOCAB
        if name in rules.WIDTHS:
            return self.unit * rules.HEADS
        if name in rules.LENGTHS:
            return min(value, rules.LENGTH)
        if name == rules.TRAINED_LENGTH:
            return min(value, max(rules.SHORTEST_TRAINED, rules.LENGTH * min(value, self.length) // self.length))
        if name == "rotary_dim":
            return max(2, self._head_size(self.head_size) * value // self.head_size // 2 * 2)
        for pattern, ceiling in rules.CEILINGS.items():
            if re.search(pattern, name):
                return min(value, ceiling)
        if re.search(rules.KV_HEADS, name):
            partner = name.replace("key_value", "attention")
            queries = fields.get(partner) if partner != name else None
            return self._heads(partner, value) if value >= (queries or self.heads) else min(value, 2)
        if re.search(rules.HEAD_SIZES, name):
            return self._head_size(value)
        if re.search(rules.OTHER_HEADS, name):
            return self._heads(name, value)
        if re.search(rules.SIZES, name) and not re.search(rules.NOT_SIZES, name) and value > self.unit:
            scale = self.outer if self.outer and value == self.outer.width != self.width else self
            return scale.unit * min(max(round(rules.HEADS * value / scale.width), 1), 2 * rules.HEADS)
        return value

    def _heads(self, name: str, value: int) -> int:
        """Layers with a number of heads of their own still differ from the rest."""
        if name in rules.HEAD_COUNTS and value == self.heads:
            return rules.HEADS
        differs = value != self.heads and re.search(r"^swa_|_per_layer$|^num_attention_heads$", name)
        return 2 * rules.HEADS if differs else min(value, rules.HEADS)

    def _head_size(self, value: int) -> int:
        """A head that was not the width over the heads still is not, nor is one that differed from the usual."""
        usual = self.unit if self.head_size * self.heads == self.width else 2 * self.unit
        return usual if value == self.head_size else usual + self.unit

    def _rope(self, rope: Mapping[str, Any]) -> dict[str, Any]:
        small: dict[str, Any] = {
            name: self._rope(each) if isinstance(each, dict) else each for name, each in rope.items()
        }
        for name in rope.keys() & {rules.TRAINED_LENGTH, *rules.LENGTHS}:
            small[name] = self._field(name, rope[name], rope)
        if (trained := rope.get(rules.TRAINED_LENGTH)) and rope.get("factor") == self.length / trained:
            small["factor"] = min(self.length, rules.LENGTH) / small[rules.TRAINED_LENGTH]
        head_size = self._head_size(self.head_size)
        for name in rope.keys() & {"short_factor", "long_factor"}:  # one for each frequency
            count = max(1, len(rope[name]) * head_size // self.head_size)
            small[name] = [rope[name][index * len(rope[name]) // count] for index in range(count)]
        for name in [name for name in rope if name.endswith("rope_section") and rope[name]]:  # frequencies an axis
            rest = [max(1, each * head_size // self.head_size) for each in rope[name][1:]]
            small[name] = [sum(rope[name]) * head_size // self.head_size - sum(rest), *rest]
        return small

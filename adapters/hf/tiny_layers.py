"""The fewest layers of a config that still show each of its kinds of layer."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

from . import tiny_rules as rules

_MOST_KINDS = 4  # a list with more values than this is a schedule, such as a growing width


def with_few_layers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A subsequence of the layers, with every field that counts or names layers rewritten to match."""
    depth_name = next((name for name in rules.DEPTHS if type(fields.get(name)) is int), None)
    listed = (len(fields[name]) for name in rules.KIND_LISTS if fields.get(name))
    depth = next(listed, fields[depth_name] if depth_name else 0)
    if not depth:
        return dict(fields)
    roles = {name: role for name, value in fields.items() if (role := _role(name, value, depth))}
    if any(fields.get(name) for name in rules.KIND_LISTS):  # the list then overrides the period that made it
        roles = {name: role for name, role in roles.items() if role != "attention period"}
    kept = _kept_layers(fields, roles, depth)
    few = dict(fields) | {name: _renumbered(role, fields[name], kept, depth) for name, role in roles.items()}
    for name in roles:
        if type(few.get(offset := name.replace("period", "offset"))) is int and offset != name:
            few[offset] %= few[name]
    return few | {name: len(kept) for name in rules.DEPTHS if name == depth_name or fields.get(name) == depth}


def _role(name: str, value: Any, depth: int) -> str | None:
    for role, (kind, pattern) in rules.LAYER_FIELDS.items():
        if isinstance(value, kind) and not isinstance(value, bool) and re.search(pattern, name):
            return role
    is_listed = isinstance(value, list | tuple) or (isinstance(value, str) and name.endswith("pattern"))
    return "each" if is_listed and len(value) >= depth and _is_per_layer(name, len(value) - depth) else None


def _is_per_layer(name: str, extra: int) -> bool:
    """Some lists go on to the layers that predict further tokens."""
    return not re.search(rules.NOT_PER_LAYER, name) and (not extra or "layer" in name)


def _kind(role: str, value: Any, layer: int, depth: int) -> Hashable:
    """What one field says about one layer."""
    match role:
        case "each":
            return str(value[layer]) if len(set(map(str, value))) <= _MOST_KINDS else None
        case "members":
            return layer in value
        case "members from one":
            return layer + 1 in value
        case "sources":
            return value[layer] == layer
        case "overrides":
            return str({int(key): each for key, each in value.items()}.get(layer))
        case "first":
            return layer < value
        case "last":
            return layer >= depth - value
        case "last index":
            return layer <= value
    return None


def _kept_layers(fields: Mapping[str, Any], roles: Mapping[str, str], depth: int) -> list[int]:
    def values(*wanted: str) -> list[Any]:
        return [fields[name] for name, role in roles.items() if role in wanted]

    def fill(count: int, end: int) -> None:
        spare = [layer for layer in reversed(range(min(end, depth))) if layer not in kept]
        kept.update(spare[: max(count, 0)])

    kinds = [tuple(_kind(role, fields[name], layer, depth) for name, role in roles.items()) for layer in range(depth)]
    kept = {kinds.index(kind) for kind in kinds}
    if kinds[max(kept)] != kinds[-1] and any(fields.get(name) is not None for name in rules.ENDS_AS_IT_DID):
        kept.add(depth - 1)
    for name, kind in rules.SHARED_KINDS.items():
        kept.update([layer for layer, each in enumerate(fields.get(name) or ()) if each == kind][:2])
    kept.update(sources[layer] for sources in values("sources") for layer in list(kept))
    if values("block"):
        for end in (*sorted(values("first")), depth):
            fill(sum(layer < end for layer in kept) % 2, end)
    period = min(max(values("period", "attention period"), default=1), rules.PERIOD)
    cycle = max(map(len, values("cycle")), default=1)
    lead = len(kept) if period > 1 and len(kept) > 1 else 0  # a whole period follows the layers that are exceptions
    fill(max(2, cycle, lead + period) - len(kept), depth)
    return sorted(kept)


def _renumbered(role: str, value: Any, kept: list[int], depth: int) -> Any:
    match role:
        case "each":
            each = [value[layer] for layer in kept]
            return "".join(each) if isinstance(value, str) else type(value)(each)
        case "members":
            return type(value)(new for new, layer in enumerate(kept) if layer in value)
        case "members from one":
            return type(value)(new for new, layer in enumerate(kept, 1) if layer + 1 in value)
        case "sources":
            return [kept.index(value[layer]) for layer in kept]
        case "overrides":
            return {kept.index(int(layer)): each for layer, each in value.items() if int(layer) in kept}
        case "first":
            return sum(layer < value for layer in kept)
        case "last":
            return sum(layer >= depth - value for layer in kept)
        case "last index":
            return sum(layer <= value for layer in kept) - 1 if value >= 0 else value
        case "period" | "attention period":
            return min(value, rules.PERIOD)
        case "block":
            return min(value, 2)
    return value

"""Where a module keeps its past, whichever convention it follows, found by watching what a prefill changes."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from ..probing import sample

if TYPE_CHECKING:
    from .adapter import ModuleAdapter
    from .session import ModuleSession

Path = tuple[Any, ...]  # ("cache", ...), or ("module", its name, attribute, ...)
_DEEPEST = 8
_PAST = 2


@dataclass(frozen=True)
class CachePart:
    path: Path
    kind: Literal["tokens", "count", "keep"]  # an entry for each token; how many there are; which are not pads
    batch_axis: int = 0
    time_axis: int = 0
    preallocated: bool = False
    spare_rows: bool = False  # allocated for the largest batch

    @property
    def is_value(self) -> bool | None:
        """Rather than a key, if its name says."""
        words = re.findall("[a-z]+", " ".join(str(each).lower() for each in self.path[-2:]))
        keys, values = (any(re.fullmatch(pattern, word) for word in words) for pattern in ("k|keys?", "v|values?"))
        return values if keys != values else None

    def entries(self, held: Tensor, batch: int, length: int) -> Tensor:
        """As `[B, heads, positions, channels]`."""
        held = held.movedim((self.batch_axis, self.time_axis), (0, -2))
        held = held[:batch, ..., :length, :] if self.preallocated else held
        return held[:, None] if held.ndim == 3 else held.flatten(1, -3)

    def holding(self, entries: Tensor, like: Tensor) -> Tensor:
        """The inverse of `entries`."""
        like = like.movedim((self.batch_axis, self.time_axis), (0, -2))
        held = entries[:, 0] if like.ndim == 3 else entries.unflatten(1, like.shape[1:-2])
        if self.preallocated:
            spare = [0, 0, 0, like.shape[-2] - held.shape[-2], *[0, 0] * (held.ndim - 3), 0]
            held = nn.functional.pad(held, [*spare, len(like) - held.shape[0] if self.spare_rows else 0])
        return held.movedim((0, -2), (self.batch_axis, self.time_axis))


def leaves(session: "ModuleSession") -> dict[Path, Any]:
    """Every tensor and whole number in the cache and in the modules. The adapter must be running."""
    held = {
        name: {key: value for key, value in vars(module).items() if key not in ("_parameters", "_modules")}
        for name, module in session.adapter.module.named_modules()
    }
    return dict(_walk({"cache": session.cache, "module": held}, ()))


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_plain_object = hasattr(value, "__dict__") and not isinstance(value, nn.Module | type) and not callable(value)
    return vars(value) if is_plain_object else {}


def _walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Tensor | torch.SymInt) or type(value) is int:
        yield path, value
    elif len(path) < _DEEPEST:
        for key, child in _children(value).items():
            yield from _walk(child, (*path, key))


def _rebuilt(value: Any, new: Mapping[Path, Any]) -> Any:
    """A copy of the containers on these paths, with other leaves."""
    if () in new:
        return new[()]
    children = dict(_children(value))
    for key in {path[0] for path in new}:
        children[key] = _rebuilt(children[key], {path[1:]: leaf for path, leaf in new.items() if path[0] == key})
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(children.values())
    other = copy.copy(value)
    (other if isinstance(other, dict) else vars(other)).update(children)
    return other


@contextmanager
def continuing(session: "ModuleSession", new: Mapping[Path, Any]) -> Iterator["ModuleSession"]:
    """A session like this one, with other leaves. The modules get their attributes back afterwards."""
    other, modules = copy.copy(session), dict(session.adapter.module.named_modules())
    in_cache = {path[1:]: leaf for path, leaf in new.items() if path[0] == "cache"}
    other.cache = _rebuilt(session.cache, in_cache) if in_cache else copy.deepcopy(session.cache)
    saved = {name: dict(vars(module)) for name, module in modules.items()}
    try:
        for name, attributes in saved.items():
            own = {path[2:]: leaf for path, leaf in new.items() if path[:2] == ("module", name)}
            vars(modules[name]).update(_rebuilt(attributes | {"_buffers": dict(attributes["_buffers"])}, own))
        yield other
    finally:
        for name, attributes in saved.items():
            vars(modules[name]).update(attributes)


def prefilled(adapter: "ModuleAdapter", batch: int, length: int, *, other_tokens: bool = False) -> "ModuleSession":
    x, memory = sample(adapter, batch, length)
    session = adapter.session_type(adapter.fresh(), batch, memory)
    if length:
        session.step(sample(adapter, batch, 2 * length)[0][:, length:] if other_tokens else x)
    return session


def find_parts(adapter: "ModuleAdapter") -> list[CachePart]:
    batch = min(2, adapter.traits.limits.batch or 2)

    def after(batch: int, length: int, other_tokens: bool = False) -> dict[Path, Any]:
        session = prefilled(adapter, batch, length, other_tokens=other_tokens)
        with session.adapter.running():
            return leaves(session)

    usual, longer, changed, alone = (
        after(batch, _PAST),
        after(batch, _PAST + 1),
        after(batch, _PAST, True),
        after(1, _PAST),
    )
    parts, seen = [], set()
    for path, leaf in usual.items():
        if not all(path in each for each in (longer, changed, alone)) or (
            isinstance(leaf, Tensor) and id(leaf) in seen
        ):
            continue
        if part := _part(path, leaf, longer[path], changed[path], alone[path]):
            parts.append(part)
            seen.add(id(leaf))
    if not any(part.kind == "tokens" for part in parts):
        raise Unsupported("No tensor of the cache has an entry for each token.")
    return parts


def _part(path: Path, usual: Any, longer: Any, changed: Any, alone: Any) -> CachePart | None:
    if not isinstance(usual, Tensor) or not usual.is_floating_point():
        usual, longer = torch.as_tensor(usual), torch.as_tensor(longer)
        if usual.numel() and usual.shape == longer.shape and (usual == _PAST).all() and (longer == _PAST + 1).all():
            return CachePart(path, "count")
        return (
            CachePart(path, "keep")
            if usual.shape[1:] == (_PAST,) and usual.shape != longer.shape and usual.all()
            else None
        )
    if usual.shape != changed.shape or not (moved := (usual != changed) & ~(usual.isnan() & changed.isnan())).any():
        return None
    axes = range(usual.ndim)
    growing = [axis for axis in axes if longer.shape[axis] == usual.shape[axis] + 1]
    written = []
    if longer.shape == usual.shape:
        written = [
            axis for axis in axes if (_extent(moved, axis), _extent(usual != longer, axis)) == (_PAST, _PAST + 1)
        ]
    batch_axis = next((axis for axis in axes if alone.shape[axis] != usual.shape[axis]), 0)
    time_axes = [axis for axis in growing or written if axis != batch_axis]
    if not time_axes or usual.ndim < 3:
        name = ".".join(map(str, path[1:]))
        raise Unsupported(f"The cache holds a state that does not grow with the tokens ({name}).")
    return CachePart(path, "tokens", batch_axis, time_axes[0], not growing, not growing and alone.shape == usual.shape)


def _extent(marks: Tensor, axis: int) -> int:
    """How far along the axis the marks reach."""
    return int(marks.movedim(axis, 0).flatten(1).any(1).nonzero().max()) + 1 if marks.any() and marks.ndim > 1 else 0

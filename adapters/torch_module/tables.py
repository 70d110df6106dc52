"""The length limits that tables state, found by watching which tensors are indexed by position."""

from collections import defaultdict
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..probing import raised_by, sample
from .precision import OperatorMode
from .probes import output_of

if TYPE_CHECKING:
    from .adapter import ModuleAdapter

_SHORT, _LONG = 3, 5
Axis = tuple[torch.Size, int]  # the shape of the indexed tensor, and the dimension
IndexRange = tuple[int, int]  # the lowest and the highest index


class _IndexRecorder(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.ranges: dict[Axis, set[IndexRange]] = defaultdict(set)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name = func(*args, **kwargs), func.overloadpacket.__name__.strip("_")
        if name == "slice":
            dim = args[1] if len(args) > 1 else 0
            start, end = [*args[2:], None, None][:2]
            self._record(args[0], dim, range(args[0].shape[dim])[start:end])
        elif name in ("select", "index_select", "gather", "index_copy"):
            self._record(args[0], args[1], args[2])
        elif name == "embedding":
            self._record(args[0], 0, args[1])
        elif name in ("index", "index_put"):
            for dim, indices in enumerate(args[1]):
                if indices is not None and indices.dtype != torch.bool:
                    self._record(args[0], dim, indices)
        return result

    def _record(self, table: Tensor, dim: int, indices: Tensor | range | int) -> None:
        if isinstance(indices, range):
            values = [*indices[:1], *indices[-1:]]
        else:
            values = indices.flatten().tolist() if isinstance(indices, Tensor) else [indices]
        if values and table.ndim:
            self.ranges[table.shape, dim % table.ndim].add((min(values), max(values)))


def find_table_limits(adapter: "ModuleAdapter") -> set[int]:
    """For each tensor of a fixed shape whose indices move with the length, the length at which they reach its end."""
    short, long = (_record_indices(adapter, length) for length in (_SHORT, _LONG))
    limits = set()
    for axis in short.keys() & long.keys():
        shape, dim = axis
        for (short_low, short_high), (low, high) in product(short[axis], long[axis] - short[axis]):
            if high - short_high == _LONG - _SHORT:
                limits.add(_LONG + shape[dim] - 1 - high)
            if short_low - low == _LONG - _SHORT:
                limits.add(_LONG + low % shape[dim])
    return limits


def _record_indices(adapter: "ModuleAdapter", length: int) -> dict[Axis, set[IndexRange]]:
    # One token, repeated, so that lookups by token do not move with the length.
    token, memory = sample(adapter, 1, 1)
    x = token.repeat_interleave(length, 1)

    def decode(session: Any) -> None:
        for chunk in x.split([length - 1, 1], 1):
            session.step(chunk)

    with _IndexRecorder() as recorder:
        raised_by(partial(output_of, adapter, x, None, memory))
        if adapter.convention.has_cache and not adapter.undrivable:
            raised_by(lambda: decode(adapter.session_type(adapter.fresh(), 1, memory)))
        for interface in adapter.step_interfaces:
            raised_by(lambda: decode(interface.start_decoding(adapter.fresh(), 1, memory)))  # noqa: B023
    return recorder.ranges

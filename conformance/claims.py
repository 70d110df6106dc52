"""What a law asserts. The judge decides whether it holds, so no law contains a tolerance."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .adapters import Site
from .causes import Explanation

THRESHOLD = 6.0  # error over floor, for every law
_AT_ONCE = 2**17  # values, about what a core's cache holds


class Floor(NamedTuple):
    """How far rounding alone moves each position, as an RMS `[B, T]`."""

    size: Tensor
    source: str
    self_measured: bool = False  # on the subject, which must not excuse itself
    derived: bool = False  # from a formula's sensitivity to rounding, and not from one run's luck


def rms(x: Tensor) -> Tensor:
    """Over the last axis."""
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32)) / x.shape[-1] ** 0.5


def distance(a: Tensor, b: Tensor) -> Tensor:
    common = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    if a.numel() <= _AT_ONCE or a.shape != b.shape or a.ndim < 2:
        return rms(a.to(common) - b.to(common))
    # A few positions at a time, so that the difference of all logits is never held.
    if a.ndim > 2:
        return torch.stack(list(map(distance, a, b)))
    pairs = zip(*(each.split(max(1, _AT_ONCE // a.shape[-1])) for each in (a, b)), strict=True)
    return torch.cat([rms(x.to(common) - y.to(common)) for x, y in pairs])


def taken(values: Tensor, index: Any) -> Tensor:
    """`values[index]`, but with no copy where a mask `[B, T]` or a list of positions leaves nothing out."""
    if values.numel() > _AT_ONCE:
        if isinstance(index, Tensor) and index.dtype == torch.bool and index.all():
            return values.flatten(0, index.ndim - 1)
        is_by_position = isinstance(index, tuple) and len(index) == 2 and isinstance(index[1], Tensor)
        if is_by_position and isinstance(index[0], slice) and index[1].tolist() == list(range(values.shape[1])):
            return values[index[0]]
    return values[index]


@lru_cache(maxsize=256)
def _places(*grid: int) -> Tensor:
    return torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), -1)


@dataclass(frozen=True)
class Output:
    """Values `[B, T, ...]`, and a way to measure their floor if a claim turns out to need it."""

    values: Tensor
    floor: Callable[[], Floor]
    places: Tensor  # [B, T, 2]: the row and position that each value had before any indexing
    banned: Tensor | None = None  # True where a value is 0 in place of a banned token's logit

    @classmethod
    def of(cls, values: Tensor, floor: Callable[[], Floor]) -> "Output":
        return cls(values, cache(floor), _places(*values.shape[:2]))

    def __getitem__(self, index: Any) -> "Output":
        """Select rows and positions, as in a tensor."""
        values, places = taken(self.values, index), self.places[index]
        banned = None if self.banned is None else self.banned[index]
        return Output(values, lambda: self.floor()._replace(size=self.floor().size[index]), places, banned)

    @property
    def scores(self) -> Tensor:
        """The values, with -inf for banned tokens."""
        return self.values if self.banned is None else self.values.masked_fill(self.banned, -torch.inf)


@dataclass(frozen=True)
class Close:
    """Equal up to rounding, where the order of arithmetic may differ."""

    observed: Output | Tensor
    expected: Output
    what: str = ""
    site: Site | None = None
    explain: Callable[[], Explanation | None] = field(default=lambda: None)  # asked only if the claim is false


class Identical(Close):
    """Equal bit for bit: the shapes and the call path are the same, and only what must not matter has changed."""


@dataclass(frozen=True)
class Agrees:
    """A quantised decoder gives what its source does, as nearly as its bit width allows."""

    observed: Tensor
    truth: Tensor
    explained: float  # the mean divergence that quantising alone causes
    logits: bool
    what: str = ""


@dataclass(frozen=True)
class Moves:
    """Different at every position."""

    after: Tensor
    before: Tensor
    otherwise: str
    site: Site | None = None


@dataclass(frozen=True)
class Witness:
    """The change had an effect where it may. A law whose witnesses never move could not have failed."""

    after: Tensor
    before: Tensor


@dataclass(frozen=True)
class Holds:
    fact: bool
    otherwise: str
    site: Site | None = None
    explanation: Explanation | None = None


class Finite(Holds):
    """The fact is that some values are finite, which tells the diagnosis where to look."""


Claim = Close | Agrees | Moves | Witness | Holds

"""Finding which values two sets of tensors share, whatever their names, layouts and precisions.

A line is a row or a column. Its first signs survive any rounding, so they look it up, and its values then confirm it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

Weights = Mapping[str, Tensor]
LEAST = 4  # values in a line or a tensor; fewer would match by chance
_SIGNS, _RETRIES, _SAMPLE, _AT_ONCE = 40, 16, 32, 2**20
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)
_ALIKE_WITH_SIGNS, _ALIKE = 0.7, 0.98  # cosines


@dataclass(frozen=True, eq=False)
class Lines:
    """Some of a tensor's lines along one axis."""

    axis: int
    indices: Tensor


class _Change(NamedTuple):
    """The fields of a `Link` whose values differ."""

    change: str
    is_scaled: bool = False


@dataclass(frozen=True, eq=False)
class Link:
    """Values that one tensor of each side holds. With no lines, the smaller one's all stand in the larger."""

    ours: str
    theirs: str
    our_lines: Lines | None = None
    their_lines: Lines | None = None
    rounded: torch.dtype | None = None  # ours are theirs, rounded to the nearest of this
    change: str | None = None  # how they differ, if by more than that
    is_scaled: bool = False  # the change is one constant factor

    @property
    def is_faithful(self) -> bool:
        """A copy, up to rounding and one factor."""
        return self.change is None or self.is_scaled

    @property
    def transposed(self) -> bool:
        ours, theirs = self.our_lines, self.their_lines
        return bool(ours and theirs and (ours.axis == -1) != (theirs.axis == -1))

    @property
    def permuted(self) -> bool:
        return self.their_lines is not None and bool((self.their_lines.indices.diff() < 0).any())


class _Axis:
    """All of a tensor's lines along one axis."""

    def __init__(self, name: str, tensor: Tensor, axis: int) -> None:
        self.name, self.tensor, self.axis = name, tensor, axis
        length = tensor.shape[axis]
        signs = tensor.narrow(axis, 0, min(length, _SIGNS)).movedim(axis, -1).signbit().cpu()
        self.keys = (signs.long() << torch.arange(signs.shape[-1])).sum(-1).flatten() + (length % 2**22 << _SIGNS)
        self.start = tensor[:LEAST].tolist() if tensor.ndim == 1 else None

    @cached_property
    def sorted(self) -> tuple[Tensor, Tensor]:
        keys, order = self.keys.sort(stable=True)
        return keys, order

    @cached_property
    def distinct(self) -> Tensor:
        return self.sorted[0].unique_consecutive()

    def __getitem__(self, indices: Tensor) -> Tensor:
        lines = self.tensor.movedim(self.axis, -1)
        if lines.ndim > 2:
            return lines[torch.unravel_index(indices, lines.shape[:-1])].cpu()
        lines, first = lines.view(1, -1) if lines.ndim == 1 else lines, int(indices[0])
        return (lines[first : first + len(indices)] if (indices.diff() == 1).all() else lines[indices]).cpu()


def _axes(name: str, tensor: Tensor) -> Iterator[_Axis]:
    return (_Axis(name, tensor, axis) for axis in range(-1, -tensor.ndim - 1, -1) if tensor.shape[axis] >= LEAST)


def line_links(ours: Weights, theirs: Weights) -> Iterator[Link]:
    pool = [axis for name, tensor in theirs.items() for axis in _axes(name, tensor)]
    if not pool:
        return
    keys, order = torch.cat([axis.distinct for axis in pool]).sort()
    owners = torch.arange(len(pool)).repeat_interleave(torch.tensor([len(axis.distinct) for axis in pool]))[order]
    for name, tensor in ours.items():
        linked: set[str] = set()  # a few wrong rows change every column, which must not count as a second link
        for axis in _axes(name, tensor):
            known = set(linked)
            first, counts = _ranges(keys, axis.distinct)
            hits = (first - counts.cumsum(0) + counts).repeat_interleave(counts) + torch.arange(int(counts.sum()))
            found = torch.zeros(len(axis.keys), dtype=torch.bool)
            for owner, count in zip(*(each.tolist() for each in owners[hits].unique(return_counts=True)), strict=True):
                other = pool[owner]
                is_likely = 8 * count >= min(len(axis.distinct), len(other.distinct)) and _start_alike(axis, other)
                link = _link(axis, other) if is_likely else None
                if link and link.our_lines and not (link.change and link.theirs in known):
                    linked.add(link.theirs)
                    found[link.our_lines.indices] = True
                    yield link
            if found.all():
                break


def _ranges(ordered: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Where each wanted value first stands, and how often."""
    first = torch.searchsorted(ordered, wanted)
    return first, torch.searchsorted(ordered, wanted, right=True) - first


def _start_alike(ours: _Axis, theirs: _Axis) -> bool:
    """All gains have the same signs."""
    pairs = zip(ours.start or (), theirs.start or (), strict=False)
    return all(math.isclose(a, b, rel_tol=2**-3, abs_tol=1e-6) for a, b in pairs)


def _link(ours: _Axis, theirs: _Axis) -> Link | None:
    first, counts = _ranges(theirs.sorted[0], ours.keys)
    # Lines that share a key are most likely in the same order on both sides.
    keys, order = ours.sorted
    ranks = torch.empty_like(order).scatter(0, order, torch.arange(len(keys)) - torch.searchsorted(keys, keys))
    # A line may be repeated, as a shared head is. But one line of zeros is no partner for a matrix of them.
    is_spare = (ranks >= counts) & (ours.keys % 2**_SIGNS == 0) & (ours.tensor.shape[ours.axis] >= _SAMPLE)
    if not len(hit := ((counts > 0) & ~is_spare).nonzero()[:, 0]):
        return None
    first, counts, ranks = first[hit], counts[hit], ranks[hit]
    partners = theirs.sorted[1][first + ranks % counts]
    sample = slice(None, None, max(1, len(hit) // _SAMPLE))
    a, b = ours[hit[sample]], theirs[partners[sample]]
    rounded = max((None, *_PRECISIONS[1:]), key=lambda dtype: int(_equal(a, b, dtype).sum()))
    if _equal(a, b, rounded).double().mean() < 0.25:
        is_telling = len(hit) >= LEAST and 2 * len(hit) > min(len(ours.keys), len(theirs.keys))
        change = _change(a, b, _ALIKE_WITH_SIGNS if a.signbit().any() else _ALIKE) if is_telling else None
        lines = Lines(ours.axis, hit), Lines(theirs.axis, partners)
        return Link(ours.name, theirs.name, *lines, **change._asdict()) if change else None

    def equal(which: Tensor) -> Tensor:
        parts = which.split(max(1, _AT_ONCE // a.shape[-1]))
        return torch.cat([_equal(ours[hit[part]], theirs[partners[part]], rounded) for part in parts])

    held = equal(torch.arange(len(hit)))
    for shift in range(1, _RETRIES):
        if not len(again := (~held & (counts > shift)).nonzero()[:, 0]):
            break
        partners[again] = theirs.sorted[1][first[again] + (ranks[again] + shift) % counts[again]]
        held[again] = equal(again)
    return Link(ours.name, theirs.name, Lines(ours.axis, hit[held]), Lines(theirs.axis, partners[held]), rounded)


def is_rounded_to(link: Link, source: Tensor, dtype: torch.dtype) -> bool:
    """Whether the port's linked values equal those of the `source` tensor after rounding to `dtype`."""
    if link.rounded == dtype:
        return True
    if lines := link.their_lines:
        source = source.movedim(lines.axis, -1).reshape(-1, source.shape[lines.axis])[lines.indices]
    return bool(_equal(source.to(link.rounded or source.dtype), source, dtype).all())


def _equal(ours: Tensor, theirs: Tensor, rounded: torch.dtype | None) -> Tensor:
    return (ours.float() == (theirs.to(rounded) if rounded else theirs).float()).all(-1)


def _change(ours: Tensor, theirs: Tensor, least_cosine: float) -> _Change | None:
    """How values that are clearly related differ."""
    ours, theirs = ours.double().flatten(), theirs.double().flatten()
    if not ours @ theirs > least_cosine * ours.norm() * theirs.norm():
        return None
    scale, error = float(ours @ theirs / (theirs @ theirs)), float((ours - theirs).norm() / theirs.norm())
    is_scaled = (ours - scale * theirs).norm() < error * theirs.norm() / 4
    if is_scaled:
        return _Change(f"{scale:.4g} times the source's", is_scaled=True)
    return _Change(f"off by {error:.2g} of its size")


def whole_links(ours: Weights, theirs: Weights) -> Iterator[Link]:
    """For what has no lines in common: vectors that are fused or permuted, and matrices that are scrambled."""
    by_size: defaultdict[int | None, tuple[list[_Whole], list[_Whole]]] = defaultdict(lambda: ([], []))
    for side, weights in enumerate((ours, theirs)):
        for name, tensor in weights.items():
            by_size[tensor.numel() if tensor.ndim > 1 else None][side].append(_Whole(name, tensor))
    for sides in by_size.values():
        yield from filter(None, (a.link(b) for a, b in product(*sides)))


class _Whole:
    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor

    @cached_property
    def ends(self) -> list[float]:
        return [float(each) for each in self.tensor.aminmax()]

    @cached_property
    def sorted(self) -> Tensor:
        return self.tensor.flatten().float().sort().values.cpu()

    def link(self, theirs: "_Whole") -> Link | None:
        a, b = self.tensor, theirs.tensor
        inner, outer = (self.ends, theirs.ends) if a.numel() < b.numel() else (theirs.ends, self.ends)
        slack = 2**-7 * max(map(abs, inner))
        if a.numel() == b.numel():
            may_hold = all(abs(x - y) <= slack for x, y in zip(inner, outer, strict=True))
        else:
            may_hold = outer[0] - slack <= inner[0] and inner[1] <= outer[1] + slack
        for rounded in (None, *_PRECISIONS[1:3]) if may_hold else ():
            if _holds(*sorted((self.sorted, theirs.sorted.to(rounded).float()), key=len)):
                return Link(self.name, theirs.name, rounded=rounded)
        change = self._vector_change(b) if a.ndim == 1 else self._matrix_change(b)
        return Link(self.name, theirs.name, **change._asdict()) if change else None

    def _vector_change(self, theirs: Tensor) -> _Change | None:
        if self.tensor.shape != theirs.shape or theirs.min() == theirs.max():
            return None
        ours, theirs = self.tensor.double().cpu(), theirs.double().cpu()
        offset = round(float((ours - theirs).mean()))
        if abs(offset) == 1 and torch.allclose(ours, theirs + offset, 2**-7, 2**-7):
            return _Change(f"the source's {'plus' if offset > 0 else 'minus'} 1")
        return _change(ours, theirs, _ALIKE) if _change(ours - ours.mean(), theirs - theirs.mean(), _ALIKE) else None

    def _matrix_change(self, theirs: Tensor) -> _Change | None:
        """Quantising loses the signs of what it rounds to zero."""
        corner = (slice(_SAMPLE),) * theirs.ndim
        layouts = [each for each in (theirs, theirs.mT) if each.shape == self.tensor.shape]
        changes = (_change(self.tensor[corner].cpu(), each[corner].cpu(), _ALIKE) for each in layouts)
        return next(filter(None, changes), None)


def _holds(small: Tensor, large: Tensor) -> bool:
    """Whether every value of one sorted tensor stands as often in the other."""
    if len(small) == len(large):
        return torch.equal(small, large)
    values, counts = small.unique_consecutive(return_counts=True)
    return bool((_ranges(large, values)[1] >= counts).all())

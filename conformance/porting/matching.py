"""Two decoders' weights, matched by value."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from ..adapters import Adapter, Site, Unsupported
from ..adapters.sites import EMBEDDING
from .links import LEAST, Link, Weights, is_rounded_to, line_links, whole_links

_LISTED = 12


def slot(name: str) -> str:
    """What a tensor's name has in common with its likes in other layers and experts."""
    return re.sub(r"(?<![a-zA-Z\d])\d+(?![a-zA-Z\d])", "*", name)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    if len(names) <= _LISTED:
        return ", ".join(names)
    counts = Counter(map(slot, names))
    shown = (name if counts[slot(name)] < 4 else f"{slot(name)} ({counts[slot(name)]} of them)" for name in names)
    return ", ".join(dict.fromkeys(shown))


class Side:
    """One decoder's tensors, and how much of each the other holds."""

    def __init__(self, adapter: Adapter) -> None:
        parameters, constants = adapter.named_weights()
        self.weights = _comparable(parameters)
        self.tensors = _comparable(constants) | self.weights  # some decoders keep weights as buffers
        self.links: defaultdict[str, list[Link]] = defaultdict(list)
        self._lines: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
        self._values: Counter[str] = Counter()
        self.sites: dict[str, Site] = {}
        self.idle: frozenset[str] = frozenset()
        with suppress(Unsupported):
            structure = adapter.structure()
            self.sites, self.idle = structure.sites_of_weights, structure.idle_weights
            if self.sites and not any(block.opaque for block in structure.blocks):
                # What is left is a table of positions.
                self.sites |= dict.fromkeys(set(self.matrices) - self.sites.keys() - self.idle, EMBEDDING)

    def hold(self, name: str, link: Link, *, is_ours: bool, partner: Tensor) -> None:
        self.links[name].append(link)
        tensor, lines = self.tensors[name], link.our_lines if is_ours else link.their_lines
        if lines:
            none = torch.zeros(tensor.numel() // tensor.shape[lines.axis], dtype=torch.bool)
            self._lines[name].setdefault(lines.axis, none)[lines.indices] = True
        else:
            self._values[name] += partner.numel()

    def lacking(self, name: str) -> int:
        """How many of its values have no partner."""
        tensor = self.tensors[name]
        in_lines = max((int(held.sum()) * tensor.shape[axis] for axis, held in self._lines[name].items()), default=0)
        return max(0, tensor.numel() - in_lines - self._values[name])

    @property
    def unmatched(self) -> list[str]:
        return [name for name in self.weights if self.lacking(name)]

    @property
    def matrices(self) -> list[str]:
        return [name for name, each in self.weights.items() if each.ndim > 1]

    @property
    def changed(self) -> list[str]:
        return [name for name in self.weights if any(link.change for link in self.links[name])]

    def describe(self, name: str) -> str:
        """Its name, and which part has no partner if some has."""
        if not (by_axis := self._lines[name]):
            return f"part of {name}" if self.links[name] else name
        axis = max(by_axis, key=lambda axis: float(by_axis[axis].double().mean()))
        lost = (~by_axis[axis]).nonzero()[:, 0].tolist()
        word = "row" if axis == -1 else "column"
        if len(lost) == 1:
            return f"{name} ({word} {lost[0]})"
        count = "" if len(lost) == lost[-1] - lost[0] + 1 else f"{len(lost)} of "
        return f"{name} ({count}{word}s {lost[0]} to {lost[-1]})"

    def is_exact(self, name: str) -> bool:
        """Whether at least half of it is held by the other, up to rounding."""
        return (
            any(not link.change for link in self.links[name]) and 2 * self.lacking(name) <= self.tensors[name].numel()
        )

    @cached_property
    def usual_slots(self) -> set[str]:
        """Those that are copied somewhere. Any other may be stored in another form by design."""
        return {slot(name) for name in self.weights if self.is_exact(name)}

    def at(self, site: Site) -> list[str]:
        """The weights of a block, a sublayer, the embedding or the head. The site may be the other decoder's."""
        return [name for name in self.weights if name in self.sites and self.sites[name].lies_in(site)]


def _comparable(tensors: Weights) -> dict[str, Tensor]:
    """A tied weight stands once."""
    first = {id(each): name for name, each in reversed(list(tensors.items()))}
    return {
        name: each.detach().squeeze()
        for name, each in tensors.items()
        if first[id(each)] == name and each.is_floating_point() and each.itemsize > 1 and each.numel() >= LEAST
    }


class WeightMatch:
    def __init__(self, port: Adapter, source: Adapter) -> None:
        self.ours, self.theirs = Side(port), Side(source)
        self.links: list[Link] = []
        self._add(line_links(self.ours.tensors, self.theirs.tensors))
        rest = [
            {name: side.weights[name] for name in side.unmatched if not side.links[name]}
            for side in (self.ours, self.theirs)
        ]
        self._add(whole_links(*rest))

    def _add(self, links: Iterable[Link]) -> None:
        for link in links:
            self.links.append(link)
            self.ours.hold(link.ours, link, is_ours=True, partner=self.theirs.tensors[link.theirs])
            self.theirs.hold(link.theirs, link, is_ours=False, partner=self.ours.tensors[link.ours])

    @property
    def is_related(self) -> bool:
        """Untrained gains and biases are the same in any two decoders, so only matrices count."""
        return any(self.theirs.links[name] for name in self.theirs.matrices)

    @cached_property
    def roundings(self) -> dict[str, torch.dtype]:
        """The source's weights that the port holds only in a lower precision."""
        return {name: dtype for name in self.theirs.weights if (dtype := self._find_rounding(name))}

    def _find_rounding(self, name: str) -> torch.dtype | None:
        """An exact link does not rule out rounding: a padding row of zeros equals a zero bias in every dtype."""
        weight, copies = self.theirs.weights[name], [link for link in self.theirs.links[name] if not link.change]
        dtypes = dict.fromkeys(link.rounded for link in copies if link.rounded)
        return next((dtype for dtype in dtypes if all(is_rounded_to(link, weight, dtype) for link in copies)), None)

    @property
    def is_copied(self) -> bool:
        """Whether the port holds all the source's weights, as `roundings` leaves them, and none derived from them."""
        ours, theirs = self.ours, self.theirs
        is_whole = all(name in theirs.idle or not theirs.lacking(name) for name in theirs.weights)
        # A tied weight that the port stores twice, in two dtypes, has no single rounding.
        rounded_names = {link.theirs for link in self.links if link.rounded and link.theirs in theirs.weights}
        if not is_whole or rounded_names - self.roundings.keys():
            return False
        return not ours.changed and all(name in ours.idle or ours.links[name] for name in ours.weights)

    def notes(self) -> list[str]:
        ours, theirs = self.ours, self.theirs
        matrices = [link for link in self.links if link.ours in ours.weights and ours.weights[link.ours].ndim > 1]
        ways = {
            "transposed": {link.ours for link in matrices if link.transposed},
            "fused": {link.ours for link in matrices if self._is_part(link, of_ours=True)},
            "split": {link.ours for link in matrices if self._is_part(link, of_ours=False)},
            "permuted": {link.ours for link in matrices if link.permuted or not (link.our_lines or link.change)},
            "changed in value": set(ours.changed),
        }
        for link in self.links:
            if link.rounded and link.ours in ours.weights:
                ways.setdefault(f"rounded to {str(link.rounded).removeprefix('torch.')}", set()).add(link.ours)
        how = ", ".join(f"{len(names)} {way}" for way, names in ways.items() if names)
        count = sum(bool(ours.links[name]) for name in ours.weights)
        notes = [
            f"By value, {count} of its {len(ours.weights)} tensors have a partner in the source"
            + f": {how}" * bool(how)
            + "."
        ]
        for side, whose in (
            (ours, "Its tensors with no partner in the source"),
            (theirs, "The source's tensors with no partner"),
        ):
            if side.unmatched:
                notes.append(f"{whose}: {listed(map(side.describe, side.unmatched))}.")
        return notes

    def _is_part(self, link: Link, *, of_ours: bool) -> bool:
        """Whether that side's tensor also holds something else of the other's."""
        side, name = (self.ours, link.ours) if of_ours else (self.theirs, link.theirs)
        sizes = self.ours.tensors[link.ours].numel(), self.theirs.tensors[link.theirs].numel()
        others = {each.theirs if of_ours else each.ours for each in side.links[name]}
        tensors = (self.theirs if of_ours else self.ours).tensors
        return sum(tensors[each].ndim > 1 for each in others) > 1 and sizes[not of_ours] > sizes[of_ours]

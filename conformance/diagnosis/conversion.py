"""Causes that show in how the weights of a port's wrong stage match its source's."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..adapters import Site
from ..adapters.sites import EMBEDDING, HEAD
from ..causes import Cause, Explanation
from ..porting.links import Link
from ..porting.matching import WeightMatch, listed, slot


class _Origin(NamedTuple):
    """Where some lines of a port's tensor come from, in terms that every layer shares."""

    name: str
    first: int
    transposed: bool
    order: tuple[int, ...]
    is_changed: bool


def _in_any_layer(name: str) -> str:
    return re.sub(r"\d+", "*", name, count=1)


class Conversion:
    def __init__(self, match: WeightMatch, site: Site, right: Sequence[Site], head_size: int | None) -> None:
        """`right` are the stages that equal the source's."""
        self.match, self.site, self.head_size = match, site, head_size
        self.right = [each for each in right if each.kind == site.kind]
        self.links = self._links_at(site)
        self.spare = [name for name in match.ours.at(site) if match.ours.lacking(name)]

    def _links_at(self, site: Site) -> dict[tuple[str, int], Link]:
        """By the port's tensor and its first line. Equal tensors, such as untrained gains, are one another's too."""
        theirs = self.match.theirs
        found: dict[tuple[str, int], Link] = {}
        for link in (link for name in theirs.at(site) for link in theirs.links[name] if not self._is_constant(link)):
            first = int(link.our_lines.indices[0]) if link.our_lines else -1
            found.setdefault((_in_any_layer(link.ours), first), link)
        return found

    def _is_constant(self, link: Link) -> bool:
        pair = self.match.ours.tensors[link.ours], self.match.theirs.tensors[link.theirs]
        return any(each.ndim == 1 and bool(each.min() == each.max()) for each in pair)

    def beside_other_layers(self) -> Explanation | None:
        """What is done in another way here than where it is right."""
        return self._misplaced() or self._lost(is_usual=True) or next(self._unusual(), None)

    def certain(self) -> Explanation | None:
        return self._misplaced() or self._lost(is_usual=True) or self._odd_transpose()

    def alone(self) -> Explanation | None:
        """Where every layer is wrong. These could be by design, so they come after the signatures."""
        return self._lost(is_usual=False) or self._odd_transpose() or self._odd_order()

    def _misplaced(self) -> Explanation | None:
        ours, theirs = self.match.ours, self.match.theirs
        for name in ours.at(self.site) if self.site.layer is not None else ():
            links = [link for link in ours.links[name] if link.theirs in theirs.sites and not self._is_constant(link)]
            homes = {link: theirs.sites[link.theirs].lies_in(self.site) for link in links}
            own = {link.our_lines and int(link.our_lines.indices[0]) for link in links if homes[link]}
            for link in links:
                is_copy = not link.change and theirs.sites[link.theirs].layer is not None
                if is_copy and (link.our_lines and int(link.our_lines.indices[0])) not in own:
                    return Explanation(Cause.SWAPPED, f"{name} holds the source's {link.theirs}")
        return None

    def _lost(self, *, is_usual: bool) -> Explanation | None:
        ours, theirs = self.match.ours, self.match.theirs
        harmless = {slot(name) for site in self.right for name in theirs.at(site) if theirs.lacking(name)}
        spare = self.spare
        lost = [
            name
            for name in theirs.at(self.site)
            if theirs.lacking(name) and slot(name) not in harmless and (slot(name) in theirs.usual_slots) == is_usual
            if spare or self.site.layer is not None or not theirs.links[name]  # a table may just be shorter
        ]
        if not lost or not (is_usual or (self.match.is_related and not any(e.change for e in self.links.values()))):
            return None
        into = f"; {listed(map(ours.describe, spare))} has no partner there" if spare else ""
        return Explanation(Cause.NOT_LOADED, f"the source's {listed(map(theirs.describe, lost))}{into}")

    def _unusual(self) -> Iterator[Explanation]:
        others = [{key: _origin(link) for key, link in self._links_at(site).items()} for site in self.right]
        counts = Counter(pair for each in others for pair in each.items())
        usual = {key: origin for (key, origin), count in counts.items() if 2 * count > len(others)}
        odd = {link: usual[key] for key, link in self.links.items() if usual.get(key, _origin(link)) != _origin(link)}
        if swapped := [link for link, origin in odd.items() if origin[:2] != _origin(link)[:2]]:
            detail = "the source's " + " and ".join(dict.fromkeys(link.theirs for link in swapped))
            yield Explanation(Cause.GATE_SWAPPED if self._are_gate_and_up(swapped) else Cause.SWAPPED, detail)
        for link, origin in odd.items():
            if link.transposed != origin.transposed:
                yield Explanation(Cause.TRANSPOSED, _copy_of(link))
            elif link.change and not origin.is_changed:
                yield Explanation(Cause.WEIGHT_CHANGED, f"{link.ours} is {link.change}")
            elif len(odd) == 1 or len(others) > 1:  # each layer may have an order of its own
                yield Explanation(Cause.ROWS_PERMUTED, _copy_of(link))
        for (name, first), link in self.links.items():
            if first < 0 and not link.change and others and (name, first) not in others[0]:
                is_vector = self.match.ours.tensors[link.ours].ndim == 1
                yield Explanation(Cause.ROWS_PERMUTED if is_vector else Cause.SCRAMBLED, _copy_of(link))

    def _are_gate_and_up(self, swapped: list[Link]) -> bool:
        theirs = self.match.theirs
        matrices = [name for name in theirs.at(self.site) if theirs.weights[name].ndim > 1]
        return (
            self.site.kind == "feed-forward" and len(matrices) == 3 and {e.theirs for e in swapped} >= {*matrices[:2]}
        )

    def _matrices(self) -> list[Link]:
        return [link for link in self.links.values() if self.match.theirs.tensors[link.theirs].ndim == 2]

    def _odd_transpose(self) -> Explanation | None:
        links = self._matrices()
        ways = Counter(link.transposed for link in links)
        for link in links if len(links) > 2 else ():
            if not (link.their_lines or link.change):
                return (
                    Explanation(Cause.SCRAMBLED, _copy_of(link)) if sum(not e.their_lines for e in links) == 1 else None
                )
            if ways[link.transposed] == 1 and len(set(self.match.theirs.tensors[link.theirs].shape)) == 1:
                return Explanation(Cause.TRANSPOSED, _copy_of(link))
        return None

    def _odd_order(self) -> Explanation | None:
        """A harmless permutation is undone by another matrix, which then has the same one."""
        links = self._matrices()
        if len({link.theirs for link in links}) < 3 + (self.site.kind != "feed-forward"):
            return None  # the source's own are fused, so one matrix may undo itself
        patterns = {link: self._pattern(link) for link in links if link.permuted}
        counts = Counter(patterns.values())
        odd = [link for link, pattern in patterns.items() if counts[pattern] == 1]
        irregular = [link for link in odd if len(patterns[link]) != self.head_size]
        if not 0 < len(odd) < 3:
            return None
        return Explanation(Cause.ROWS_PERMUTED, " and ".join(map(_copy_of, irregular if len(irregular) == 1 else odd)))

    def _pattern(self, link: Link) -> tuple[int, ...]:
        """Within one head, if all heads are permuted alike."""
        assert link.their_lines
        order, size = link.their_lines.indices, self.head_size
        if size and len(order) % size == 0:
            heads = (order - torch.arange(len(order)) // size * size).view(-1, size)
            order = heads[0] if (heads == heads[0]).all() else order
        return tuple(order.tolist())


def first_difference(match: WeightMatch) -> tuple[Site, Explanation] | None:
    """With no stages to compare: the first site whose weights were converted unlike those of most layers."""
    sites = [EMBEDDING, *dict.fromkeys(each for each in match.theirs.sites.values() if each.layer is not None), HEAD]
    conversions = [Conversion(match, site, [each for each in sites if each != site], None) for site in sites]
    for each in conversions:
        each.right = [site for site in each.right if not any(map(match.theirs.lacking, match.theirs.at(site)))]
    # Of two ways that are as common as each other, the one that is odd in itself is the wrong one.
    for explain in (Conversion.certain, Conversion.beside_other_layers):
        for each in conversions:
            if explanation := explain(each):
                return replace(each.site, name=""), explanation
    return None


def _origin(link: Link) -> _Origin:
    lines = link.their_lines.indices if link.their_lines else torch.zeros(1, dtype=torch.long)
    first = int(lines.min())
    return _Origin(_in_any_layer(link.theirs), first, link.transposed, tuple(lines.tolist()), link.change is not None)


def _copy_of(link: Link) -> str:
    return link.ours if link.ours == link.theirs else f"the source's {link.theirs}, in {link.ours}"

"""A native decoder's insides, through the points at which it calls `tap`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from decodercheck.reference import Spec

from ..errors import AdapterError
from ..probing import as_sum
from ..protocol import Observation
from ..sites import Block, NormSite, Site, SiteKind, StreamNorm, Structure, Sublayer
from .child.abi import INPUT, OUTPUT
from .child.library import Feed, Point, Reading
from .engine import as_bytes, from_bytes

KINDS: dict[str, SiteKind] = {
    "block": "block",
    "attention": "self-attention",
    "attention_norm": "norm",
    "feed_forward": "feed-forward",
    "feed_forward_norm": "norm",
    "final_norm": "norm",
}
_SUBLAYERS = ("attention", "feed_forward")


def _site(layer: int, part: str) -> Site:
    """Named as in the reference."""
    if part == "final_norm":
        return Site(part, "norm", None)
    return Site(f"blocks.{layer}" if part == "block" else f"blocks.{layer}.{part}", KINDS[part], layer)


def _point(site: Site, side: int) -> Point:
    part = "block" if site.kind == "block" else site.name.rpartition(".")[2]
    return -1 if site.layer is None else site.layer, part, side


class Taps:
    """What to read and write during one pass, which may be made of several padded calls."""

    def __init__(
        self,
        sites: Collection[Site] | None = (),
        feed: Mapping[Site, Tensor] | None = None,
        silence: Collection[Site] = (),
    ) -> None:
        self.watched = None if sites is None else {_point(site, side) for site in sites for side in (INPUT, OUTPUT)}
        self._feed, self._silence = feed or {}, silence
        self.seen: dict[Point, list[Tensor]] = {}

    def feeds(self, part_of: Callable[[Tensor], Tensor]) -> dict[Point, Feed | None]:
        """`part_of` gives the piece of a whole pass's tensor that the next call covers."""
        feeds: dict[Point, Feed | None] = {_point(site, OUTPUT): None for site in self._silence}
        for site, x in self._feed.items():
            whole = part_of(x)
            first, second = as_sum(whole)
            feeds[_point(site, INPUT)] = as_bytes(whole), as_bytes(first), as_bytes(second)
        return feeds

    def record(self, readings: Iterable[Reading], dtype: torch.dtype, shape: tuple[int, int, int]) -> None:
        pieces: dict[Point, list[Tensor]] = {}
        for point, values, addend in readings:
            total = from_bytes(values, dtype) + (0 if addend is None else from_bytes(addend, dtype))
            pieces.setdefault(point, []).append(total)
        for point, values_in_order in pieces.items():
            flat = torch.cat(values_in_order)
            if len(flat) != torch.Size(shape).numel():
                place = f"{point[1]}'s {'output' if point[2] else 'input'}" + f" in layer {point[0]}" * (point[0] >= 0)
                raise AdapterError(
                    f"It taps {len(flat):,} values of {place}, for a shape of {list(shape)}. Correct that."
                )
            self.seen.setdefault(point, []).append(flat.view(shape))

    def observation(self, site: Site, batch: int, length: int) -> Observation | None:
        sides = [self.seen.get(_point(site, side)) for side in (INPUT, OUTPUT)]
        return Observation(*(torch.cat(side, 1)[:batch, :length] for side in sides if side)) if all(sides) else None


def tapped_sites(points: Sequence[Point], layers: int) -> list[Site]:
    """In the order in which they end."""
    for layer, part, side in points:
        if part not in KINDS or not -(part == "final_norm") <= layer < layers:
            raise AdapterError(f"It taps {part!r} in layer {layer} of {layers}. The parts are: {', '.join(KINDS)}.")
        if (layer, part, 1 - side) not in points:
            raise AdapterError(f"It taps only one side of {_site(layer, part)}. Tap both DC_INPUT and DC_OUTPUT.")
    return [_site(layer, part) for layer, part, side in points if side == OUTPUT]


def read_structure(
    sites: Sequence[Site], spec: Spec, weights: Collection[str], is_discarded: Callable[[Site], bool]
) -> Structure:
    def sublayer_at(site: Site) -> Sublayer:
        return Sublayer(site, site, weights=tuple(name for name in weights if name.startswith(f"{site.name}.")))

    centres, is_post = spec.norm == "layer", spec.norm_placement == "post"
    norms = [
        NormSite(site, spec.width, centres, spec.norm_eps, True, centres and spec.norm_bias, spec.gain_offset)
        for site in sites
        if site.kind == "norm"
    ]
    blocks = []
    for block in sorted((site for site in sites if site.kind == "block"), key=lambda site: site.layer or 0):
        inside = [site for site in sites if site.layer == block.layer and site != block]
        opaque = None if any(site.kind == "norm" for site in inside) else "its norms are not tapped"
        if spec.norm_placement in ("sandwich", "rezero"):
            opaque = f"the C interface has no taps for a {spec.norm_placement} block"
        for part in _SUBLAYERS:  # one that is not tapped is taken to stand beside its norm
            sublayer, norm = (_site(block.layer or 0, name) for name in (part, f"{part}_norm"))
            if sublayer not in inside:
                inside.insert(inside.index(norm) + (not is_post) if norm in inside else len(inside), sublayer)
        steps = [StreamNorm(site, is_post) if site.kind == "norm" else sublayer_at(site) for site in inside]
        blocks.append(Block(block, tuple(steps), discarded=is_discarded(block), opaque=opaque))
    return Structure(spec.width, tuple(blocks), tuple(norms))

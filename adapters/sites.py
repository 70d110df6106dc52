"""A decoder's insides, as plain data."""

import math
from dataclasses import dataclass
from typing import Literal

SiteKind = Literal[
    "block", "self-attention", "cross-attention", "feed-forward", "sublayer", "norm", "node", "embedding", "head"
]


@dataclass(frozen=True)
class Site:
    """A place with one input and one output, both `[B, T, ...]`."""

    name: str
    kind: SiteKind
    layer: int | None
    call: int = 0  # which use of `name` in a pass, where it is used more than once

    def __str__(self) -> str:
        place = self.kind if self.layer is None else f"layer {self.layer}, {self.kind}"
        return f"{place} ({self.name})" if self.name else place

    def lies_in(self, other: "Site") -> bool:
        """By layer and kind, so that the other may be a site of another implementation."""
        return self.layer == other.layer and other.kind in (self.kind, "block")


# All that comes before the first block, and all that follows the last.
EMBEDDING, HEAD = Site("", "embedding", None), Site("", "head", None)


@dataclass(frozen=True)
class WeightSlice:
    """A strided view of a contiguous parameter, such as one layer of a stacked tensor, or the whole parameter."""

    name: str  # the parameter's own, if the slice is all of it
    parameter: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class NormSite:
    """A norm over the last axis that can be run alone."""

    site: Site
    width: int
    centres: bool  # LayerNorm rather than RMSNorm
    eps: float | None  # as the norm itself declares it
    has_gain: bool
    has_bias: bool
    gain_offset: float = 0.0  # 1 where the norm multiplies by (1 + gain)
    on_stream: bool = True  # False inside a sublayer, as for a query's or a key's norm
    weights: tuple[tuple[str, str], ...] = ()  # the role (gain, bias) and name of each


@dataclass(frozen=True)
class Sublayer:
    """A branch that leaves the residual stream at `entry`'s input and rejoins it from `exit`'s output."""

    entry: Site
    exit: Site
    scaled: bool = False  # multiplied by something on its way back
    weights: tuple[str, ...] = ()  # by name, in the order of their first use; with them zeroed, it adds nothing
    ends_in_norm: bool = False  # as in a sandwich block
    head_size: int | None = None  # as the product of its queries and keys shows it
    weight_slices: tuple[str, ...] = ()  # as `weights`, but by the names in `Structure.weight_slices`


@dataclass(frozen=True)
class StreamNorm:
    """A norm of the residual stream."""

    site: Site
    replaces: bool  # the stream goes on from the norm's output, as in a post-norm block
    parallel: bool = False  # reads the stream from before the previous sublayer


@dataclass(frozen=True)
class Block:
    site: Site
    steps: tuple[Sublayer | StreamNorm, ...]
    discarded: bool = False  # the decoder's output does not depend on its output
    learned_skip: bool = False  # a parameter multiplies the skip connection, or it and the sublayer are weighed
    has_plain_skip: bool = False  # a trace shows that nothing multiplies the skip connection
    inline_norms: bool = False  # it has norms that are not sites
    idle_norms: tuple[str, ...] = ()  # held, but never applied
    lacks_norm: bool = False  # one that the other blocks have
    opaque: str | None = None  # why `steps` do not tell the whole story

    @property
    def sublayers(self) -> list[Sublayer]:
        return [step for step in self.steps if isinstance(step, Sublayer)]

    @property
    def norms(self) -> list[StreamNorm]:
        return [step for step in self.steps if isinstance(step, StreamNorm)]


@dataclass(frozen=True)
class Structure:
    width: int | None
    blocks: tuple[Block, ...]
    norms: tuple[NormSite, ...]
    normed_output: bool = True  # a norm stands between the last sublayer and the output
    idle_norms: tuple[str, ...] = ()  # held outside the blocks, but never applied
    idle_blocks: tuple[Site, ...] = ()  # held among the others, but never run
    token_table: frozenset[str] = frozenset()  # by name
    head: frozenset[str] = frozenset()  # the matrices that are applied after the blocks
    idle_weights: frozenset[str] = frozenset()  # no output of the traced pass depends on them
    weight_slices: tuple[WeightSlice, ...] = ()  # the parts of parameters that functional sublayers and norms read
    biases: tuple[tuple[str, str], ...] = ()  # the name of a matrix, and of the vector that is added to its product

    @property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for block in self.blocks for sublayer in block.sublayers]

    @property
    def sites(self) -> list[Site]:
        """Each block's parts in the order in which they end, and then the block."""
        ends = [[step.exit if isinstance(step, Sublayer) else step.site for step in each.steps] for each in self.blocks]
        return [site for block, inside in zip(self.blocks, ends, strict=True) for site in (*inside, block.site)]

    @property
    def sites_of_weights(self) -> dict[str, Site]:
        """By name. A norm's weights count as those of the sublayer that it serves."""
        norms = {norm.site.name: [name for _, name in norm.weights] for norm in self.norms}
        last = [name for norm in self.norms[-1:] if norm.site.layer is None for name in norms[norm.site.name]]
        found = dict.fromkeys([*self.head, *last], HEAD) | dict.fromkeys(self.token_table, EMBEDDING)
        for block in self.blocks:
            for norm, sublayer in zip(block.norms, block.sublayers, strict=False):
                found |= dict.fromkeys(norms.get(norm.site.name, ()), sublayer.exit)
            found |= {name: sublayer.exit for sublayer in block.sublayers for name in sublayer.weights}
        return found


@dataclass(frozen=True)
class Breakage:
    """Where a call raised, or where its values stopped being finite."""

    site: Site | None
    wrong_width: bool = False  # it raised after a part returned another width than the block's

"""Which stage of a port's residual stream stands for which of its source's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..adapters import Adapter, Block, Site, Structure, Unsupported
from ..adapters.mapping.parts import relative_error
from ..adapters.probing import sample
from ..adapters.sites import EMBEDDING
from ..adapters.stream import Stage, Stream, is_a_chain, only_adds, stages_of

_LENGTH = 8
NEAR = 0.05  # a relative error that half precision stays under, and another channel or input does not


@dataclass(frozen=True, eq=False)
class Pairing:
    source: Structure
    split: tuple[bool, ...]
    port: Structure | None = None  # None: it only shows its hidden states, so those are what the source is fed
    channels: Tensor | None = None  # the source's channel that each of the port's holds
    shows_embedding: bool = True
    shows_end: bool = True  # False if it shows only each stage's input
    ends_normed: bool = False  # its last state is taken after the final norm

    @cached_property
    def stages(self) -> list[Stage]:
        """The source's."""
        return stages_of(self.source.blocks, self.split)

    @cached_property
    def sites(self) -> list[Site]:
        """The port's embedding and stages."""
        if self.port:
            return [EMBEDDING, *(stage.site for stage in stages_of(self.port.blocks, self.split))]
        *sites, last = (replace(stage.site, name="", call=0) for stage in self.stages)
        return [EMBEDDING, *sites, *[replace(last, name="with the final norm" * self.ends_normed)] * self.shows_end]

    @property
    def has_head(self) -> bool:
        if self.port:
            return all(only_adds(each.blocks[-1]) for each in (self.source, self.port)) or self.split[-1]
        return only_adds(self.source.blocks[-1]) and self.shows_end and not self.ends_normed

    @property
    def notes(self) -> list[str]:
        permuted = "Its residual stream holds the source's channels in another order, and is compared in that one."
        return [permuted] * (self.channels is not None)

    def points(self, port: Adapter, source: Adapter, x: Tensor, memory: Tensor | None) -> list[Tensor]:
        """What both decoders' stages are given, as the port's dtype holds it."""
        if self.port:
            return [each.to(port.traits.dtype) for each in Stream(source, self.split, x, memory).follow()]
        shown = list(port.hidden_states(x.clone(), memory))
        start = [] if self.shows_embedding else Stream(source, self.split, x, memory).follow()[:1]
        return [*start, *shown][: len(self.sites)]

    def outputs(self, adapter: Adapter, x: Tensor, memory: Tensor | None, points: Sequence[Tensor]) -> Tensor:
        """The embedding and each stage's output, one below the other, from either decoder or a copy of it."""
        if self._only_shows(adapter):
            return comparable(torch.cat([each.double() for each in points]), self.source)
        order = self._order(adapter)
        outputs = Stream(adapter, self.split, x, memory).isolate([each[..., order] for each in points])
        outputs = outputs[: len(self.sites)]
        if self.ends_normed:
            outputs[-1] = adapter.run_site(self.source.norms[-1].site, outputs[-1], {})
        if len({each.shape for each in outputs}) > 1:
            raise Unsupported("Its blocks' outputs differ in shape.")
        values = torch.cat([each.double() for each in outputs])
        return comparable(values if isinstance(order, slice) else values[..., order.argsort()], self.source)

    def logits(self, adapter: Adapter, x: Tensor, memory: Tensor | None, points: Sequence[Tensor]) -> Tensor:
        if self._only_shows(adapter):
            return adapter.forward(x.clone(), None, memory)
        return Stream(adapter, self.split, x, memory).head(points[-1][..., self._order(adapter)])

    def _only_shows(self, adapter: Adapter) -> bool:
        return self.port is None and not has_insides(adapter)

    def _order(self, adapter: Adapter) -> Tensor | slice:
        return self.channels if self.channels is not None and adapter.structure() is self.port else slice(None)


def ignores_mean(structure: Structure) -> bool:
    """Where only LayerNorms read the stream, its mean has no effect, and some ports take it off."""
    norms = [norm for norm in structure.norms if norm.on_stream]
    is_read_by_norms = structure.normed_output and all(block.norms and only_adds(block) for block in structure.blocks)
    return is_read_by_norms and all(norm.centres for norm in norms)


def comparable(stream: Tensor, source: Structure) -> Tensor:
    return stream - stream.mean(-1, keepdim=True) if ignores_mean(source) else stream


def is_like(ours: Tensor, theirs: Tensor) -> bool:
    """However wrong, it is in the same basis."""
    return bool(torch.cosine_similarity(ours.double().flatten(), theirs.double().flatten(), 0) > 0.5)


def has_insides(adapter: Adapter) -> bool:
    try:
        return bool(adapter.structure().blocks)
    except Unsupported:
        return False


def shared_sample(port: Adapter, source: Adapter) -> tuple[Tensor, Tensor | None]:
    smaller = min((port, source), key=lambda each: each.traits.vocab or 0)
    return sample(smaller, 1, min(_LENGTH, *(each.traits.limits.length or _LENGTH for each in (port, source))))


def pair(port: Adapter, source: Adapter) -> Pairing:
    """Raises `Unsupported`, with the reason."""
    x, memory = shared_sample(port, source)
    theirs = separable(source, x, memory, "The source")
    if not has_insides(port) and type(port).hidden_states is not Adapter.hidden_states:
        return _by_hidden_states(port.hidden_states(x.clone(), memory), source, x, memory)
    ours = separable(port, x, memory, "The decoder")
    if (len(ours.blocks), ours.width) != (len(theirs.blocks), theirs.width):
        sizes = (f"{len(each.blocks)} blocks of width {each.width}" for each in (ours, theirs))
        raise Unsupported("It has {}, and the source has {}, so they cannot be paired.".format(*sizes))
    split = tuple(_kinds(a) == _kinds(b) != [] for a, b in zip(ours.blocks, theirs.blocks, strict=True))
    embeddings = (Stream(each, [False] * len(split), x, memory).follow()[0] for each in (port, source))
    return Pairing(theirs, split, ours, _channels(*embeddings))


def _kinds(block: Block) -> list[str]:
    return [] if block.opaque else [each.exit.kind for each in block.sublayers]


def separable(adapter: Adapter, x: Tensor, memory: Tensor | None, who: str) -> Structure:
    """Its structure, once each block is seen to read nothing of the tokens but the stream that it is given."""
    if not has_insides(adapter) or any(block.site.layer is None for block in adapter.structure().blocks):
        raise Unsupported(
            f"{who}'s blocks cannot be seen. Make each layer a module from hidden states to hidden states."
        )
    whole = [False] * len(adapter.structure().blocks)
    stream = Stream(adapter, whole, x, memory)
    points = stream.follow()
    own, other = (each.isolate(points)[1:] for each in (stream, Stream(adapter, whole, x.roll(1, 1), memory)))
    for stage, a, b in zip(stream.stages, own, other, strict=True):
        if a.isfinite().all() and not relative_error(b.double(), a.double()) < NEAR / 10:
            raise Unsupported(f"{who}'s {stage.site} reads more than its input, so it cannot be run alone.")
    return adapter.structure()


def _channels(ours: Tensor, theirs: Tensor) -> Tensor | None:
    ours, theirs = (each.flatten(0, -2).double().nan_to_num() for each in (ours, theirs))
    if ours.shape != theirs.shape or relative_error(ours, theirs) < NEAR:
        return None
    order = torch.cdist(ours.T, theirs.T).argmin(1)
    is_permutation = len(order.unique()) == len(order) and relative_error(ours, theirs[:, order]) < NEAR
    return order if is_permutation else None


def _by_hidden_states(states: Sequence[Tensor], source: Adapter, x: Tensor, memory: Tensor | None) -> Pairing:
    theirs = source.structure()
    layers = len(theirs.blocks)
    if {each.shape for each in states} != {(*x.shape[:2], theirs.width)}:
        shapes = ", ".join(dict.fromkeys(str(list(each.shape)) for each in states))
        raise Unsupported(f"Its hidden states are {shapes}, and the source's are {[*x.shape[:2], theirs.width]}.")
    whole, chains = (False,) * layers, tuple(map(is_a_chain, theirs.blocks))
    # Two more than the stages: the last is taken to be the final norm's output.
    readings = [(split, extra) for extra in (1, 0, 2) for split in (whole, chains)]
    for split, extra in readings:
        if len(states) == len(stages_of(theirs.blocks, split)) + extra:
            points = Stream(source, split, x, memory).follow()
            errors = [relative_error(states[0].double(), point.double()) for point in points[:2]]
            are_inputs = extra == 0 and errors[0] < min(errors[1], NEAR)
            if not any(map(is_like, states, points[extra == 0 and not are_inputs :])):
                raise Unsupported("What it returns beside its logits is nothing like the source's residual stream.")
            is_normed = extra < 2 and not are_inputs and _is_normed(states[-1], points[-1], source)
            return Pairing(theirs, split, None, None, extra > 0 or are_inputs, not are_inputs, is_normed)
    raise Unsupported(
        f"It returns {len(states)} hidden states, and the source has {layers} blocks. "
        "Return the stream before the first block, and after each."
    )


def _is_normed(last: Tensor, raw: Tensor, source: Adapter) -> bool:
    """As the last of transformers' `hidden_states` is."""
    structure = source.structure()
    if not structure.norms or structure.norms[-1].site.layer is not None:
        return False
    normed = source.run_site(structure.norms[-1].site, raw, {})
    errors = [
        abs(float((last.double().norm() / each.double().norm()).log())) + relative_error(last.double(), each.double())
        for each in (normed, raw)
    ]
    return errors[0] < errors[1]

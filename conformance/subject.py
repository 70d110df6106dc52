"""The decoder under test, with all that is declared about it."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from .adapters import Adapter, AdapterError, Block, ModuleAdapter, NormSite, Structure, Unsupported
from .adapters.errors import describe
from .adapters.mapping.contradictions import Contradiction
from .adapters.mapping.finding import WeightMap, find_map
from .adapters.mapping.parts import FLOAT32_NOISE, relative_error
from .adapters.probing import sample
from .bans import find_banned
from .cases import Case, Plan
from .claims import Output
from .oracle import Against, Oracle, Reference
from .reference import Spec
from .regimes import Variants

_BIASES = ("attention_bias", "ff_bias", "head_bias", "norm_bias")  # the weights settle these
_ARCHITECTURE = ("norm_placement", "positions", "activation")


def map_of(variants: Variants, spec: Spec | None) -> WeightMap | str:
    dtype = variants.own.traits.dtype
    try:
        return find_map(variants.get("random", wide=True).fresh(), spec.stated() if spec else {}, dtype, _noise(dtype))
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # if the decoder itself raises, the laws that only call it say so
        return f"Mapping its weights to the reference's raised {describe(error)}."


def _noise(dtype: torch.dtype) -> float:
    """In a float64 copy, from the constants that were stored in this dtype."""
    return max(torch.finfo(dtype).eps / 2, FLOAT32_NOISE)


class Subject:
    def __init__(self, adapter: Adapter, *, spec: Spec | None, against: Adapter | None, seed: int) -> None:
        self.adapter, self.against, self.traits = adapter, against, adapter.traits
        if adapter.traits.kernel and (spec or against):
            raise AdapterError("A kernel is compared with its formula. Leave out --spec and --against.")
        if against and against.traits.kernel:
            raise AdapterError("--against names a kernel. Give a decoder.")
        self.variants = Variants(adapter, seed)
        self.measured: dict[object, Any] = {}  # see Trial.once
        self.deepnorm_scale: float | None = None  # once it has been fitted
        self.truths: dict[Case, Output] | None = None  # kept where one case is run again for each of many suspects
        self.spec, self.given_spec = spec or adapter.spec, spec
        if spec and adapter.spec:
            own = adapter.spec.stated()
            self.spec = Spec.of(own | spec.stated() | {name: own[name] for name in _BIASES if name in own})
        if spec:
            self._check_sizes()
        if against:
            self.oracle  # noqa: B018  # a misfit is bad input, to be reported before any law runs

    @property
    def vocab(self) -> int | None:
        """How many tokens there are, less any that pad its vocabulary or the other decoder's."""
        sizes = [each.traits.vocab for each in (self.adapter, self.against) if each]
        return min(filter(None, sizes), default=None)

    @cached_property
    def token_ids(self) -> torch.Tensor:
        """Those that a case may draw."""
        ids = torch.arange(self.vocab or 0)
        return ids[~torch.isin(ids, torch.tensor(sorted(self.traits.limits.reserved_ids), dtype=torch.long))]

    @property
    def source(self) -> Against | None:
        return self.oracle if self.against and isinstance(self.oracle, Against) else None

    def is_covered_by(self, plan: Plan) -> bool:
        return not self.traits.kinds.isdisjoint(plan.applies_to)

    def declared(self, field: str) -> Any:
        """A field of the spec, or None unless it was stated."""
        return getattr(self.spec, field) if self.spec and field in self.spec.model_fields_set else None

    def _check_sizes(self) -> None:
        found = {"vocab": self.traits.vocab, "width": self.traits.input_width}
        if self._structure and self._structure.blocks and self._structure.blocks[0].site.layer is not None:
            found |= {
                "width": self._structure.width,
                "layers": len(self._structure.blocks + self._structure.idle_blocks),
            }
        for field, size in found.items():
            if size and self.declared(field) not in (None, size):
                raise AdapterError(
                    f"The spec says {field} = {self.declared(field)}, but the decoder has {size}. Correct the spec."
                )

    @cached_property
    def oracle(self) -> Oracle:
        if self.against:
            return Against(self.against, self.variants)
        try:
            self.adapter.reference_weights()
        except Unsupported:
            if self.given_spec is None or self.traits.is_export or self.traits.is_native:
                raise
            return self._mapped_reference()
        if self.spec is None:
            raise Unsupported("There is no spec to build the reference from. Give --spec or --against.")
        return Reference(self.spec, self.adapter, self.variants.get)

    def _mapped_reference(self) -> Reference:
        if isinstance(found := self.weight_map, str):
            raise Unsupported(f"{found} Pass --against in place of the spec, or write a weight map.")
        reference = Reference(found.spec, self.adapter, self.variants.get, found)
        # A spec that leaves the architecture open says too little to blame the decoder for a difference.
        if unstated := [field for field in _ARCHITECTURE if not self.declared(field)]:
            x, memory = sample(copy := self.variants.get("random", wide=True).fresh(), 1)
            with torch.no_grad():
                ours, theirs = (
                    each.forward(x, None, memory) for each in (copy, reference.decoder("random", wide=True))
                )
            if ours.shape == theirs.shape and (banned := find_banned(ours, self.traits.vocab)) is not None:
                ours, theirs = ours.masked_fill(banned, 0), theirs.masked_fill(banned, 0)
            if ours.shape != theirs.shape or relative_error(theirs, ours) > _noise(self.traits.dtype):
                raise Unsupported(f"No choice of {', '.join(unstated)} gives its outputs. State them in --spec.")
        return reference

    @property
    def mapped(self) -> WeightMap | None:
        """The map that parity relies on, if that had to be found."""
        with suppress(Unsupported):
            return self.oracle.weight_map if isinstance(self.oracle, Reference) else None
        return None

    @cached_property
    def contradictions(self) -> tuple[Contradiction, ...]:
        """Stated fields that the weights rule out. Cached, so that a diagnosis's copies keep them."""
        return self.mapped.contradictions if self.mapped else ()

    @cached_property
    def weight_map(self) -> WeightMap | str:
        """As found from its behaviour, or why there is none."""
        return map_of(self.variants, self.spec)

    @cached_property
    def free_map(self) -> WeightMap | str:
        """The same, with no heed to the spec."""
        return map_of(self.variants, None)

    @cached_property
    def _structure(self) -> Structure | None:
        try:
            return self.adapter.structure()
        except Unsupported:
            return None

    @property
    def blocks(self) -> tuple[Block, ...]:
        if blocks := self.adapter.structure().blocks:
            return blocks
        raise Unsupported("No blocks were found: no sublayer adds to a residual stream.")

    @cached_property
    def norms(self) -> list[NormSite]:
        """Each norm, held to the spec where that speaks and otherwise to its own word."""
        kind, eps = self.declared("norm"), self.declared("norm_eps")
        offset = None if self.traits.is_export else self.declared("gain_offset")  # an exporter may fold it in
        structure = self.adapter.structure()
        exits = {each.exit.name for block in structure.blocks for each in block.sublayers}
        norms = [
            replace(
                norm,
                centres=kind == "layer" if kind else norm.centres,
                eps=eps or norm.eps,
                gain_offset=norm.gain_offset if offset is None else offset,
            )
            if norm.on_stream or norm.site.name in exits
            else norm
            for norm in structure.norms
        ]
        if not norms:
            raise Unsupported("No norms were found.")
        return norms

    @property
    def windows(self) -> tuple[int | None, ...]:
        """By layer."""
        if self.spec and self.declared("window"):
            return tuple(map(self.spec.window_of, range(self.traits.layers)))
        return self.traits.limits.windows

    @property
    def aligns_padding(self) -> bool:
        # An export that has lost its source's position_ids is held to what the source does.
        inherited = self.traits.is_export and self.against is not None and self.against.traits.aligns_padding
        declared = self.declared("positions") in ("rope", "alibi", "none") or self.declared("counts_pads") is False
        return self.traits.aligns_padding or inherited or declared

    @property
    def is_called_like_source(self) -> bool:
        """Both get a padding mask and no position ids. How a user's adapter passes either is unknown."""
        if self.against is None or self.traits.aligns_padding or self.against.traits.aligns_padding:
            return False
        sides = self.adapter, self.against
        return all(isinstance(side, ModuleAdapter) for side in sides) or all(side.traits.is_export for side in sides)

    @property
    def loses_by_design(self) -> bool:
        """It is quantised, and the decoder that it is compared with is not."""
        return bool(self.traits.quantisation and self.against and not self.against.traits.quantisation)

    @property
    def is_stepwise(self) -> bool:
        """Its full forward pass is made of single cached steps."""
        has_forward = type(self.adapter).forward is not Adapter.forward
        return self.traits.by_steps or not (has_forward or self.traits.kernel)

    @property
    def is_coarse(self) -> bool:
        """Its own rounding would hide a faint fault."""
        return self.is_half or bool(self.traits.rounding or self.traits.quantisation)

    @property
    def is_half(self) -> bool:
        return self.traits.dtype in (torch.float16, torch.bfloat16)

    @property
    def coarsest_eps(self) -> float:
        """Of any of its steps, such as a product under TF32."""
        return max(self.eps, self.traits.rounding or 0)

    @property
    def eps(self) -> float:
        """A float64 decoder is held to float32's rounding, since most keep float32 steps and constants."""
        return max(torch.finfo(self.traits.dtype).eps, torch.finfo(torch.float32).eps)

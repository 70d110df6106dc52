"""From a decoder and whatever its spec states, to a whole spec and a weight map."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from decodercheck.reference import Decoder, Spec, SpecError
from decodercheck.reference.positions import sinusoidal

from ..errors import Unsupported
from ..probing import sample
from ..protocol import Adapter, Observation
from ..sites import NormSite
from ..weightless import weightless
from .contradictions import Contradiction, find_contradictions
from .layouts import Misfit
from .outline import Outline, Part, get_mappable_weights, unlike_the_reference
from .parts import FLOAT32_NOISE, Choice, Fields, PartFitter, loaded, relative_error

_LENGTH = 12
_TABLE = "position_embedding.weight"
# What the weights show is used even where the spec says otherwise, since it changes no equation.
_READ_OFF = {"attention_bias", "ff_bias", "head_bias", "norm_bias", "tie_embeddings", "max_length"}


@dataclass(frozen=True)
class WeightMap:
    spec: Spec
    outline: Outline
    choices: Mapping[str, Choice]
    unsettled: Mapping[str, tuple[str, ...]]  # by sublayer: fields that are not stated, and for which no value fits
    first_position: int  # the row of the position table that the first token takes
    contradictions: tuple[Contradiction, ...] = ()  # stated fields that `spec`, which follows the weights, differs in

    def __call__(self, adapter: Adapter) -> dict[str, Tensor]:
        """The weights of the decoder, or of any variant of it, under the reference's names."""
        weights = get_mappable_weights(adapter)
        found = {
            f"blocks.{part.layer}.{part.name}.{name}": weight
            for part in self.outline.parts
            for name, weight in self.choices[part.name].weights(part, weights).items()
        }
        found |= self.outline.outer_weights(weights)
        if self.first_position:
            found[_TABLE] = found[_TABLE][self.first_position :]
        with weightless():
            return loaded(Decoder(self.spec), found)


def find_map(adapter: Adapter, stated: Fields, dtype: torch.dtype, noise: float) -> WeightMap:
    """`adapter` is a float64 copy of a `dtype` decoder, whose stored constants cause a relative error of `noise`."""
    try:
        return _fit_map(adapter, stated, dtype, noise)
    except Unsupported:
        if not stated:
            raise
        free_map = _fit_map(adapter, {}, dtype, noise)
        has_known_embedding = "embedding" not in free_map.unsettled
        if contradictions := find_contradictions(stated, free_map.spec, has_known_embedding=has_known_embedding):
            # No value of an unstated field could remove a contradiction.
            return replace(free_map, unsettled={}, contradictions=contradictions)
        raise


def _fit_map(adapter: Adapter, stated: Fields, dtype: torch.dtype, noise: float) -> WeightMap:
    try:
        with torch.no_grad():
            found = _Finder(adapter, stated, noise).find(str(dtype).removeprefix("torch."))
        found(adapter)
    except (Misfit, SpecError) as error:
        raise unlike_the_reference(str(error).rstrip(".") or "its layers differ in shape") from None
    return found


class _Finder:
    def __init__(self, adapter: Adapter, stated: Fields, noise: float) -> None:
        self.adapter, self.stated, self.noise, self.outline = adapter, stated, noise, Outline(adapter)
        self.weights = {name: each.detach() for name, each in get_mappable_weights(adapter).items()}
        self.x, self.memory = sample(adapter, 1, adapter.longest(_LENGTH))
        layers = len(self.outline.blocks)
        self.parts = [part for part in self.outline.parts if part.layer in (0, layers // 2, layers - 1)]
        # A large decoder's float64 copy keeps its matrices narrow.
        self.weights |= {name: self.weights[name].double() for part in self.parts for name in part.matrices}
        sites = [site for part in self.parts for site in (part.sublayer.entry, part.sublayer.exit)]
        self.seen = adapter.observe(self.x, [*sites, self.outline.blocks[0].site], memory=self.memory)
        self.unsettled: dict[str, tuple[str, ...]] = {}
        self.first_position = 0

    def find(self, dtype: str) -> WeightMap:
        found = self.outline.fields | self._norm_fields()
        known = found | dict(self.stated) | {name: found[name] for name in found.keys() & _READ_OFF}
        known |= self._embedding_fields(known) | self._output_fields()
        if any(windows := self.adapter.traits.limits.windows) and "window" not in known:
            every = windows.index(None) + 1 if None in windows else None
            known |= {"window": max(filter(None, windows)), "global_every": every}
        choices = {}
        memory = None if self.memory is None else self.memory.to(self.adapter.traits.device)
        for name in dict.fromkeys(part.name for part in self.parts):
            seen = {part: self._observation(part) for part in self.parts if part.name == name}
            choices[name], error = PartFitter(seen, self.weights, known, memory).best(dtype)
            fields = choices[name].found_fields(next(iter(seen)), self.weights)
            known |= fields | {"attention_bias": True} if fields.get("attention_bias") else fields
            kind = next(iter(seen)).sublayer.exit.kind
            if error > self.noise:
                self._doubt(kind, *_shaping(name, known))
            # So few positions show scaled frequencies less clearly than half precision's tables.
            if error > FLOAT32_NOISE and name == "attention" and known.get("positions") == "rope":
                self._doubt(kind, "rope_base", "rope_scaling")
        return WeightMap(Spec.of(known), self.outline, choices, self.unsettled, self.first_position)

    def _doubt(self, where: str, *fields: str) -> None:
        if unstated := [field for field in fields if field not in self.stated]:
            self.unsettled[where] = tuple(dict.fromkeys([*self.unsettled.get(where, ()), *unstated]))

    def _output_fields(self) -> dict[str, Any]:
        if "output" in self.stated or not self.adapter.traits.vocab:
            return {}
        values = self.adapter.forward(self.x, None, self.memory)
        totals = {"log_probabilities": values.exp().sum(-1), "probabilities": values.sum(-1)}
        whole = [name for name, total in totals.items() if (total - 1).abs().max() < FLOAT32_NOISE]
        return {"output": whole[0]} if whole else {}

    def _observation(self, part: Part) -> Observation:
        sublayer, device = part.sublayer, self.adapter.traits.device
        x, last = self.seen[sublayer.entry].input, self.seen[sublayer.exit]
        y = last.input if sublayer.ends_in_norm else last.output
        if x.shape != y.shape or x.shape[:2] != self.x.shape[:2]:
            raise unlike_the_reference(f"{sublayer.exit} turns {list(x.shape)} into {list(y.shape)}")
        return Observation(x.to(device), y.to(device))

    def _norm_fields(self) -> dict[str, Any]:
        norms = [*self.outline.norms.values(), *(norm for part in self.parts for norm in part.head_norms)]
        values: dict[str, list[Any]] = {
            "norm": ["layer" if norm.centres else "rms" for norm in norms],
            "norm_eps": [norm.eps or self._measured_eps(norm) for norm in norms],
            "gain_offset": [int(norm.gain_offset) for norm in norms],
        }
        self._doubt("norm", *(field for field, each in values.items() if len(set(each)) > 1))
        usual = {field: Counter(each).most_common(1)[0][0] for field, each in values.items() if each}
        return usual | {"norm_bias": any(norm.has_bias for norm in norms)}

    def _measured_eps(self, norm: NormSite) -> float:
        size, plain = 1e-7, {"gain": torch.full([norm.width], 1 - norm.gain_offset), "bias": torch.zeros(norm.width)}
        x = size * (-1.0) ** torch.arange(norm.width, dtype=torch.float64).expand(1, 1, -1)
        y = self.adapter.run_site(norm.site, x, {role: plain[role] for role, _ in norm.weights})
        return max(float(f"{float(size**2 / y.square().mean() - size**2):.6g}"), 1e-30)

    def _embedding_fields(self, known: Fields) -> dict[str, Any]:
        seen, outer = self.seen[self.outline.blocks[0].site].input, self.outline.outer_weights(self.weights)
        tokens = outer["embedding.weight"].cpu()[self.x] if known["vocab"] else self.x
        places = torch.arange(self.x.shape[1])[None]
        added: list[tuple[Fields, Tensor]] = [({}, torch.zeros(()))]
        if _TABLE in outer:
            rows = len(outer[_TABLE])  # some tables keep their first rows for pads
            starts = [start for start in range(3) if rows - start >= (self.stated.get("max_length") or _LENGTH)]
            added = [({"max_length": rows - start}, outer[_TABLE].cpu()[places + start]) for start in starts or [0]]
        elif known.get("positions", "sinusoidal") == "sinusoidal":
            added += [
                ({"positions": "sinusoidal", "sinusoids": order}, sinusoidal(places, seen, halves=order == "halves"))
                for order in ("interleaved", "halves")
            ]
        errors = [
            (relative_error(tokens * known["width"] ** (scaled / 2) + term, seen), {"scale_embeddings": scaled, **each})
            for scaled, (each, term) in product((False, True), added)
        ]
        error, fields = min(errors, key=lambda each: each[0])
        if error > self.noise:
            self._doubt("embedding", "positions")
        if _TABLE in outer:
            self.first_position = len(outer[_TABLE]) - fields["max_length"]
        return {name: value for name, value in fields.items() if name not in self.stated or name in _READ_OFF}


def _shaping(part: str, known: Fields) -> list[str]:
    """The fields without which a difference in this sublayer proves nothing."""
    if part == "feed_forward":
        return ["activation", *["active_experts"] * bool(known.get("experts"))]
    return ["positions"] if part == "attention" else []

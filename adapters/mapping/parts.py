"""Fitting one kind of sublayer: which layout and which unstated fields give the outputs that were seen."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor, nn

from decodercheck.reference import Spec, SpecError
from decodercheck.reference.attention import CrossAttention, SelfAttention
from decodercheck.reference.context import Context
from decodercheck.reference.feed_forward import Experts, FeedForward
from decodercheck.reference.spec import Activation

from ..protocol import Observation
from .layouts import Layout, Misfit, Reading, Weights, attention_layouts, bias_name, feed_forward_layouts
from .outline import Part, norm_weights, unlike_the_reference

Fields = Mapping[str, Any]
_BASES = (1e4, 1e5, 5e5, 1e6, 1e2, 1e3, 2.5e4, 5e4, 1.3e5, 1.5e5, 2e6, 5e6, 1e7, 1e8)
_CLEARLY_BETTER = 0.9  # under a fault that no choice explains, the usual choice stays
_EXACT, FLOAT32_NOISE = 1e-12, 1e-5
_USUAL = {"rope_fraction": 1.0, "rope_base": 1e4}
_BASE_STEPS = 32
_HEAD_GAINS = ("query_norm.gain", "key_norm.gain")


@dataclass(frozen=True)
class Choice:
    layout: Layout
    fields: Fields
    swaps_head_norms: bool = False

    def but(self, **fields: Any) -> "Choice":
        return replace(self, fields={**self.fields, **fields})

    def read(self, part: Part, weights: Weights) -> Reading:
        if part.name != "feed_forward":
            adapted = part.name == "cross_attention" and len(part.matrices) > 4
            return self.layout.attention(part.matrices, weights, self.fields["heads"], adapted=adapted)
        return (self.layout.experts if part.has_experts else self.layout.feed_forward)(part.matrices, weights)

    def weights(self, part: Part, weights: Weights) -> dict[str, Tensor]:
        """By the names within the reference's sublayer."""
        linears = self.read(part, weights).linears
        found = {f"{name}.weight": each.weight for name, each in linears.items()}
        found |= {f"{name}.bias": each.bias for name, each in linears.items() if each.bias is not None}
        for role, name in zip(self.layout.order, part.convolutions, strict=False):
            for leaf, held in (("weight", weights[name]), ("bias", weights.get(bias_name(name)))):
                if held is not None:  # heads may share one
                    found[f"{role}_conv.{leaf}"] = torch.cat([held] * (len(linears[role].weight) // len(held)))
        names = ("key_norm", "query_norm") if self.swaps_head_norms else ("query_norm", "key_norm")
        found |= {f"{name}.gain": weights[gain] for name, gain in zip(names, part.head_gains, strict=False)}
        return found | norm_weights(dict(zip(names, part.head_norms, strict=False)), weights)

    def found_fields(self, part: Part, weights: Weights) -> dict[str, Any]:
        has_bias = any(name.endswith("bias") and "norm." not in name for name in self.weights(part, weights))
        fields = {"ff_bias" if part.name == "feed_forward" else "attention_bias": has_bias}
        taps = {"conv_width": weights[part.convolutions[0]].shape[-1]} if part.convolutions else {}
        return {**self.fields, **self.read(part, weights).sizes, **fields, **taps}


def loaded(module: nn.Module, found: Weights) -> dict[str, Tensor]:
    """The module's every weight. A bias that the decoder lacks is zero, and a gain of queries or keys is one."""
    wanted, like = module.state_dict(), next(iter(found.values()))
    plain = {name: like.new_ones(slot.shape) for name, slot in wanted.items() if name.endswith(_HEAD_GAINS)}
    found = plain | dict(found)
    if spare := found.keys() - wanted.keys():
        raise Misfit(f"the spec has no {min(spare)}")
    for name, slot in wanted.items():
        if (found[name].shape != slot.shape) if name in found else not name.endswith("bias"):
            raise Misfit(f"it has no {name} of shape {list(slot.shape)}")
    return {
        name: found[name].to(like) if name in found else like.new_zeros(slot.shape) for name, slot in wanted.items()
    }


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    return float(((ours - theirs).norm() / theirs.norm()).nan_to_num(10, 10).clamp(_EXACT, 10))


class PartFitter:
    """`known` holds the fields that are stated or found already. `seen` holds a few layers' inputs and outputs."""

    def __init__(self, seen: Mapping[Part, Observation], weights: Weights, known: Fields, memory: Tensor | None):
        self.seen, self.weights, self.known, self.memory = seen, weights, known, memory
        self.part = next(iter(seen))

    def best(self, frequency_dtype: str) -> tuple[Choice, float]:
        """With its error in the layer that it fits best."""
        starts = list(self._arrangements())
        if not starts:
            raise unlike_the_reference(f"the matrices of {self.part.sublayer.exit} do not have the spec's shapes")
        # A fault among the heads may be fitted a little better by another number of them.
        traced = [each for each in starts if self._head_size(each) == self.part.sublayer.head_size]
        fit = self._fitted(traced or starts, frequency_dtype)
        if fit[1] > FLOAT32_NOISE and 0 < len(traced) < len(starts):
            other = self._fitted(starts, frequency_dtype)
            return other if other[1] < fit[1] / 10 else fit
        return fit

    def _head_size(self, choice: Choice) -> int | None:
        return choice.read(self.part, self.weights).sizes.get("head_size")

    def _fitted(self, starts: Sequence[Choice], frequency_dtype: str) -> tuple[Choice, float]:
        choice = self._improved(starts[0], starts[1:])
        for _ in range(2):
            before = choice
            for options in self._options(frequency_dtype):
                unstated = [each for each in options if all(self.known.get(k, v) == v for k, v in each.items())]
                choice = self._improved(choice, [choice.but(**each) for each in unstated])
            if self.part.head_norms or self.part.head_gains:
                choice = self._improved(choice, [replace(choice, swaps_head_norms=not choice.swaps_head_norms)])
            same = {name: value for name, value in choice.fields.items() if name not in ("heads", "activation")}
            choice = self._improved(choice, (each.but(**same) for each in starts))
            if choice == before:
                break
        if choice.fields.get("positions") == "rope" and min(self._errors(choice)) > FLOAT32_NOISE:
            choice = self._with_odd_base(choice) or self._usual_unless_much_worse(choice)
        return choice, min(self._errors(choice))

    def _with_odd_base(self, choice: Choice) -> Choice | None:
        """A base between the usual ones, by golden section. It counts only if it leaves nothing unexplained."""
        if "rope_base" in self.known:
            return None
        near = math.log(choice.fields.get("rope_base", _USUAL["rope_base"]))
        low, high = near - math.log(10), near + math.log(10)
        score = cache(lambda base: self._score(choice.but(rope_base=base)))
        for _ in range(_BASE_STEPS):
            step = (high - low) * (3 - 5**0.5) / 2
            lower, upper = (float(f"{math.exp(each):.6g}") for each in (low + step, high - step))
            low, high = (low, high - step) if score(lower) < score(upper) else (low + step, high)
        found = choice.but(rope_base=float(f"{math.exp(low):.4g}"))
        return found if min(self._errors(found)) < FLOAT32_NOISE / 10 else None

    def _usual_unless_much_worse(self, choice: Choice) -> Choice:
        """Some odd value always fits a fault a little, and would then spoil its signature."""
        for field, value in _USUAL.items():
            if field not in self.known and self._score(usual := choice.but(**{field: value})) < 2 * self._score(choice):
                choice = usual
        return choice

    def _arrangements(self) -> Iterator[Choice]:
        if self.part.name == "feed_forward":
            activations = [self.known["activation"]] if "activation" in self.known else get_args(Activation)
            choices = [
                Choice(layout, {"activation": activation})
                for layout, activation in product(feed_forward_layouts(self.part.matrices), activations)
                if ("gate" in layout.order) == ("glu" in activation)
            ]
        else:
            counts = [self.known["heads"]] if "heads" in self.known else [*range(2, 129), 1]
            choices = [Choice(layout, {"heads": heads}) for layout, heads in product(attention_layouts(), counts)]
        for choice in choices:
            with suppress(Misfit):
                sizes = choice.read(self.part, self.weights).sizes
                if all(self.known.get(name) in (None, size) for name, size in sizes.items()):
                    yield choice

    def _options(self, frequency_dtype: str) -> list[list[Fields]]:
        if self.part.name == "feed_forward":
            routings = product((2, 1, 4, 6, 8, self.known.get("active_experts", 2)), (True, False))
            options: list[Fields] = [{"active_experts": count, "renormalise_experts": to_1} for count, to_1 in routings]
            return [options] * self.part.has_experts
        if self.part.name == "cross_attention":
            return []
        turnings = product((self.known.get("rope_fraction", 1.0), 0.5, 0.25, 0.75), ("halves", "adjacent"))
        schemes: list[Fields] = [{"positions": "rope", "rope_pairing": p, "rope_fraction": f} for f, p in turnings]
        # Under a wrong base, the wrong pairing or fraction may fit best.
        whole: list[Fields] = [
            {**scheme, "rope_base": base} for base in _BASES for scheme in schemes[:2] if "rope_base" not in self.known
        ]
        return [
            [*schemes, {"positions": "alibi"}, {"positions": "none"}, *whole],
            [{"rope_base": base} for base in _BASES],
            [{"rope_frequency_dtype": frequency_dtype}],
            [{"qk_norm": True}],  # with no weights
        ]

    def _improved(self, choice: Choice, others: Iterable[Choice]) -> Choice:
        score = self._score(choice)
        for other in others:
            if score < FLOAT32_NOISE / 10:
                break
            if other != choice and (new := self._score(other)) < _CLEARLY_BETTER * score:
                choice, score = other, new
        return choice

    def _score(self, choice: Choice) -> float:
        """A geometric mean, so that one faulty layer hardly counts."""
        errors = self._errors(choice)
        return math.prod(errors) ** (1 / len(errors))

    def _errors(self, choice: Choice) -> Sequence[float]:
        try:
            spec = Spec.of({**self.known, **choice.found_fields(self.part, self.weights)})
            return [relative_error(self._run(spec, choice, part, x), y) for part, (x, y) in self.seen.items()]
        except (Misfit, SpecError):
            return [math.inf]

    def _run(self, spec: Spec, choice: Choice, part: Part, x: Tensor) -> Tensor:
        places = torch.arange(x.shape[1], device=x.device).expand(len(x), -1)
        arguments: tuple[object, ...] = ()
        module: nn.Module
        with torch.device("meta"):
            if part.name == "attention":
                module = SelfAttention(spec, part.layer)
                arguments = (Context.plain(places),)
            elif part.name == "cross_attention":
                module, arguments = CrossAttention(spec), (self.memory, None)
            else:
                module = Experts(spec) if spec.experts else FeedForward(spec)
        module.load_state_dict(loaded(module, choice.weights(part, self.weights)), assign=True)
        return module(x, *arguments)

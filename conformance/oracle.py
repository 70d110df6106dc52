"""What parity compares with: the reference on the subject's weights, or another decoder."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from .adapters import Adapter, AdapterError, ModuleAdapter, Unsupported, WeightRule
from .adapters.errors import describe
from .adapters.mapping.finding import WeightMap
from .adapters.reference import ReferenceOracle
from .adapters.weights import Quantisation
from .cases import Regime
from .porting.caches import is_permuted
from .porting.logits import are_unrelated, real_tokens
from .porting.matching import WeightMatch
from .porting.pairing import Pairing, pair, shared_sample
from .reference import Spec
from .regimes import SCALED, Source, Variants


class Oracle:
    name: str
    _quantised: Adapter | None = None

    @property
    def shares_weights(self) -> bool:
        """Whether each weight has its twin in the subject, so that regimes and blocks pair up."""
        return True

    @property
    def shares_constants(self) -> bool:
        """False if each side may have rounded its tables to half precision in its own way."""
        return True

    def decoder(self, regime: Regime, *, wide: bool) -> Adapter:
        """In float64 it is the truth. At the subject's precision, its distance from the truth is the floor."""
        raise NotImplementedError

    def sees_below_rounding(self) -> bool:
        """Whether the subject's float64 copy must equal the truth."""
        return True

    def quantised(self, scheme: Quantisation) -> Adapter:
        """With its own weights rounded to the nearest level of this scheme."""
        self._quantised = self._quantised or self.decoder("own", wide=False).variant(None, WeightRule(quantise=scheme))
        return self._quantised.fresh()


class Reference(Oracle):
    name = "the reference"

    def __init__(self, spec: Spec, own: Adapter, source: Source, weight_map: WeightMap | None = None) -> None:
        """On the weights of `own` and of its variants, which `source` gives."""
        self.source, self.weight_map = source, weight_map
        self.own = ReferenceOracle(spec, self._weights(own), own.traits.dtype)
        self._made: dict[tuple[Regime, bool], Adapter] = {}

    def _weights(self, adapter: Adapter) -> Mapping[str, Tensor]:
        return self.weight_map(adapter) if self.weight_map else adapter.reference_weights()

    def decoder(self, regime: Regime, *, wide: bool) -> Adapter:
        if (regime, wide) not in self._made:
            try:
                source = self.source(regime, wide=wide)
            except Unsupported:
                source = self.source(regime, wide=False)
            dtype = torch.float64 if wide else source.traits.dtype
            made = self.own.reading(self._weights(source), dtype)
            if made.traits.is_large and regime in SCALED:  # or it would keep those weights alive
                return made
            self._made[regime, wide] = made
        return self._made[regime, wide].fresh()


class Against(Oracle):
    name = "the other decoder"

    def __init__(self, other: Adapter, subject: Variants) -> None:
        self.subject, self.other = subject, other
        ours, theirs = subject.own.traits, other.traits
        for size in ("vocab", "input_width", "memory_width"):
            if getattr(ours, size) != getattr(theirs, size) and not (size == "vocab" and self._is_padded()):
                raise AdapterError(
                    f"The two decoders are unrelated, or take different inputs: {size} is {getattr(ours, size)} in the "
                    f"subject and {getattr(theirs, size)} in the other. Compare with the decoder that it was made from."
                )
        if theirs.quantisation and not (ours.quantisation and ours.quantisation.bits == theirs.quantisation.bits):
            raise AdapterError(
                f"The other decoder has {theirs.quantisation.bits}-bit weights, so it is no standard to judge this "
                "one by. Give --against a decoder that is not quantised."
            )

    def _is_padded(self) -> bool:
        ours, theirs = self.subject.own.traits, self.other.traits
        if not (ours.vocab and theirs.vocab) or ours.vocab < (
            real_tokens(self.other) if ours.vocab < theirs.vocab else 0
        ):
            return False
        return ours.memory_width == theirs.memory_width and not self.is_unrelated

    @cached_property
    def is_unrelated(self) -> bool:
        """By their weights if those can be read, and otherwise by their outputs."""
        if self.has_weights:
            return not self.weights.is_related
        sides = self.subject.own, self.other
        x, memory = shared_sample(*sides)
        with suppress(Exception), torch.no_grad():  # if one raises, the laws say so
            ours, theirs = (each.fresh().forward(x.clone(), None, memory) for each in sides)
            return are_unrelated(ours, theirs)
        return False

    @cached_property
    def has_weights(self) -> bool:
        """Whether both sides' can be read and compared."""
        with suppress(Unsupported):
            is_plain = not self.subject.own.traits.quantisation
            return bool(is_plain and self.weights.ours.matrices and self.weights.theirs.matrices)
        return False

    @cached_property
    def weights(self) -> WeightMatch:
        return WeightMatch(self.subject.own, self.other)

    @cached_property
    def permutes_cache(self) -> bool:
        """Only to be stated: what a module keeps in its cache is its own affair."""
        with suppress(Exception), torch.no_grad():
            sides = self.subject.own, self.other
            is_port = not (self.other.traits.is_origin or self.shares_weights)
            return is_port and is_permuted(*sides, *shared_sample(*sides))
        return False

    @cached_property
    def _pairing(self) -> Pairing | str:
        try:
            with torch.no_grad():
                return pair(self.subject.own, self.other)
        except Unsupported as reason:
            return str(reason)
        except Exception as error:  # if the decoder itself raises, the laws that only call it say so
            return f"Pairing its blocks with the source's raised {describe(error)}."

    @property
    def pairing(self) -> Pairing:
        if isinstance(self._pairing, str):
            raise Unsupported(self._pairing)
        return self._pairing

    @cached_property
    def as_given(self) -> Variants:
        """The other decoder, with any weights that the subject holds in a lower precision rounded alike."""
        with suppress(Unsupported):
            can_round = not (self.other.traits.is_origin or self.other.traits.is_export)
            if can_round and self.has_weights and (roundings := self.weights.roundings):
                return Variants(self.other.variant(weight_rule=WeightRule(rounded=roundings)), self.subject.seed)
        return Variants(self.other, self.subject.seed)

    @cached_property
    def _cast(self) -> Variants | None:
        ours, theirs = self.subject.own.traits.dtype, self.other.traits.dtype
        with suppress(Unsupported):
            if torch.finfo(ours).eps > torch.finfo(theirs).eps:
                return Variants(self.other.variant(ours), self.subject.seed)
        return None

    @cached_property
    def rounded(self) -> Variants:
        """The other decoder at the coarser of the two precisions."""
        return self._cast or (Variants(self.other, self.subject.seed) if self.shares_weights else self.as_given)

    @cached_property
    def _twins(self) -> tuple[bool, bool]:
        """Whether the two hold the same parameters, and the same constants too."""
        try:
            ours = self.subject.own.named_weights()
            theirs = (self._cast.own if self._cast else self.other).named_weights()
        except Unsupported:
            return False, False
        parameters = _equal(ours[0], theirs[0])
        return parameters, parameters and _equal(ours[1], theirs[1])

    @property
    def shares_weights(self) -> bool:
        return self._twins[0]

    @property
    def shares_constants(self) -> bool:
        return self._twins[1] or min(self.subject.own.traits.dtype.itemsize, self.other.traits.dtype.itemsize) > 2

    def sees_below_rounding(self) -> bool:
        """Not if weights may have been rounded to half precision apart, or tables whose effect cannot be measured."""
        if self.shares_constants:
            return True
        are_modules = all(isinstance(each, ModuleAdapter) for each in (self.subject.own, self.other))
        return are_modules and (self.shares_weights or self.weights.is_copied)

    def decoder(self, regime: Regime, *, wide: bool) -> Adapter:
        if regime != "own" and not self._twins[0]:
            raise Unsupported("The two decoders' weights differ in name or value, so they cannot be redrawn alike.")
        exact = wide and regime == "own" and not self._twins[1] and self._cast is not None
        return (self.as_given if exact else self.rounded).get(regime, wide=wide).fresh()


def _equal(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> bool:
    return ours.keys() == theirs.keys() and all(
        each.dtype == theirs[name].dtype and torch.equal(each.cpu(), theirs[name].cpu()) for name, each in ours.items()
    )

"""Naming a cause by its signature: the errors that the reference makes on the same weights, with that fault planted."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..adapters import Adapter, AdapterError, Unsupported
from ..adapters.mapping.outline import SUBLAYER_NAMES
from ..adapters.randomness import seeded
from ..cases import Case
from ..claims import Close, Output
from ..faults import FAULTS
from ..laws import Law, all_laws, matches
from ..oracle import Reference
from ..reference import Cache, Decoder, Spec
from ..reference.attention import Convolution, CrossAttention, SelfAttention
from ..reference.block import Block
from ..reference.feed_forward import Experts, FeedForward
from ..reference.norms import Norm
from ..regimes import Source, Variants
from ..subject import Subject, map_of
from ..trial import Trial
from .locating import Place
from .stand_ins import running, silenced, with_only
from .suspects import Suspect, closest, is_explained
from .symptoms import Symptom, failure

_PARTS = {
    "self-attention": (SelfAttention, Convolution),
    "cross-attention": (CrossAttention,),
    "feed-forward": (FeedForward, Experts),
}
_NOT_REPLAYED = ("grad", "sampling", "state.repeatable", "shape")  # their faults change no whole pass, or all of it


@dataclass(frozen=True)
class _Errors:
    """Observed minus expected, for each of a law's comparisons."""

    values: list[Tensor]
    places: list[Tensor]
    noise: float

    @cached_property
    def size(self) -> float:
        return math.hypot(*(float(each.norm()) for each in self.values))

    def left_by(self, other: "_Errors") -> Tensor:
        """The subject may return fewer positions than the reference does."""
        quadruples = zip(self.values, self.places, other.values, other.places, strict=True)
        return torch.cat([(a - b[torch.isin(theirs, ours)]).flatten() for a, ours, b, theirs in quadruples])


def _errors(law: Law, subject: Subject, case: Case, *, with_noise: bool = False) -> _Errors:
    values, places, noise = [], [], []
    with seeded(case.seed), torch.no_grad():
        for claim in law.claims(Trial(subject, case)):
            if isinstance(claim, Close):
                observed, expected = claim.observed, claim.expected
                error = (observed.values if isinstance(observed, Output) else observed).double() - expected.values
                values.append(error.flatten(0, -2))
                places.append((expected.places[..., 0] << 24 | expected.places[..., 1]).flatten())
                if with_noise:
                    noise.append(float(expected.floor().size.norm()) * error.shape[-1] ** 0.5)
    return _Errors(values, places, math.hypot(*noise))


class Signatures:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def _reference(self) -> Reference | None:
        """On the weights of the source if there is one, since that has no fault to mislead the fit."""
        subject = self.subject
        sides: list[tuple[Adapter, Spec | None, Variants, Source]] = [
            (subject.adapter, subject.spec, subject.variants, subject.variants.get)
        ]
        if subject.against and (oracle := subject.source):
            sides.insert(0, (subject.against, subject.against.spec or subject.spec, oracle.rounded, oracle.decoder))
        for adapter, spec, variants, source in sides:
            with suppress(Unsupported, AdapterError):
                if spec and adapter.spec:
                    return Reference(spec, variants.own, source)
            found = subject.weight_map if adapter is subject.adapter else map_of(variants, spec)
            if not isinstance(found, str):
                return Reference(found.spec, variants.own, source, found)
        return None

    @cached_property
    def twin(self) -> Reference | None:
        """A reference of its own, as faults are planted in it."""
        return self._reference()

    def of_whole_pass(self) -> Subject | None:
        """The subject with an oracle, so that parity can be tried where a law's own errors have no shape."""
        with suppress(Unsupported):
            self.subject.oracle  # noqa: B018
            return self.subject
        if reference := self._reference():
            other = running(self.subject, self.subject.variants.get)
            other.oracle = reference
            return other
        return None

    def match(self, subject: Subject, symptom: Symptom, place: Place) -> Suspect | None:
        twin, law, case = self.twin, symptom.law, symptom.case
        if twin is None:
            return None
        try:
            twin.decoder(case.regime, wide=case.wide)
        except Unsupported:  # the source's weights cannot be redrawn as the subject's are
            case = case.but(regime="own")
        suspect = running(subject, twin.decoder)
        if place.sublayer is not None and len(twin.own.structure().sublayers) == len(
            subject.adapter.structure().sublayers
        ):
            live = range(place.sublayer + 1)
            subject = with_only(subject, live)
            suspect = running(subject, cache(lambda regime, *, wide: silenced(twin.decoder(regime, wide=wide), live)))
        suspect.truths = {}
        found = self._closest(law, subject, suspect, case, place)
        if found:  # a signature that was picked from so many must also fit inputs that it has not seen
            fresh = case.but(seed=case.seed + 1)
            seen = _errors(law, subject, fresh, with_noise=True)
            left = self._left(law, suspect, fresh, seen, found)
            if seen.size > seen.noise and not is_explained(left, seen.size, seen.noise):
                return None
        return found

    def _closest(self, law: Law, subject: Subject, suspect: Subject, case: Case, place: Place) -> Suspect | None:
        seen = _errors(law, subject, case, with_noise=True)
        if not 0 < seen.size < math.inf:
            return None
        # A reference that lacks something of the source's differs from it already, whatever fault is planted.
        with suppress(Exception):  # as where the law watches the subject's own sites
            if is_explained(seen.left_by(_errors(law, suspect, case)), seen.size, seen.noise):
                return None
        best = closest(self.suspects(law, place), partial(self._left, law, suspect, case, seen), seen.size)
        return best[0] if best and is_explained(best[1], seen.size, seen.noise) else None

    def _left(self, law: Law, suspect: Subject, case: Case, seen: _Errors, match: Suspect) -> Tensor | None:
        with suppress(Exception), self._planted(match):  # a fault that cannot run under this spec is no suspect
            return seen.left_by(_errors(law, suspect, case))
        return None

    def _planted(self, match: Suspect) -> Any:
        assert self.twin and isinstance(self.twin.own.module, Decoder)
        return match.planted(self.twin.own.module)

    def suspects(self, law: Law, place: Place) -> Iterator[Suspect]:
        assert self.twin
        own: Adapter = self.twin.own
        held = {type(module) for module in self.twin.own.module.modules()}
        kinds = [place.site.kind] if place.site and place.site.kind in _PARTS else _PARTS
        parts = {part for kind in kinds for part in _PARTS[kind]} & held
        layers: list[int | None] = [place.layer]
        if place.site is None and own.traits.layers <= 4 and not _shows_sublayers(self.subject):
            layers += range(own.traits.layers)
        # Those that were written for this law are the likeliest, and an exact match ends the search.
        for fault in sorted(FAULTS.values(), key=lambda fault: law.name not in fault.laws):
            is_replayed = not all(matches(name, _NOT_REPLAYED) for name in fault.laws)
            if is_replayed and fault.original in (*parts, Block, Decoder, Cache, *[Norm] * law.plan.against):
                for layer in layers if fault.is_in_blocks else [None]:
                    # A fault that all calls share breaks no cache law, but it may be in the decoding kernel alone.
                    is_for_all_calls = fault.original is SelfAttention and "parity.forward" in fault.laws
                    yield from Suspect.all_of(fault, layer, when_warm=is_for_all_calls and law.name.startswith("cache"))
                if fault.original is Norm and place.site and place.site.kind in SUBLAYER_NAMES:
                    norm = f"{SUBLAYER_NAMES[place.site.kind]}_norm"
                    yield from (replace(each, only=norm) for each in Suspect.all_of(fault, place.layer))

    def breaks(self, match: Suspect, symptom: Symptom) -> bool:
        """Whether that fault would break this law too."""
        assert self.twin
        with self._planted(match):
            return failure(symptom.law, running(self.subject, self.twin.decoder), symptom.case) is not None


def parity() -> Law:
    return all_laws()["parity.forward"]


def _shows_sublayers(subject: Subject) -> bool:
    with suppress(Unsupported):
        return any(each.weights for each in subject.adapter.structure().sublayers)
    return False

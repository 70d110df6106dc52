"""From a broken law to the most basic one that the same fault breaks, and from that to a place and a cause."""

from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from ..adapters import AdapterError, Site, Unsupported
from ..causes import Cause, Explanation
from ..judge import Outcome
from ..laws import Law, matches
from ..reports.model import WrongSite
from ..schedule import Schedule
from .behaviours import Behaviour
from .conversion import first_difference
from .extent import find_wrong_sites
from .kernels import explain_kernel
from .locating import Place, locate
from .norms import explain_norm
from .pairs import explain_by_structure
from .ports import Ports
from .signatures import Signatures, parity
from .symptoms import LENGTH, Clinic, Symptom, failure

_ANY, _SUBLAYERS = ("*",), "parity.sublayers"
_ARITHMETIC = ("norm", "residual", "parity", "grad", "causal.past", "causal.diagonal", "causal.reach")
_PADDED = ("*.padded", "padding.amount", "state.masks", "batch.join")
_CACHED = ("cache", "*.cached", "sampling", "batch.join", "batch.leave", "kernel.edges", "parity.contents")
# Positions that are no longer relative break the laws that shift them.
_NOT_RELATIVE, _SHIFTING = (Cause.ROPE_LOST, Cause.ROPE_MALFORMED), ("padding.amount", "padding.packed", "batch.join")
# The most basic first, each with the laws that its faults can break.
_BASICS = {
    "shape.output": _ANY,
    "shape.finite": _ANY,
    "state.repeatable": _ANY,
    "shape.blocks": _ANY,
    "residual.stack": _ANY,
    "norm.tokens": _ANY,
    "norm.applied": (*_ARITHMETIC, "shape.blocks"),
    **{f"norm.{name}": _ARITHMETIC for name in ("moments", "shift", "scale", "affine", "epsilon", "large")},
    "residual.equation": _ARITHMETIC,
    "residual.identity": _ARITHMETIC,
    "batch.rows": _ANY,
    "causal.future": _ANY,
    "batch.order": _ANY,
    "causal.diagonal": _ANY,
    "causal.reach": _ANY,
    "causal.bidirectional": _ANY,
    "causal.window": ("causal.past", "parity", "grad"),
    "state.history": _ANY,
    "cross.source": ("cross", "parity", "grad"),
    _SUBLAYERS: ("parity", "grad", "position", "causal.past"),
    "parity.forward": ("parity", "grad", "position", "causal.past"),
    "padding.contents": _PADDED,
    "causal.padded": _PADDED,
    "padding.amount": _PADDED,
    "padding.documents": ("padding.packed",),
    "cross.pads": ("cross.amount", "cross.cached"),
    "cache.reset": _CACHED,
    "causal.cached": _CACHED,
    "cache.steps": _CACHED,
    "cache.chunked": _CACHED,
    "cache.padded": ("parity.padded", "batch.join"),
    "cache.reorder": ("batch.leave",),
    "cache.generate": ("sampling",),
    "sampling.temperature": ("sampling",),
    "sampling.top_p": ("sampling.combined",),
    "grad.layers": ("grad",),
    "grad.future": ("grad.backward", "grad.parity", "grad.training"),
    "grad.backward": ("grad.parity", "grad.training", "grad.loss"),
}


def _may_be(site: Site, stage: Site) -> bool:
    """A norm or a block may be why any of the block's stages is wrong."""
    return stage.kind == site.kind or not {stage.kind, site.kind}.isdisjoint(("norm", "block"))


class Diagnosis(NamedTuple):
    site: Site | None
    explanation: Explanation | None
    root: str | None = None  # the more basic law that the same fault breaks
    wrong_sites: list[WrongSite] | None = None


class Diagnostician:
    """It tries the laws that it needs by itself, so a diagnosis never depends on which were selected."""

    def __init__(self, schedule: Schedule) -> None:
        self.subject, self.clinic = schedule.subject, Clinic(schedule)
        self.signatures = Signatures(schedule.subject)
        self.schedule = schedule
        self._place, self._explain = cache(self._locate), cache(self._explanation)

    def diagnose(self, law: Law, failed: Outcome) -> Diagnosis:
        assert failed.failure
        if self.subject.adapter.is_lost():
            return Diagnosis(failed.failure.site, None)
        if law.plan.by_site and failed.failure.site:
            return self._at_site(Symptom(law, failed.case, failed.failure))
        symptom, kernel = self.clinic.clearest(law, failed), self.subject.traits.kernel
        if kernel and kernel.kind in ("attention", "rope") and not symptom.finding.crashed:
            return Diagnosis(None, explain_kernel(self.subject, symptom))
        if symptom.finding.crashed and self.subject.traits.is_native:  # each further call may last until a timeout
            return Diagnosis(None, None)
        root = self._root(symptom)
        place, explanation = self._explain(root)
        if place.site is None and explanation is None and not law.name.startswith("grad"):
            place = self._place(symptom)
        wrong_sites = None if kernel else find_wrong_sites(self.schedule, symptom)
        return Diagnosis(place.site, explanation, None if root is symptom else root.law.name, wrong_sites)

    @cached_property
    def _ports(self) -> Ports:
        return Ports(self.subject, self.signatures, self.schedule.bounds(parity().plan).length)

    @property
    def _is_port(self) -> bool:
        """A twin's weights can be redrawn, and then whole passes show more than sublayers on its own do."""
        return self.subject.against is not None and not self.subject.oracle.shares_weights

    def _at_site(self, symptom: Symptom) -> Diagnosis:
        """The law names the site. A more basic one that is broken at the same site names the cause."""
        site, root = symptom.finding.site, self._root(symptom)
        assert site
        if root is not symptom:
            place, explanation = self._explain(root)
            is_same = place.layer == site.layer and (place.site is None or _may_be(place.site, site))
            if is_same and (explanation or not self._explain(symptom)[1]):
                return Diagnosis(site, explanation, root.law.name)
        return Diagnosis(site, self._explain(symptom)[1])

    def _root(self, symptom: Symptom) -> Symptom:
        for name, breaks in _BASICS.items():
            if name == _SUBLAYERS and not self._is_port:
                continue
            if name == symptom.law.name:
                break
            basic = matches(symptom.law.name, breaks) and self.clinic.test(name, symptom.case)
            if basic and basic.finding.crashed <= symptom.finding.crashed and self._may_cause(basic, symptom):
                return self._root(basic)
        return self._whole_pass(symptom) or symptom

    def _whole_pass(self, symptom: Symptom) -> Symptom | None:
        """A fault of unknown kind may break any law that takes a longer path through the same layer."""
        name = symptom.law.name
        whole = matches(name, (*_PADDED, *_CACHED, "padding")) and self.clinic.test(parity().name, symptom.case)
        if not whole or self._place(whole) != self._place(symptom):
            return None
        root = self._root(whole)
        explanation = self._explain(root)[1]
        is_its_doing = explanation is None or (explanation.cause in _NOT_RELATIVE and name in _SHIFTING)
        return root if is_its_doing else None

    def _may_cause(self, basic: Symptom, symptom: Symptom) -> bool:
        """A law that watches one site alone is broken there. Any other may be broken by an earlier layer."""
        first = self._place(basic).layer
        if _SUBLAYERS in (basic.law.name, symptom.law.name):
            site = symptom.finding.site
            return site is None or (first == site.layer and _may_be(self._place(basic).site or site, site))
        if self._is_port and basic.law is parity():
            return True
        if first is None or symptom.law.name.startswith("grad"):  # gradients show the last wrong layer
            return True
        if symptom.finding.site:
            return symptom.finding.site.layer in (None, first)
        return first == 0 or (layer := self._place(symptom).layer) is None or first <= layer

    def _locate(self, symptom: Symptom) -> Place:
        if symptom.law.plan.by_site:
            return Place(symptom.finding.site)
        if symptom.law is parity() and self._is_port and (first := self.clinic.test(_SUBLAYERS, symptom.case)):
            return Place(first.finding.site)
        place = locate(self.subject, symptom)
        if place.site is None and symptom.law is parity():  # a fault in the stream's own path survives silencing
            blocks = self.clinic.test("parity.blocks", symptom.case)
            return Place(blocks.finding.site) if blocks else place
        return place

    def _explanation(self, symptom: Symptom) -> tuple[Place, Explanation | None]:
        place = self._place(symptom)
        behaviour = Behaviour(self.clinic, symptom, place)
        if symptom.finding.crashed:
            return place, behaviour.of_crash()
        if symptom.law.plan.by_site:
            return place, symptom.finding.explanation or self._of_stage(symptom)
        source = self.subject.source if symptom.law.plan.against and self._is_port else None
        if source and source.has_weights and source.is_unrelated:
            return Place(), Explanation(Cause.UNRELATED, "none of its matrices has a partner there")
        with suppress(Unsupported, AdapterError):
            if explanation := symptom.finding.explanation or behaviour.before_signatures():
                return place, explanation
            if symptom.law.plan.against and (explanation := explain_by_structure(self.subject, place.layer)):
                return place, explanation
            if place.is_in("norm"):
                return place, explain_norm(self.subject, symptom)
        if symptom.is_not_finite or symptom.law.name.startswith(("residual", "norm")):
            return place, None
        with suppress(Unsupported, AdapterError):
            if found := self._by_signature(symptom, place):
                return found
        with suppress(Unsupported, AdapterError):
            if explanation := behaviour.after_signatures(had_reference=self.signatures.twin is not None):
                return place, explanation
        if source and symptom.law is parity() and source.has_weights and (odd := first_difference(source.weights)):
            return (Place(odd[0]), odd[1]) if place.layer in (None, odd[0].layer) else (place, None)
        if source and symptom.law is parity() and source.is_unrelated:
            return place, Explanation(Cause.UNRELATED, "their logits have nothing in common")
        return place, None

    def _of_stage(self, symptom: Symptom) -> Explanation | None:
        site = symptom.finding.site
        with suppress(Unsupported, AdapterError):
            if site and (explanation := self._ports.explain(site, symptom.case)):
                return explanation
            # The embedding and the head have signatures only in a whole pass.
            if site and site.layer is None and (whole := self.clinic.test(parity().name, symptom.case)):
                found = self._by_signature(whole, Place(site))
                return found[1] if found else None
        return None

    def _by_signature(self, symptom: Symptom, place: Place) -> tuple[Place, Explanation] | None:
        signatures, subject = self.signatures, self.subject
        if (
            symptom.law.name.startswith(("grad", "sampling", "shape", "kernel.", "cross.source"))
            or subject.loses_by_design
        ):
            return None
        match = signatures.match(subject, symptom, place)
        if match is None and not symptom.law.plan.against and (compared := signatures.of_whole_pass()):
            # The law may only say that something is missing, which has no shape. A whole pass may show the same fault.
            case = symptom.case.but(length=max(symptom.case.length, LENGTH))
            case = self.clinic.schedule.bounds(parity().plan).fit(case)
            if whole := failure(parity(), compared, case):
                there = locate(compared, whole)
                match = (there.agrees_with(place) and signatures.match(compared, whole, there)) or None
                if match and not signatures.breaks(match, symptom):
                    return None
                place = there if match and place.site is None else place
        if match is None:
            return None
        if place.site is None and match.layer is not None:
            place = Place(Site("", "block", match.layer))
        return place, match.explanation

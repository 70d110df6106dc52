"""The first wrong sublayer: the one whose return breaks the law again, after all have been silenced."""

from bisect import bisect_left
from contextlib import suppress
from typing import NamedTuple

from ..adapters import AdapterError, Site, Unsupported
from ..adapters.sites import Breakage
from ..examination import examine
from ..subject import Subject
from ..trial import Trial
from .stand_ins import with_only
from .symptoms import Symptom, failure

_SHARE = 3  # an error of a third of the whole counts, even below the threshold


class Place(NamedTuple):
    site: Site | None = None
    sublayer: int | None = None  # its index among them all, if it is one

    @property
    def layer(self) -> int | None:
        return self.site.layer if self.site else None

    def is_in(self, kind: str) -> bool:
        return self.site is not None and self.site.kind == kind

    def agrees_with(self, other: "Place") -> bool:
        return None in (self.layer, other.layer) or self.layer == other.layer


def locate(subject: Subject, symptom: Symptom) -> Place:
    site = symptom.finding.site
    if site is None and (symptom.is_not_finite or symptom.finding.crashed):  # neither heeds a weight of zero
        site = breakage(subject, symptom).site
    elif site is None or (site.kind == "block" and symptom.law.name.startswith(("causal", "parity"))):
        with suppress(Unsupported, AdapterError):
            site = _by_silencing(subject, symptom) or site
    with suppress(Unsupported):
        for index, sublayer in enumerate(subject.adapter.structure().sublayers):
            if site in (sublayer.entry, sublayer.exit):
                return Place(site, index)
    return Place(site)


def breakage(subject: Subject, symptom: Symptom) -> Breakage:
    trial = Trial(subject, symptom.case)
    with suppress(Unsupported), subject.adapter.watching() as found:
        examine(symptom.law, trial)
        return found[0] if found else Breakage(None)
    with suppress(Exception):  # the verdict stands without a place
        if symptom.is_not_finite:
            return Breakage(trial.adapter.first_not_finite(*trial.inputs.copied(trial.dtype)))
    return Breakage(None)


def _by_silencing(subject: Subject, symptom: Symptom) -> Site | None:
    every, law, case = subject.adapter.structure().sublayers, symptom.law, symptom.case
    if law.plan.against and len(subject.oracle.decoder("own", wide=False).structure().sublayers) != len(every):
        return None

    def gap(on: Subject) -> float:
        return examine(law, Trial(on, case)).largest_gap

    enough = gap(subject) / _SHARE if case.wide else 0

    def is_broken(count: int) -> bool:
        first = with_only(subject, range(count))
        return 0 < enough < gap(first) or failure(law, first, case) is not None

    if not every or is_broken(0):  # it lies outside the sublayers
        return None
    return every[bisect_left(range(1, len(every)), True, key=is_broken)].exit

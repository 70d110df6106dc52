"""Every site that fails a law, so that a baseline can tell a second fault from the one that it knows."""

from contextlib import suppress
from dataclasses import replace

from ..adapters import AdapterError, Site, Unsupported
from ..cases import Case
from ..claims import Claim
from ..reports.model import WrongSite
from ..schedule import Schedule
from ..search import restrict_to_site
from ..subject import Subject
from ..trial import Trial
from .stand_ins import with_only
from .symptoms import Symptom, failure

_BISECTION_WORK = 1.5e10  # multiplications; the same in every profile, so that any two runs can be compared


def find_wrong_sites(schedule: Schedule, symptom: Symptom) -> list[WrongSite] | None:
    """None where sites cannot be tested one by one."""
    if symptom.finding.crashed:
        return None
    with suppress(Unsupported, AdapterError):
        if symptom.finding.site:
            return _test_claimed_sites(schedule.subject, symptom)
        if not symptom.is_not_finite:  # a weight of zero does not stop a NaN
            return _test_sublayers(schedule, symptom)
    return None


def _test_claimed_sites(subject: Subject, symptom: Symptom) -> list[WrongSite]:
    claims_by_case: dict[Case, list[Claim]] = {}

    def get_claims(trial: Trial) -> list[Claim]:
        if trial.case not in claims_by_case:
            claims_by_case[trial.case] = list(symptom.law.claims(trial))
        return claims_by_case[trial.case]

    law = replace(symptom.law, claims=get_claims)
    failure(law, subject, symptom.case)
    sites = dict.fromkeys(getattr(claim, "site", None) for claim in claims_by_case.get(symptom.case, ()))
    wrong_sites = []
    for site in filter(None, sites):
        if site_failure := failure(restrict_to_site(law, site), subject, symptom.case):
            explanation = site_failure.finding.explanation
            wrong_sites.append(
                WrongSite(layer=site.layer, kind=site.kind, cause_id=explanation and explanation.cause.id)
            )
    return wrong_sites


def _test_sublayers(schedule: Schedule, symptom: Symptom) -> list[WrongSite] | None:
    """Bisects each kind of sublayer with all others zero-ablated. Past the budget, a failing group counts whole."""
    subject, law = schedule.subject, symptom.law
    sites: list[Site] = [sublayer.exit for sublayer in subject.adapter.structure().sublayers]
    if law.plan.against and not subject.oracle.shares_weights:
        return None  # parity.sublayers has a result for each site of a port

    def fails_with(indices: list[int]) -> bool:
        return failure(law, with_only(subject, indices), symptom.case) is not None

    if not sites or fails_with([]):
        return None
    kinds = dict.fromkeys(site.kind for site in sites)
    groups = [[index for index, site in enumerate(sites) if site.kind == kind] for kind in kinds]
    remaining_tests = _BISECTION_WORK // schedule.work(law.plan, symptom.case)
    wrong_indices: list[int] = []
    for group in groups:  # which grows
        if not fails_with(group):
            continue
        if len(group) > 1 and remaining_tests >= 2:
            remaining_tests -= 2
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        else:
            wrong_indices += group
    return [WrongSite(layer=sites[index].layer, kind=sites[index].kind) for index in sorted(wrong_indices)]

"""One law over its cases."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from .adapters import Refused, Site, Unsupported
from .cases import Case
from .claims import Claim
from .examination import Finding
from .judge import Outcome, judge
from .laws import Law
from .schedule import Schedule
from .shrinking import shrink
from .trial import Trial

_LOST = "An earlier fault has left the device unusable in this process. Fix that fault, or run this law alone."


@dataclass
class Search:
    outcomes: list[Outcome] = field(default_factory=list)
    failed: Outcome | None = None
    unsupported: Unsupported | None = None  # why the first case that did not apply did not
    refused: list[tuple[Case, str]] = field(default_factory=list)  # by the subject's own check

    @property
    def why_nothing_was_shown(self) -> str | None:
        """A law that could not have failed has not passed."""
        if self.failed:
            return None
        if not self.outcomes:
            return str(self.unsupported or "") or "No case fits inside the limits. Give a larger --max-length."
        conclusive = [outcome for outcome in self.outcomes if not outcome.inconclusive]
        if not conclusive:
            return "Rounding noise is too large to show anything. Check in a wider dtype."
        if all(outcome.witnessed is False for outcome in conclusive):
            return "Changing the inputs moved no output at all, so the law could not have failed."
        return None


def search(law: Law, schedule: Schedule) -> Search:
    if schedule.subject.adapter.is_lost():
        return Search(unsupported=Unsupported(_LOST))
    found = Search()

    def attempt(case: Case) -> Outcome | None:
        try:
            if schedule.subject.adapter.is_lost():
                raise Unsupported(_LOST)
            return judge(law, schedule.subject, case)
        except Unsupported as reason:
            if isinstance(reason, Refused) and not found.failed:
                found.refused.append((case, str(reason)))
            found.unsupported = found.unsupported or reason.with_traceback(None)
            return None

    try:
        _first_failure(filter(None, map(attempt, schedule.cases(law))), found)
    except Unsupported as reason:
        found.unsupported = reason.with_traceback(None)
    if found.failed and not law.plan.by_site:  # each new case would be run for every site
        found.failed = shrink(found.failed, schedule.bounds(law.plan), attempt, schedule.profile.shrinks)
        if schedule.subject.adapter.restart() and not ((again := attempt(found.failed.case)) and again.failure):
            found.failed = replace(found.failed, failure=_needing_history(found.failed))
    return found


def by_site(law: Law, run: Callable[[Law], Search]) -> list[Search]:
    """One search, or for a broken law that judges its sites apart, one for each that is wrong."""
    if not law.plan.by_site:
        return [run(law)]
    sites: dict[Site | None, None] = {}

    def noting(trial: Trial) -> list[Claim]:
        claims = list(law.claims(trial))
        sites.update(dict.fromkeys(getattr(claim, "site", None) for claim in claims))
        return claims

    whole = run(replace(law, claims=noting))
    if not (whole.failed and whole.failed.failure) or whole.failed.failure.crashed:
        return [whole]
    return [found for site in sites if (found := run(restrict_to_site(law, site))).failed] or [whole]


def restrict_to_site(law: Law, site: Site | None) -> Law:
    def get_claims(trial: Trial) -> Iterator[Claim]:
        return (claim for claim in law.claims(trial) if getattr(claim, "site", None) == site)

    return replace(law, claims=get_claims)


def _needing_history(failed: Outcome) -> Finding:
    assert failed.failure
    why = "It does not recur in a new process, so it needs earlier calls or luck, and may not replay."
    return replace(failed.failure, message=f"{failed.failure.message}\n{why}")


def _first_failure(outcomes: Iterable[Outcome], found: Search) -> None:
    for outcome in outcomes:
        found.outcomes.append(outcome)
        if outcome.failure:
            found.failed = outcome
            return

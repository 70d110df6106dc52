"""A broken law on a case that shows it clearly."""

from contextlib import suppress
from dataclasses import dataclass

from ..adapters import AdapterError, Unsupported
from ..cases import Case
from ..examination import Finding
from ..judge import Outcome, judge
from ..laws import Law, all_laws
from ..options import dtype_name
from ..schedule import Schedule
from ..subject import Subject

LENGTH = 12


@dataclass(frozen=True)
class Symptom:
    law: Law
    case: Case
    finding: Finding

    @property
    def is_not_finite(self) -> bool:
        return self.finding.is_not_finite

    def described(self, subject: Subject) -> str:
        return self.law.plan.describe(
            self.case, dtype_name(subject.traits.dtype), has_weights=not subject.traits.kernel
        )


def failure(law: Law, subject: Subject, case: Case) -> Symptom | None:
    """None too if the case does not apply."""
    with suppress(Unsupported, AdapterError):
        outcome = judge(law, subject, case)
        return Symptom(law, outcome.case, outcome.failure) if outcome.failure else None
    return None


class Clinic:
    """Tries laws on a few standard cases, each at most once."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.subject = schedule, schedule.subject
        self._tried: dict[tuple[str, Case], Symptom | None] = {}

    def attempt(self, law: Law, case: Case) -> Symptom | None:
        if (law.name, case) not in self._tried:
            self._tried[law.name, case] = failure(law, self.subject, case)
        return self._tried[law.name, case]

    def standard(self, law: Law, like: Case) -> Case:
        """Long enough for faults to differ from one another. It takes from `like` only what a fault may need."""
        plan, length = law.plan, LENGTH
        if like.length > LENGTH and plan.reach != "short":
            length = like.length + 4
        special = like.regime in ("huge_scores", "tiny_inputs") and like.regime in plan.regimes
        regime = like.regime if special else "random" if self._redraws(law) else "own"
        cuts = {"chunks": (length - 7, length - 6, length - 3), "steps": (length - 5,)}.get(plan.cuts or "")
        case = Case(batch=2, length=length, cuts=cuts or (length - 5,), left=(3, 0), right=(0, 2), regime=regime)
        return self.schedule.bounds(plan).fit(case.but(wide=like.wide))

    def _redraws(self, law: Law) -> bool:
        return self.schedule.can_redraw and (not law.plan.against or self.subject.oracle.shares_weights)

    def test(self, name: str, like: Case) -> Symptom | None:
        """Another law, under the conditions in which one has failed."""
        with suppress(Unsupported):
            law = all_laws()[name]
            is_clearer_wide = law.plan.against and self.subject.is_coarse
            wide = self.attempt(law, self.standard(law, like.but(wide=True))) if is_clearer_wide else None
            return wide or self.attempt(law, self.standard(law, like))
        return None

    def clearest(self, law: Law, failed: Outcome) -> Symptom:
        """The smallest case barely fails, so look for one with ordinary sizes, random weights and no rounding."""
        assert failed.failure
        small = failed.case
        if not (failed.failure.crashed or small.kernel):
            plain = small.but(regime="random") if small.regime == "own" and self._redraws(law) else small
            for wide in dict.fromkeys((True, small.wide)):
                ordinary = plain.but(wide=wide, length=1, regime="own")
                cases = [self.standard(law, like) for like in (ordinary, plain.but(wide=wide))]
                for case in (*cases, plain.but(wide=wide), small.but(wide=wide)):
                    if (symptom := self.attempt(law, case)) and not symptom.finding.crashed:
                        return symptom
        return Symptom(law, small, failed.failure)

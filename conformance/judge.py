"""The verdict on one case."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from .adapters import Unsupported
from .adapters.devices import without_cudnn_attention
from .adapters.torch_module.execution import eagerly
from .cases import Case
from .causes import Cause, Explanation
from .claims import THRESHOLD
from .examination import BLIND_FLOOR, EXPLAINED_EPS, Examination, Finding, examine
from .laws import Law
from .reports import Divergence, Unusual
from .subject import Subject
from .trial import Trial

FLOAT64_ROUNDING = 1e-9
FRESH_INPUTS, RECURRENCES = 5, 4
GROSS, _HEAVIEST_TAIL = 1000, 50  # times the floor; correct code has shown 46
_UNRELATED_GAP = 0.5  # of the output
Sizes = TypeVar("Sizes", float, Tensor)
_REPEATS = 20
_TIES = "A top-k met values that are all but equal. The laws hold when it takes the first of them."
_CUDNN = (
    "torch chose its cuDNN attention, whose masks give way to scores above 65,504. The laws hold at such scores "
    "on its other backends. Give --sdpa cudnn to count this as a fault."
)


@dataclass(frozen=True)
class Outcome:
    case: Case
    failure: Finding | None = None
    inconclusive: bool = False
    witnessed: bool | None = None
    largest: Finding | None = None
    drawn: Mapping[str, Tensor] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    divergence: Divergence | None = None
    unusual: tuple[Unusual, ...] = ()


def judge(law: Law, subject: Subject, case: Case, stored: Mapping[str, Tensor] | None = None) -> Outcome:
    """Raises `Unsupported` if the case does not apply."""
    outcome = _Hearing(law, subject, case, stored).outcome()
    if outcome.failure and not outcome.failure.crashed:
        with suppress(Unsupported):
            subject.adapter.untied(case.length)  # with no top-k, this says so
            again = _Hearing(law, subject, case, stored, untied=True).outcome()
            if not (again.failure or again.inconclusive):
                return replace(again, notes=(*again.notes, _TIES))
        if case.regime == "huge_scores" and torch.cuda.is_initialized():
            with eagerly():  # compiled code keeps the backend that it was compiled for
                recurs = _Hearing(law, subject, case, stored).outcome().failure
                with without_cudnn_attention():
                    again = _Hearing(law, subject, case, stored).outcome()
            if recurs and not (again.failure or again.inconclusive):
                return replace(again, notes=(*again.notes, _CUDNN))
    return outcome


def _half_the_digits(eps: float) -> float:
    return min(eps**0.5, BLIND_FLOOR)


def is_gross(ratio: Sizes, gap: Sizes) -> Tensor | bool:
    """Past any tail of rounding. In half precision, even an unrelated output is only some hundred times the floor."""
    return (ratio > GROSS) | ((ratio > _HEAVIEST_TAIL) & (gap > _UNRELATED_GAP))


def _has_gross_excess(found: Examination) -> bool:
    return found.excess is not None and bool(is_gross(found.excess.ratio or 0, found.largest_gap))


class _Hearing:
    def __init__(
        self, law: Law, subject: Subject, case: Case, stored: Mapping[str, Tensor] | None, *, untied: bool = False
    ) -> None:
        self.law, self.subject, self.case, self.stored, self.untied = law, subject, case, stored, untied
        self.exact = True
        self.inconclusive = False
        self.notes: list[str] = []
        self.found = self._examine(case)

    def outcome(self) -> Outcome:
        if not self.found.claims and not self.found.breach:
            raise Unsupported("The decoder has nothing that this law speaks of.")
        failure = self.found.breach or self._unmoved() or self._unequal() or self._excess()
        found = self.found
        largest = None if found.excess else found.largest
        notes = (*found.trial.notes, *self.notes)
        drawn, unusual = found.trial.drawn, tuple(found.trial.unusual)
        return Outcome(
            self.case, failure, self.inconclusive, found.witnessed, largest, drawn, notes, found.divergence, unusual
        )

    def _examine(self, case: Case) -> Examination:
        stored = self.stored if case.seed == self.case.seed else None
        return examine(self.law, Trial(self.subject, case, stored, untied=self.untied), exact=self.exact)

    def _in_float64(self) -> Examination | None:
        if self.case.wide:
            return self.found
        try:
            return self._examine(self.case.but(wide=True))
        except Unsupported:
            return None

    def _unmoved(self) -> Finding | None:
        """An effect can be real and still be lost in rounding."""
        return self.found.unmoved and (self._in_float64() or self.found).unmoved

    def _unequal(self) -> Finding | None:
        if not self.found.unequal:
            return None
        evidence, quantisation = self._evidence_of_rounding(), self.subject.traits.quantisation
        if evidence is None and quantisation and quantisation.couples_tokens and self._is_exact_unrounded():
            if not quantisation.coupling_allowed:
                return replace(self.found.unequal, explanation=Explanation(Cause.QUANTISATION_COUPLES))
            evidence = "dynamic quantisation is allowed to couple tokens, and they hold exactly without it"
        if evidence is None:
            return self.found.unequal
        self.notes.append(f"Exact laws allow for rounding, because {evidence}.")
        self.exact = False
        self.found = self._examine(self.case)
        return self.found.breach

    def _is_exact_unrounded(self) -> bool:
        wide = self._in_float64()
        return wide is not None and not (wide.breach or wide.unequal)

    def _evidence_of_rounding(self) -> str | None:
        if self.subject.traits.routes:
            return "routing tokens regroups sums"
        # A leak keeps its size in float64, and one in a path for this dtype alone vanishes altogether.
        wide = self._in_float64()
        if wide and not wide.breach and 0 < wide.largest_gap < FLOAT64_ROUNDING:
            return "the differences shrink to float64's rounding in float64"
        if wide and (wide.breach or wide.largest_gap > _half_the_digits(wide.trial.adapter.traits.rounding or 0)):
            return None
        return "identical calls differ by rounding" if self._is_nondeterministic() else None

    def _is_nondeterministic(self) -> bool:
        """As a kernel with atomic sums is. A leak is the same in every run, and a race is too large."""
        gap = self.found.largest_gap
        most = _half_the_digits(max(self.found.trial.eps, self.subject.traits.rounding or 0))
        return gap < most and any(self._examine(self.case).largest_gap != gap for _ in range(_REPEATS))

    def _excess(self) -> Finding | None:
        """Pretrained weights give rounding a heavy tail, so an excess must survive float64 or recur."""
        found = self.found
        if found.pooled:
            self.inconclusive = found.blind
            return found.excess if found.excess and self._recurs() else None
        if found.settled or not (found.excess or found.doubtful):
            return found.excess
        wide = self._in_float64()
        if wide and wide.excess:
            if found.excess:
                return found.excess
            self.case = self.case.but(wide=True)
            return wide.excess
        if found.excess and self._is_gross(wide):
            return found.excess
        if found.excess and not self._is_a_noisier_kernel(wide) and self._recurs():
            return found.excess
        self.inconclusive = found.blind and not wide
        return None

    def _is_gross(self, wide: Examination | None) -> bool:
        """A race would not recur, nor a fault that needs particular tokens and has no float64 copy to show in."""
        if not _has_gross_excess(self.found) or self.subject.traits.is_native:
            return _has_gross_excess(self.found)
        if wide or self.case.wide:
            return False
        if not any(each and each.traits.routes for each in (self.subject.adapter, self.subject.against)):
            return True
        # A tie in a router is gross too, and rare.
        return any(_has_gross_excess(self._examine(case)) for case in self._fresh_cases())

    def _fresh_cases(self) -> list[Case]:
        return [self.case.but(seed=self.case.seed + n, tokens=None) for n in range(1, FRESH_INPUTS + 1)]

    def _is_a_noisier_kernel(self, wide: Examination | None) -> bool:
        """The floor comes from one of the two paths. The other may sum in a worse order, and do so every time."""
        explained = not self.subject.is_half and self.found.largest_gap < EXPLAINED_EPS * self.subject.eps
        if not explained or wide is None:
            return False
        keeps_float32_steps = wide.trial.adapter.traits.rounding is not None
        return wide.largest_gap < (self.found.largest_gap / THRESHOLD if keeps_float32_steps else FLOAT64_ROUNDING)

    def _recurs(self) -> bool:
        """Whether some position that exceeded the threshold does so on most fresh inputs of the same structure."""
        misses = {claim: (ratio <= THRESHOLD) * FRESH_INPUTS for claim, ratio in self.found.ratios.items()}
        for again in map(self._examine, self._fresh_cases()):
            if again.breach:
                continue
            for claim, count in misses.items():
                ratio = again.ratios.get(claim)
                count += ratio <= THRESHOLD if ratio is not None and ratio.shape == count.shape else 1
            if all(count.min() > FRESH_INPUTS - RECURRENCES for count in misses.values()):
                return False
        return True

"""An earlier report, against which only what has got worse counts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from .errors import DecoderCheckError
from .reports import Latency, Report, ReportError, Result, SubjectSummary, read_report
from .reports.latency import Phase

_RAN = ("pass", "fail", "xfail")
_BY_SITE = ("parity.sublayers", "parity.weights")  # their sites are measured, not diagnosed
_SHORTER_BY = 4  # a smallest case that has shrunk by this factor is no longer the same one


class Baseline:
    def __init__(self, path: str | Path) -> None:
        self.name = str(path)
        try:
            self.report: Report = read_report(Path(path).expanduser())
        except ReportError as error:
            raise DecoderCheckError(f"The baseline cannot be used. {error}") from None
        if not self.report.has_verdicts:
            raise DecoderCheckError(f"The baseline {path} is of a run that checked nothing. Write it again.")

    def of(self, name: str, dtype: str, against: str | None, *, alone: bool) -> "Earlier | None":
        """The subject of that name, or for a target that is checked `alone` the only one in its dtype."""
        alike = [each for each in self.report.subjects if each.dtype == dtype]
        named = [each for each in alike if each.name == name or each.name.startswith(f"{name} (")]
        if not (named or alone):
            return None
        named = named or alike
        named = [each for each in named if each.against == against] or named  # one target may have had several
        if len(named) != 1:
            held = ", ".join(f"{each.name} in {each.dtype}" for each in self.report.subjects)
            raise DecoderCheckError(f"The baseline {self.name} has no single {name} in {dtype}. It has {held}.")
        return Earlier(self, named[0])


class Earlier:
    """One subject, as a baseline holds it."""

    def __init__(self, baseline: Baseline, subject: SubjectSummary) -> None:
        self.file, self.subject = baseline.name, subject
        self.environment = subject.environment or baseline.report.environment
        self.latency: Sequence[Latency] = baseline.report.latency_of(subject)
        self._results = baseline.report.results_of(subject)

    def row(self, phase: Phase, batch: int, prompt: int) -> Latency | None:
        return next((row for row in self.latency if (row.phase, row.batch, row.prompt) == (phase, batch, prompt)), None)

    def looked_further(self, profile: str, prompts: Iterable[int]) -> bool:
        longest = max((row.prompt for row in self.latency), default=0)
        return self.environment.profile != profile or longest > max(prompts)

    def judge(self, result: Result, profile: str) -> Result:
        """A known failure becomes an expected one, and a law that no longer runs a failure."""
        alike = [each for each in self._results if each.law == result.law]  # several, if it had several wrong sites
        before = min(alike, key=lambda each: _distance(each, result), default=None)
        if before is None or before.status not in _RAN:
            return result
        if result.status == "skip":
            profiles = f" The baseline's profile is {self.environment.profile}." * (self.environment.profile != profile)
            reason = f"It is now skipped, which {self.file} does not accept. {result.reason}{profiles}"
            return result.model_copy(update={"status": "fail", "reason": reason})
        if not before.evidence:
            return result
        if result.status == "pass":
            return result.model_copy(update={"notes": [*result.notes, self._mended(result)]})
        if result.status != "fail" or not result.evidence:
            return result
        if difference := _describe_new_fault(before, result):
            reason = f"In {self.file} it is broken by another fault. {difference}"
            return result.model_copy(update={"reason": reason})
        return result.model_copy(update={"status": "xfail", "reason": f"It is broken in {self.file} too."})

    def _mended(self, result: Result) -> str:
        return f"{result.law} is broken in {self.file}, and now holds. Write the baseline again to keep it so."


def _distance(before: Result, now: Result) -> tuple[bool, bool, bool]:
    sites = {each.evidence.site if each.evidence else None for each in (before, now)}
    return len(sites) > 1, before.layer != now.layer, before.cause_id != now.cause_id


def _describe_new_fault(before: Result, now: Result) -> str | None:
    """How the failure `now` goes beyond the one `before`. What the baseline did not measure proves no difference."""
    old, new = before.evidence, now.evidence
    assert old and new
    has_moved = before.layer not in (None, now.layer) or (now.law in _BY_SITE and old.site != new.site)
    if old.wrong_sites and new.wrong_sites:
        if added := Counter(new.wrong_sites) - Counter(old.wrong_sites):
            site = next(iter(added))
            layer = "" if site.layer is None else f" of layer {site.layer}"
            return f"The failure in the {site.kind}{layer} is new" + (f": {site.cause_id}." if site.cause_id else ".")
        if len(new.wrong_sites) < len(old.wrong_sites) and has_moved:
            return None  # the first of several known sites has been fixed
    if has_moved or before.cause_id not in (None, now.cause_id):
        return f"That one is: {', '.join(filter(None, (old.site, before.cause)))}."
    if old.violation == "wrong_output" and new.violation not in (None, old.violation):
        return f"That one gave a wrong output, and this is a violation of kind {new.violation}."
    if (old_length := old.case.get("length", 0)) >= _SHORTER_BY * new.case.get("length", old_length + 1):
        return f"That one needs {old_length} tokens, and this needs {new.case['length']}."
    return None

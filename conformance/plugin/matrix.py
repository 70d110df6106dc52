"""Subjects by sources by dtypes by laws, with each subject built only when a test needs it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path

import pytest

from ..checker import Checker, free_copies
from ..environment import environment
from ..errors import DecoderCheckError
from ..halting import CallHalted
from ..laws import Law, select
from ..options import Options, dtype_name
from ..recording.checking import RecordingChecker
from ..reference import Spec
from ..reports import Report, Result
from ..reports.terminal import render_result
from ..reports.wording import printable, worst
from ..runner import checker_for
from .reporting import Reporter, label_of
from .workers import own_device, own_threads


@dataclass(eq=False)
class _Setup:
    name: str
    subject: object
    against: object
    dtype: str | None
    spec: Spec | str | Path | None
    device: object
    options: Options
    alone: bool
    selected_laws: dict[str, Law]  # by pytest; shared by the setups that differ only in `against`
    any_law_runs: bool | None = None
    halt: CallHalted | None = None  # kept, or every law would wait for the same timeout


@lru_cache(maxsize=1)  # one subject in memory at a time
def _checker(setup: _Setup) -> Checker | RecordingChecker | DecoderCheckError:
    release_subject()  # the cache would hold on to the last one until this is built
    try:
        return checker_for(
            setup.subject,
            setup.options,
            against=setup.against,
            spec=setup.spec,
            dtype=setup.dtype,
            device=setup.device,
            alone=setup.alone,
        )
    except DecoderCheckError as error:
        return error  # kept, so that a subject that cannot be built is not tried again for every law


@lru_cache(maxsize=1)
def _empty_report(checker: Checker | RecordingChecker) -> Report:
    return Report(environment=environment(checker.options.profile, checker.options.seed), subjects=[checker.summary()])


def release_subject() -> None:
    _checker.cache_clear()
    _empty_report.cache_clear()
    free_copies()


@dataclass
class LawTest:
    """One law on one decoder. Calling it passes, fails or skips the running test."""

    id: str
    law: Law
    setup: _Setup
    has_run: bool = False

    @property
    def name(self) -> str:
        return self.law.name

    def __call__(self) -> Result:
        __tracebackhide__ = True
        self.has_run = True
        if self.setup.halt is None:
            try:
                with own_threads():
                    return self._run()
            except CallHalted as halt:
                self.setup.halt = halt.with_traceback(None)
        report = Report(environment=environment(self.setup.options.profile, self.setup.options.seed))
        self.setup.halt.add_to_report(report)
        Reporter.record(self.setup.name, report, self.setup.options.baseline)
        pytest.fail(f"{report.verdict.upper()}  {printable(str(self.setup.halt))}", pytrace=False)

    def _run(self) -> Result:
        __tracebackhide__ = True
        checker = _checker(self.setup)
        if isinstance(checker, CallHalted):
            raise checker
        if isinstance(checker, DecoderCheckError):
            Reporter.record_error(self.setup.name, str(checker), self.setup.options.baseline)
            pytest.fail(f"ERROR  {printable(str(checker))}", pytrace=False)
        results = checker.run(self.law)
        result = next(each for each in results if each.status == worst(results))
        if Reporter.of_this_test is not None:
            report = _empty_report(checker).model_copy(update={"results": results})
            Reporter.record(label_of(report.subjects[0], self.setup.name), report, checker.options.baseline)
        if result.status != "skip":
            self.setup.any_law_runs = True
        else:
            if self.setup.any_law_runs is None:
                other_laws = (law for law in self.setup.selected_laws.values() if law is not self.law)
                self.setup.any_law_runs = any(worst(checker.run(law)) != "skip" for law in other_laws)
            if not self.setup.any_law_runs:
                message = f"No selected law can run on {self.setup.name}, so nothing is checked. {result.reason or ''}"
                pytest.fail(f"ERROR  {printable(message)}", pytrace=False)
            pytest.skip(printable(result.reason or ""))
        if result.status == "xfail":
            pytest.xfail(printable(result.reason or ""))
        if result.status != "pass":
            problems = _empty_report(checker).model_copy(update={"results": results}).faults or [[result]]
            pytest.fail("\n\n".join(render_result(*each).plain for each in problems), pytrace=False)
        return result


def law_tests(
    subjects: Sequence[object],
    sources: Sequence[object],
    dtypes: Sequence[object],
    spec: Spec | str | Path | None,
    device: object,
    options: Options,
    *,
    has_other_subjects: bool = False,
) -> Iterator[LawTest]:
    laws, device = select(options), own_device(device)
    if options.save_to is not None:  # tests may change the working folder
        options = dataclasses.replace(options, save_to=Path(options.save_to).resolve())
    if options.baseline:
        Reporter.baselines_named.add(baseline := Path(options.baseline).expanduser().resolve())
        options = dataclasses.replace(options, baseline=baseline)
    alone = len(subjects) == 1 and not has_other_subjects
    for (name, subject), dtype in product(_named(subjects), [dtype_name(each) for each in dtypes] or [""]):
        selected_laws: dict[str, Law] = {}
        for index, (source_name, source) in enumerate(_named(sources) or [("", None)]):
            setup = _Setup(name, subject, source, dtype or None, spec, device, options, alone, selected_laws)
            for law in laws:
                # Only parity depends on the source, so the other laws run once.
                if law.plan.against or index == 0:
                    parts = (name, dtype, law.name, source_name and law.plan.against and f"vs-{source_name}")
                    yield LawTest("-".join(part for part in parts if part), law, setup)


def _named(subjects: Sequence[object]) -> list[tuple[str, object]]:
    names = [
        str(each) if isinstance(each, str | Path) else getattr(each, "__name__", type(each).__name__)
        for each in subjects
    ]
    counts = Counter(names)
    return [
        (f"{name}{index}" if counts[name] > 1 else name, each)
        for index, (name, each) in enumerate(zip(names, subjects, strict=True))
    ]

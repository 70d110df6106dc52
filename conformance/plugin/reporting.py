"""One report from all of a session's tests, on whichever workers they ran."""

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import pytest

from ..environment import environment
from ..errors import DecoderCheckError
from ..outputs import Outputs
from ..reports import Report, Result, SubjectSummary, merge
from ..reports.files import Kind
from ..reports.wording import printable, worst
from .project import find_project_file
from .settings import read_settings

_ATTRIBUTE = "decodercheck_reports"  # pytest-xdist sends a test report's plain attributes along
# A run's label, a report of some of it, the baseline that it read, and each of its laws' place among all.
Part = tuple[str, dict[str, Any], str, dict[str, int]]
_BASELINES = "decodercheck_baselines"  # in a worker's output
_PARTS = pytest.StashKey[list[Part]]()


def label_of(subject: SubjectSummary, name_in_tests: str | None = None) -> str:
    parts = (name_in_tests, subject.name, subject.dtype, subject.against and f"vs-{subject.against}")
    return "-".join(dict.fromkeys(filter(None, parts)))


def _once_each(results: list[Result]) -> list[Result]:
    """The latency test checks the laws again, quickly. The worse result stands, or else the one with more cases."""
    alike: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        alike.setdefault((result.law, result.statement), []).append(result)
    kept: list[Result] = []
    for each in alike.values():
        by_cases = sorted((result for result in each if result.status == worst(each)), key=lambda result: result.cases)
        by_site = {result.evidence.site if result.evidence else None: result for result in by_cases}
        kept += [result for result in each if any(result is other for other in by_site.values())]
    return kept


class Reporter:
    of_this_test: ClassVar[list[Part] | None] = None  # None: no report is wanted
    baselines_named: ClassVar[set[Path]] = set()  # by any test that was collected

    def __init__(self, paths: Mapping[Kind, str | None]) -> None:
        self._paths = {kind: path and Path(path).expanduser().absolute() for kind, path in paths.items()}
        self._runs: dict[str, Report] = {}
        self._baselines: set[str] = set()  # which must not be overwritten
        self._order: dict[str, int] = {}  # from the workers, so that their controller need not import torch
        self._trouble: str | None = None
        self._has_verdicts = False
        self.baselines_named.clear()  # of an earlier session in this process

    @classmethod
    def record(cls, label: str, report: Report, baseline: str | Path | None) -> None:
        if cls.of_this_test is not None:
            from ..laws import all_laws

            ran = {result.law for result in report.results}
            order = {law: index for index, law in enumerate(all_laws() if ran else ()) if law in ran}
            cls.of_this_test.append((label, report.model_dump(), str(baseline or ""), order))

    @classmethod
    def record_error(cls, label: str, error: str, baseline: str | Path | None) -> None:
        cls.record(label, Report(environment=environment("default", 0), error=error), baseline)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Until the settings are known, any of the paths may be the baseline's."""
        with _exit_on_error():
            Outputs(self._paths, [read_settings(session.config, find_project_file(session.config)).baseline])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Now that they are, an earlier pass must not outlast a kill or a full disk."""
        self._baselines |= set(map(str, self.baselines_named))
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_BASELINES] = sorted(self._baselines)
        if not session.config.option.collectonly:
            with suppress(DecoderCheckError):  # the end of the session says so
                Outputs(self._paths, self.baselines_named).discard_earlier()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._baselines.update(getattr(node, "workeroutput", {}).get(_BASELINES, ()))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        outer, Reporter.of_this_test = Reporter.of_this_test, item.stash.setdefault(_PARTS, [])
        try:
            return (yield)
        finally:
            Reporter.of_this_test = outer

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        setattr(report, _ATTRIBUTE, item.stash.get(_PARTS, []) if report.when == "call" else [])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        parts = getattr(report, _ATTRIBUTE, None)
        if report.failed and (parts is None or ("decodercheck" in report.keywords and not parts)):
            self._trouble = f"{report.nodeid} crashed before it had a result."
        for label, fields, baseline, order in parts or ():
            self._order |= order
            self._baselines.add(baseline)
            part = Report.model_validate(fields)
            if part.has_verdicts and not self._has_verdicts:  # a decoder has loaded
                self._has_verdicts = True
                with suppress(DecoderCheckError):
                    Outputs(self._paths, [*self._baselines, *self.baselines_named]).discard_earlier(keep_baseline=False)
            if (run := self._runs.setdefault(label, part)) is not part:
                run.results = _once_each(run.results + part.results)
                run.latency += part.latency
                run.environment.machine = run.environment.machine or part.environment.machine

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if hasattr(session.config, "workerinput") or session.config.option.collectonly:
            return
        nothing = Report(environment=environment("default", 0), error="No test checked a decoder.")
        for run in self._runs.values():  # workers finish in any order
            run.results.sort(key=lambda result: self._order.get(result.law, math.inf))  # timings come last
        report = merge(dict(sorted(self._runs.items()))) if self._runs else nothing
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or session.shouldfail:
            self._trouble = "pytest stopped early, so some laws may not have run."
        report.error = report.error or self._trouble
        with _exit_on_error():
            if notice := Outputs(self._paths, self._baselines).write(report):
                print(f"\ndecodercheck: {printable(notice)}")


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except DecoderCheckError as error:
        pytest.exit(f"decodercheck: {error}", returncode=2)

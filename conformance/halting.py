"""A call that hangs or ends the process, after which no further law can run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .errors import DecoderCheckError

if TYPE_CHECKING:
    from .reports import Report

CALL_RETURNS = "call.returns"


class CallHalted(DecoderCheckError):
    """`subject` names the decoder under test, and is None if the call was of any other, which gives no verdict."""

    def __init__(self, description: str, outcome: str, subject: str | None, *, is_hang: bool = False) -> None:
        advice = " If it is only slow, pass a larger --timeout." if is_hang else ""
        prefix = "" if subject else "Cannot check: "
        super().__init__(f"{prefix}{description} {outcome}.{advice}")
        self.subject = subject

    def add_to_report(self, report: "Report") -> None:
        """As a failure that no xfail or baseline excuses, since the remaining laws have not run."""
        from .reports import Result, SubjectSummary

        if self.subject is None:
            report.error = str(self)
            return
        summary = next((summary for summary in report.subjects if summary.name == self.subject), None)
        if summary is None:
            summary = SubjectSummary(name=self.subject, dtype="unknown dtype", device="unknown device", convention="")
            report.subjects.append(summary)
        report.results.append(
            Result(
                law=CALL_RETURNS,
                statement="Every call must return.",
                subject=summary.name,
                dtype=summary.dtype,
                status="fail",
                reason=f"{self} The remaining laws did not run.",
            )
        )


@contextmanager
def reporting_halts(report: "Report") -> Iterator[None]:
    """A halted call of the subject ends the block, and becomes a failure in `report`."""
    try:
        yield
    except CallHalted as halt:
        if halt.subject is None:
            raise
        halt.add_to_report(report)

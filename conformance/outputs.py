"""The files that a run is asked to write."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import DecoderCheckError

if TYPE_CHECKING:
    from .reports import Report
    from .reports.files import Kind

KINDS: tuple["Kind", ...] = ("json", "html", "junit", "markdown")


class Outputs:
    def __init__(self, paths: Mapping["Kind", str | Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
        """Raises `DecoderCheckError` if a report would replace one of `inputs`, or any file but an earlier report."""
        from .reports import ReportError
        from .reports.files import check_report_path

        self.paths = {kind: Path(path).expanduser().absolute() for kind, path in paths.items() if path}
        taken = {Path(each).expanduser().resolve(): "read by this run" for each in inputs if each}
        for kind, path in self.paths.items():
            if use := taken.get(path.resolve()):
                raise DecoderCheckError(f"{paths[kind]} is {use}. Give the {kind} report another path.")
            try:
                check_report_path(path, kind)
            except (ReportError, OSError) as error:
                raise DecoderCheckError(str(error)) from None
            taken[path.resolve()] = f"for the {kind} report"

    def discard_earlier(self, *, keep_baseline: bool = True) -> None:
        """So that an earlier pass does not outlast a kill or a full disk.

        A JSON report may be a baseline, so it is kept until the subject has loaded.
        """
        from .reports import ReportError
        from .reports.files import discard_report

        for kind, path in self.paths.items():
            if not (keep_baseline and kind == "json"):
                with suppress(OSError, ReportError):  # writing it will say what is wrong
                    discard_report(path, kind)

    def write(self, report: "Report") -> str | None:
        """One bad path loses no other file. Returns a notice if a baseline was kept, as `report` has no verdicts."""
        from .reports import ReportError, write_report

        keeps_baseline = not report.has_verdicts and self._holds_baseline()
        self.discard_earlier(keep_baseline=keeps_baseline)
        problems = []
        for kind, path in self.paths.items():
            try:
                if not (keeps_baseline and kind == "json"):
                    write_report(report, path, kind)
            except ReportError as error:
                problems.append(str(error))
            except OSError as error:
                problems.append(f"Cannot write {path}: {error.strerror}. Give the {kind} report another path.")
        if problems:
            raise DecoderCheckError(" ".join(problems))
        return f"No law ran, so the earlier report in {self.paths['json']} is unchanged." if keeps_baseline else None

    def _holds_baseline(self) -> bool:
        from .reports import ReportError, read_report

        path = self.paths.get("json")
        with suppress(ReportError):
            return path is not None and path.is_file() and read_report(path).has_verdicts
        return False

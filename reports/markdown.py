"""A report as Markdown, for a GitHub job summary or a comment on a pull request."""

from collections.abc import Iterator

from . import wording
from .markdown_text import code, table, text
from .model import Report, Result, SubjectSummary
from .wording import Rows

COMMENT_BYTES = 65_536  # GitHub refuses a comment of more characters
SUMMARY_BYTES = 2**20  # and drops the whole of a step's summary if it is larger
_MARKS = {"pass": "✅", "fail": "❌", "xfail": "⚠️", "skip": "⏭️", "error": "❗"}
_CUT = "**Parts are left out, to fit GitHub's size limit.** The JSON and HTML reports are complete.\n"


def render(report: Report, limit: int = COMMENT_BYTES) -> str:
    """Whole sections are left out to stay within `limit` bytes, but never the verdict."""
    verdict = f"## {_MARKS[report.verdict]} decodercheck: {report.verdict.upper()}\n"
    kept, room, is_cut = [verdict], limit - len(f"{verdict}\n{_CUT}".encode()), False
    for section in filter(None, _sections(report)):
        size = len(section.encode()) + 2
        if size <= room:
            kept.append(f"{section}\n")
            room -= size
        else:
            is_cut = True
    return "\n".join(kept + [_CUT] * is_cut)


def _sections(report: Report) -> Iterator[str]:
    """The most important first."""
    yield "**Could not check:** " * bool(report.error) + text(wording.summary(report))
    yield "\n\n".join(f"**Unusual:** {text(line)}" for _, line in wording.get_unusual_rows(report))
    yield _matrix(report)
    yield from (_problem(report, results) for results in wording.problems(report))
    yield from (_latency(report, subject) for subject in report.subjects)
    yield _folded("Skipped laws", [_skips(report, subject) for subject in report.subjects])
    yield _folded("How each was called", [_calling(report, subject) for subject in report.subjects])
    yield _folded("Environment", _environments(report))


def _matrix(report: Report) -> str:
    columns = [wording.by_family(report.results_of(subject)) for subject in report.subjects]
    families = wording.by_family(result for result in report.results if result.is_applicable)
    rows = [[text(family), *(_outcome(column.get(family, [])) for column in columns)] for family in families]
    if any(subject.limits for subject in report.subjects):
        rows.append(["limits", *(text("; ".join(subject.limits)) for subject in report.subjects)])
    return table(["laws", *(_name(report, subject) for subject in report.subjects)], rows) if rows else ""


def _outcome(results: list[Result]) -> str:
    return f"{_MARKS[wording.worst(results)]} {wording.counts(results)}" if results else "-"


def _problem(report: Report, results: list[Result]) -> str:
    first = results[0]
    title = f"### {_MARKS[first.status]} {first.status.upper()} {code(first.law)}"
    return f"{title}\n\n{_rows(['law', text(first.statement)], wording.problem_rows(report, *results))}"


def _latency(report: Report, subject: SubjectSummary) -> str:
    tables, notes = wording.subject_latency(report.latency_of(subject))
    if not tables:
        return ""
    machine = (subject.environment or report.environment).machine
    parts = [f"### Latency of {_name(report, subject)}"]
    parts.append(text(f"In {subject.dtype} on {subject.device}" + f": {machine}" * bool(machine)))
    parts += [table(each.header, [list(map(_flagged, row)) for row in each.rows], each.are_figures) for each in tables]
    return "\n\n".join(parts + [f"Note: {text(note)}" for note in notes])


def _flagged(cell: str) -> str:
    return f"**{cell}**" if cell == wording.CONFORMANCE["fail"] else cell


def _skips(report: Report, subject: SubjectSummary) -> str:
    skips = wording.skips(report.results_of(subject))
    rows = [[", ".join(map(code, laws)), text(reason)] for reason, laws in skips.items()]
    return table([_name(report, subject), "reason"], rows) if rows else ""


def _calling(report: Report, subject: SubjectSummary) -> str:
    rows = wording.subject_rows(subject, report.results_of(subject))
    return _rows([code(subject.name), text(f"{subject.dtype} on {subject.device}")], rows)


def _environments(report: Report) -> list[str]:
    own = [(_name(report, each), each.environment) for each in report.subjects if each.environment]
    shared = ("the others" if own else "the run", report.environment)
    return [_rows(["of", name], wording.environment_rows(environment)) for name, environment in (*own, shared)]


def _rows(header: list[str], rows: Rows) -> str:
    verbatim = ("subject", "replay")
    return table(header, [[text(label), code(value) if label in verbatim else text(value)] for label, value in rows])


def _name(report: Report, subject: SubjectSummary) -> str:
    return code(wording.subject_label(report, subject.name, subject.dtype))


def _folded(title: str, parts: list[str]) -> str:
    body = "\n\n".join(filter(None, parts))
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>" if body else ""

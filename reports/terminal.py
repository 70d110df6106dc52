"""A report as text."""

from collections.abc import Sequence
from textwrap import fill

from rich.text import Text

from . import wording
from .latency import Latency
from .model import Report, Result, SubjectSummary
from .wording import Rows, Table, one_line, printable

_STYLES = {"pass": "green", "fail": "bold red", "xfail": "yellow", "skip": "dim", "error": "bold magenta"}
_CELL_STYLES = {wording.CONFORMANCE[status]: _STYLES[status] for status in ("fail", "error")}
_WIDTH = 120
_WRAPPED = ("also breaks", "called as")


def render(report: Report) -> Text:
    parts = [part for subject in report.subjects for part in _subject(report, subject)]
    parts.append(_machines(report))
    parts += [_problem(results[0], wording.problem_rows(report, *results)) for results in wording.problems(report)]
    return _paragraphs([*parts, render_unusual(report), _verdict(report)])


def render_unusual(report: Report) -> Text:
    lines = [
        Text.assemble(("UNUSUAL", "yellow"), "  ", printable(line)) for _, line in wording.get_unusual_rows(report)
    ]
    return Text("\n").join(lines)


def render_result(result: Result, *others: Result) -> Text:
    """`others` are broken by the same fault."""
    return _problem(result, wording.failure_rows(result, *others))


def render_latency(rows: Sequence[Latency]) -> Text:
    """One subject's tables and notes."""
    for tail_intervals, gap in ((True, "  "), (False, "  "), (False, " ")):  # the first that fits
        tables, notes = wording.subject_latency(rows, tail_intervals=tail_intervals)
        parts = [_table(table, gap) for table in tables]
        if all(len(line) <= _WIDTH for part in parts for line in part.plain.splitlines()):
            break
    lines = ["  " + _filled(printable(note), _WIDTH - 4).replace("\n", "\n    ") for note in notes]
    return _paragraphs([*parts, Text("\n".join(lines), "dim")])


def with_rows(title: Text, rows: Sequence[tuple[str, str | None]]) -> Text:
    for label, value in rows:
        if value:
            title.append(f"\n  {one_line(label):<16}", "dim").append(printable(value).replace("\n", "\n" + " " * 18))
    return title


def _subject(report: Report, subject: SubjectSummary) -> list[Text]:
    results, latency = report.results_of(subject), report.latency_of(subject)
    title = Text.assemble((printable(subject.name), "bold"), printable(f"   {subject.dtype} on {subject.device}"))
    rows = _wrapped(wording.subject_rows(subject, results))
    is_benchmark = latency or (subject.environment or report.environment).machine
    if not is_benchmark:
        return [with_rows(title, rows), _families(results, subject.kind == "kernel"), _skips(results)]
    laws, gates = wording.laws_and_gates(results)
    rows += [("laws", wording.counts(laws)), ("latency gates", wording.counts(gates))]
    return [with_rows(title, rows), render_latency(latency), _skips(gates)]


def _problem(result: Result, rows: Rows) -> Text:
    title = Text.assemble(
        (result.status.upper(), _STYLES[result.status]), printable(f" {result.law}   {result.statement}")
    )
    return with_rows(title, _wrapped(rows))


def _wrapped(rows: Rows) -> Rows:
    return [(label, _filled(printable(value), 100) if label in _WRAPPED else value) for label, value in rows]


def _filled(text: str, width: int) -> str:
    """Names and paths stay whole."""
    return fill(text, width, break_long_words=False, break_on_hyphens=False)


def _families(results: list[Result], is_kernel: bool) -> Text:
    lines = []
    for family, laws in wording.by_family(results).items():
        worst, detail = wording.worst(laws), wording.counts(laws)
        if (is_kernel and worst == "skip") or not any(result.is_applicable for result in laws):
            continue
        if cases := sum(result.cases for result in laws):
            detail = f"{detail:<30}{cases:>5} cases, to length {max(result.longest for result in laws)}"
        if inconclusive := sum(result.inconclusive for result in laws):
            detail += f"; {inconclusive} inconclusive"
        lines.append(Text.assemble(f"  {printable(family):<10}", (f"{worst:<6}", _STYLES[worst]), detail))
    return Text("\n").join(lines)


def _skips(results: list[Result]) -> Text:
    lines = [
        f"{reason}: {', '.join(laws)}" if reason == wording.NOT_APPLICABLE else f"SKIP {', '.join(laws)}\n  {reason}"
        for reason, laws in wording.skips(results).items()
    ]
    return Text(printable("\n".join(lines)), "dim")


def _table(table: Table, gap: str) -> Text:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    lines = []
    for row in (table.header, *table.rows):
        line = Text("  ", "dim" if row is table.header else "")
        for cell, width, is_figure in zip(row, widths, table.are_figures, strict=True):
            line.append(cell.rjust(width) if is_figure else cell.ljust(width), _CELL_STYLES.get(cell)).append(gap)
        line.rstrip()
        lines.append(line)
    return Text("\n").join(lines)


def _machines(report: Report) -> Text:
    """Each once. Merged runs may have several, and then each names its subjects."""
    timed: dict[str, list[str]] = {}
    for subject in report.subjects:
        if machine := (subject.environment or report.environment).machine:
            timed.setdefault(str(machine), []).append(wording.subject_label(report, subject.name, subject.dtype))
    lines = [f"Timed on {machine}" + f": {', '.join(names)}" * (len(timed) > 1) for machine, names in timed.items()]
    return Text(printable("\n".join(lines)))


def _paragraphs(parts: list[Text]) -> Text:
    return Text("\n\n").join(part for part in parts if part)


def _verdict(report: Report) -> Text:
    verdict = (report.verdict.upper(), f"bold {_STYLES[report.verdict]}")
    return Text.assemble(verdict, "  ", printable(wording.summary(report)))

"""What a report says, as plain text. A renderer lays it out, and escapes it for its own format."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from .latency import Interval, Latency, Ratio
from .model import Divergence, Environment, Report, Result, Status, SubjectSummary

Rows = list[tuple[str, str]]  # a label and its value
_COUNTED = {"fail": "broken", "error": "not checked", "pass": "held", "xfail": "expected to fail", "skip": "skipped"}
_WORST_FIRST: tuple[Status, ...] = ("fail", "error", "xfail", "pass", "skip")
CONFORMANCE = {"pass": "right", "fail": "WRONG", "error": "unchecked"}
NOT_APPLICABLE = "Not for this kind of subject"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    @property
    def are_figures(self) -> list[bool]:
        """For each column."""
        return [title not in ("subject", "phase", "laws") for title in self.header]


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a message cannot steer a terminal or break XML."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def subject_label(report: Report, name: str, dtype: str) -> str:
    """With the dtype where the report has several."""
    return f"{name} in {dtype}" if len({each.dtype for each in report.subjects}) > 1 else name


def by_family(results: Iterable[Result]) -> dict[str, list[Result]]:
    families: dict[str, list[Result]] = {}
    for result in results:
        families.setdefault(result.family, []).append(result)
    return families


def skips(results: Sequence[Result]) -> dict[str, list[str]]:
    """The skipped laws by reason, with those that do not apply last. A whole family is `family.*`."""
    laws_by_reason: dict[str, list[str]] = {}
    for family, laws in by_family(results).items():
        skipped = [
            (each.law, (each.reason or "No reason was given.") if each.is_applicable else NOT_APPLICABLE)
            for each in laws
            if each.status == "skip"
        ]
        if len(skipped) == len(laws) > 1 and len({reason for _, reason in skipped}) == 1:
            skipped = [(f"{family}.*", skipped[0][1])]
        for law, reason in dict.fromkeys(skipped):
            laws_by_reason.setdefault(reason, []).append(law)
    return dict(sorted(laws_by_reason.items(), key=lambda item: item[0] == NOT_APPLICABLE))


def problems(report: Report) -> list[list[Result]]:
    """The faults, then each law that could not be checked or is expected to fail."""
    return report.faults + [[result] for result in report.results if result.status in ("error", "xfail")]


def problem_rows(report: Report, result: Result, *others: Result) -> Rows:
    """`failure_rows`, and whose failure it is where the report has several subjects."""
    whose = [("subject", subject_label(report, result.subject, result.dtype))] * (len(report.subjects) > 1)
    return whose + failure_rows(result, *others)


def get_unusual_rows(report: Report) -> Rows:
    """Each unusual design with the spec line that confirms it, and its subject if the report has several."""
    rows: Rows = []
    for result in report.results:
        prefix = f"{result.subject}: " if len({subject.name for subject in report.subjects}) > 1 else ""
        rows += [
            ("unusual", f"{prefix}{design.description} If that is intended, add `{design.confirm}` to the spec.")
            for design in result.unusual
        ]
    return list(dict.fromkeys(rows))


def run_error(report: Report) -> str | None:
    """Why the verdict is not a pass, where no result says so."""
    unexplained = report.verdict == "error" and worst(report.results) != "error"
    unchecked = dict.fromkeys(row.subject for row in report.latency if row.conformance == "error")
    why = f"No law ran on {', '.join(unchecked)}." if unchecked else "No law ran, so nothing was checked."
    return report.error or (why if unexplained else None)


def worst(results: Iterable[Result]) -> Status:
    return min((result.status for result in results), key=_WORST_FIRST.index, default="skip")


def counts(results: Iterable[Result]) -> str:
    """A law counts once, at however many sites it is broken."""
    laws = {(each.subject, each.dtype, each.law, each.statement, str(each.status)) for each in results}
    statuses = Counter(law[-1] for law in laws)
    return ", ".join(f"{statuses[status]} {word}" for status, word in _COUNTED.items() if statuses[status])


def laws_and_gates(results: Sequence[Result]) -> tuple[list[Result], list[Result]]:
    return [each for each in results if each.family != "latency"], by_family(results).get("latency", [])


def summary(report: Report) -> str:
    """What follows the verdict."""
    laws, gates = laws_and_gates(report.results)
    sentences = [report.error, f"Laws: {counts(laws)}." if laws else None]
    sentences.append(f"Latency gates: {counts(gates)}." if gates else None)
    ran = {result.family for result in laws if result.status in ("pass", "xfail")}
    if report.verdict == "pass" and "parity" not in ran and any(each.kind == "decoder" for each in report.subjects):
        sentences.append("Parity did not run: the outputs were not compared with another decoder's.")
    if not report.error:
        sentences.append(run_error(report))
    return " ".join(filter(None, sentences))


def subject_rows(subject: SubjectSummary, results: Sequence[Result]) -> Rows:
    notes = dict.fromkeys([*subject.notes, *(note for result in results for note in result.notes)])
    rows = [("called as", subject.convention), ("runs on", subject.runtime), ("against", subject.against)]
    rows += [("which runs on", subject.against_runtime), ("limits", "; ".join(subject.limits))]
    rows += [(result.law, _divergence(result.divergence)) for result in results if result.divergence]
    return _given(rows + [("note", note) for note in notes])


def environment_rows(environment: Environment) -> Rows:
    packages = ", ".join(f"{name} {version}" for name, version in environment.packages.items())
    rows = [("python", environment.python), ("platform", environment.platform), ("packages", packages)]
    rows += [("profile", environment.profile), ("seed", str(environment.seed))]
    return _given([*rows, ("machine", str(environment.machine or ""))])


def _divergence(found: Divergence) -> str:
    return (
        f"KL divergence {found.kl:.2g}, where the bit width explains {found.explained_kl:.2g}; "
        f"top-token agreement {found.top_token_agreement:.1%} over {found.positions} positions"
    )


def failure_rows(result: Result, *others: Result) -> Rows:
    """`others` are broken by the same fault."""
    rows: list[tuple[str, str | None]] = []
    if evidence := result.evidence:
        rows += [("smallest case", evidence.description), ("observed", evidence.observed)]
        rows += [("first wrong in", evidence.site), ("also wrong in", _other_sites(result, others))]
        rows += [("behaves like", result.cause or "unknown")]
        rows += [("usual fix", result.fix), ("at fault", result.at_fault)]
        rows += [("also breaks", ", ".join(dict.fromkeys(each.law for each in others if each.law != result.law)))]
        rows.append(("replay", evidence.replay))
    if not evidence or result.reason != evidence.observed:
        rows.append(("reason", result.reason))
    return _given(rows)


def _other_sites(result: Result, others: Sequence[Result]) -> str:
    """Such as `self-attention in layers 1-29`."""
    first = result.evidence.site if result.evidence else None
    laws = Counter(each.law for each in (result, *others))
    layers: dict[str, list[int]] = {}
    for each in others:
        if laws[each.law] > 1 and each.evidence and each.evidence.site not in (None, first):
            layers.setdefault(each.site_kind or "", []).extend([] if each.layer is None else [each.layer])
    return "; ".join(kind + _in_layers(sorted(set(numbers))) for kind, numbers in layers.items())


def _in_layers(numbers: Sequence[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f" in layer{'s' * (len(numbers) > 1)} {spans}" if numbers else ""


def _given(rows: Sequence[tuple[str, str | None]]) -> Rows:
    return [(label, value) for label, value in rows if value]


def latency_table(rows: Sequence[Latency], *, named: bool = True) -> Table:
    """`named` adds each row's subject."""
    return _time_table(rows, named, {"time": ["; ".join(map(ratio, row.ratios)) for row in rows]}, tail_intervals=True)


def subject_latency(rows: Sequence[Latency], *, tail_intervals: bool = True) -> tuple[list[Table], list[str]]:
    """One subject's tables and notes. What a ratio compares with is named once, in a note, to keep the rows narrow."""
    others = list(dict.fromkeys(each.to for row in rows for each in row.ratios))
    titles = {f"time {number}" if others[1:] else "time": other for number, other in enumerate(others, 1)}
    columns = {
        title: ["; ".join(_estimate(r.value, r.interval) for r in row.ratios if r.to == other) for row in rows]
        for title, other in titles.items()
    }
    tables = [_time_table(rows, False, columns, tail_intervals), resource_table(rows, named=False)]
    legend = [f'"{title}" is a multiple of the time of {other}' for title, other in titles.items()]
    return [table for table in tables if table.rows], legend + latency_notes(rows)


def _time_table(rows: Sequence[Latency], named: bool, ratios: dict[str, list[str]], tail_intervals: bool) -> Table:
    header = ["subject", "phase", "batch", "prompt", "p50 ms", "p90 ms", "p99 ms", "tokens/s", "cache", *ratios, "laws"]
    cells = [
        [
            *_key(row, named),
            _estimate(row.p50_ms, row.p50_interval_ms),
            _estimate(row.p90_ms, row.p90_interval_ms if tail_intervals else None),
            _estimate(row.p99_ms, row.p99_interval_ms if tail_intervals else None),
            figure(row.tokens_per_second),
            f"{row.cache_speedup:.1f}x" if row.cache_speedup else "",
            *(column[index] for column in ratios.values()),
            CONFORMANCE[row.conformance],
        ]
        for index, row in enumerate(rows)
    ]
    return _without_empty_columns(header, cells)


def resource_table(rows: Sequence[Latency], *, named: bool = True) -> Table:
    """Memory, and where the time goes."""
    header = ["subject", "phase", "batch", "prompt", "peak MB", "predicted: weights + activations + cache"]
    header += ["attention", "feed-forward", "norms", "other"]
    cells = [
        [
            *_key(row, named),
            _megabytes(row.peak_bytes) if row.peak_bytes else "",
            _predicted(row),
            *([f"{share:.0%}" for _, share in row.shares] if row.shares else [""] * 4),
        ]
        for row in rows
        if row.peak_bytes or row.predicted_bytes or row.shares
    ]
    return _without_empty_columns(header, cells)


def latency_notes(rows: Iterable[Latency]) -> list[str]:
    """Each once, with the rows that it is about unless that is all of them."""
    rows, notes = list(rows), []
    for note in dict.fromkeys(note for row in rows for note in row.notes):
        about = [f"{row.phase} {row.batch}x{row.prompt}" for row in rows if note in row.notes]
        notes.append(note if len(about) == len(rows) else f"{', '.join(about)}: {note}")
    return notes


def _key(row: Latency, named: bool) -> list[str]:
    return [row.subject * named, row.phase, str(row.batch), str(row.prompt)]


def _predicted(row: Latency) -> str:
    if not (predicted := row.predicted_bytes):
        return ""
    return f"{_megabytes(predicted.total)} = {' + '.join(_megabytes(size) for _, size in predicted)}"


def _without_empty_columns(header: list[str], rows: list[list[str]]) -> Table:
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return Table([header[index] for index in used], [[row[index] or "-" for index in used] for row in rows])


def figure(value: float) -> str:
    """Three digits or more, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-4 else f"{value:.0g}"


def _megabytes(size: int) -> str:
    return figure(size / 1e6)


def _estimate(value: float | None, interval: Interval | None) -> str:
    if value is None:
        return ""
    return figure(value) + (f" ({figure(interval[0])}-{figure(interval[1])})" if interval else "")


def ratio(found: Ratio) -> str:
    return f"{_estimate(found.value, found.interval)} of {found.to}"

"""A report, arranged for the page."""

from collections import Counter
from typing import NamedTuple

from ..latency import Latency
from ..model import Report, Result
from ..picture import Picture
from ..wording import problems, resource_table


class Implementation(NamedTuple):
    """A column of the table of laws, and a colour in the curves."""

    number: int
    name: str
    dtype: str
    results: list[Result]


class Timing(NamedTuple):
    of: Implementation
    label: str
    rows: list[Latency]

    @property
    def is_wrong(self) -> bool:
        return any(row.conformance == "fail" for row in self.rows)


class Outline:
    def __init__(self, report: Report) -> None:
        self._report = report
        self.implementations = {
            key: Implementation(number, *key, [each for each in report.results if (each.subject, each.dtype) == key])
            for number, key in enumerate(report.implementations, 1)
        }
        self.findings = problems(report)
        self._anchors = {id(each): f"finding-{n}" for n, group in enumerate(self.findings, 1) for each in group}
        self.laws: dict[str, dict[str, Result]] = {}  # by family and by name, the first result of each
        for result in report.results:
            self.laws.setdefault(result.family, {}).setdefault(result.law, result)
        self.timings = self._timings()

    def anchor(self, result: Result) -> str | None:
        return self._anchors.get(id(result))

    def _timings(self) -> list[Timing]:
        groups: dict[tuple[str, str, str], list[Latency]] = {}
        for row in self._report.latency:
            groups.setdefault((row.subject, row.dtype, row.device), []).append(row)
        uses = Counter(name for name, _, _ in groups)
        return [
            Timing(self.implementations[name, dtype], name + f" ({dtype} on {device})" * (uses[name] > 1), rows)
            for (name, dtype, device), rows in groups.items()
        ]

    @property
    def latency(self) -> list[Latency]:
        """With the legend's numbers for names, and the rows of one shape side by side."""
        numbers = {timing.of.name: f"#{timing.of.number}" for timing in reversed(self.timings)}

        def numbered(row: Latency, number: int) -> Latency:
            ratios = [each.model_copy(update={"to": numbers.get(each.to, each.to)}) for each in row.ratios]
            return row.model_copy(update={"subject": f"#{number}", "ratios": ratios})

        rows = [numbered(row, timing.of.number) for timing in self.timings for row in timing.rows]
        return sorted(rows, key=lambda row: (row.phase != "prefill", row.batch, row.prompt))

    @property
    def with_resources(self) -> list[Latency]:
        return [row for row in self.latency if resource_table([row]).rows]

    @staticmethod
    def pictured(group: list[Result]) -> tuple[str, Picture] | None:
        """The group's first picture, with its law."""
        drawn = ((each.law, each.evidence.picture) for each in group if each.evidence and each.evidence.picture)
        return next(drawn, None)

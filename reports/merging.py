"""Several saved runs as one report."""

from collections import Counter
from collections.abc import Mapping

from . import wording
from .latency import Latency
from .model import Report

Key = tuple[str, str]  # a subject's name and dtype


def merge(reports: Mapping[str, Report]) -> Report:
    """The keys are file names. The first report's environment is the merged one's."""
    if not reports:
        raise ValueError("There are no reports to merge.")
    first = next(iter(reports.values()))
    if len(reports) == 1:
        return first
    errors = [f"{file}: {error}" for file, report in reports.items() if (error := wording.run_error(report))]
    merged = Report(environment=first.environment, error="\n".join(errors) or None)
    for file, names in _distinct_names(reports).items():
        report = reports[file]
        for subject in report.subjects:
            environment = subject.environment or report.environment
            own = None if environment == merged.environment else environment
            name = names[subject.name, subject.dtype]
            merged.subjects.append(subject.model_copy(update={"name": name, "environment": own}))
        for result in report.results:
            merged.results.append(result.model_copy(update={"subject": names[result.subject, result.dtype]}))
        merged.latency += [_renamed(row, names) for row in report.latency]
    return merged


def _distinct_names(reports: Mapping[str, Report]) -> dict[str, dict[Key, str]]:
    keys = {file: report.implementations for file, report in reports.items()}
    uses = Counter(key for each in keys.values() for key in each)
    taken = set(uses)
    names: dict[str, dict[Key, str]] = {file: {} for file in reports}
    for file in reports:
        for key in keys[file]:
            name, dtype = key
            while uses[key] > 1 and (name, dtype) in taken:  # an earlier merge may have made this very name
                name += f" ({file})"
            taken.add((name, dtype))
            names[file][key] = name
    return names


def _renamed(row: Latency, names: dict[Key, str]) -> Latency:
    # A ratio gives no dtype, so a name that has several means the earliest.
    others = {name: new for (name, _), new in reversed(names.items())}
    ratios = [each.model_copy(update={"to": others.get(each.to, each.to)}) for each in row.ratios]
    return row.model_copy(update={"subject": names[row.subject, row.dtype], "ratios": ratios})

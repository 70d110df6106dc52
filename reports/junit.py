"""A report as JUnit XML, in the schema that Jenkins and pytest use (junit-10.xsd)."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from . import wording
from .model import Report, Result
from .terminal import render_latency, render_result
from .wording import one_line, printable

_OUTCOMES = {"fail": "failure", "error": "error", "skip": "skipped", "xfail": "skipped"}


def render(report: Report) -> str:
    root = Element("testsuites", name="decodercheck")
    keys = report.implementations
    for key, name in zip(keys, _unique([f"{name} [{dtype}]" for name, dtype in keys]), strict=True):
        root.append(_suite(report, key, name))
    if error := wording.run_error(report):
        # With no case in error, a run that checked nothing would read as green.
        case = _case(SubElement(root, "testsuite", name="decodercheck"), "run")
        SubElement(case, "error", type="error", message=printable(error)).text = printable(error)
    for suite in root:
        _count(suite, tests="testcase", failures="failure", errors="error", skipped="skipped")
    _count(root, tests="testcase", failures="failure", errors="error")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(report: Report, key: tuple[str, str], name: str) -> Element:
    suite = Element("testsuite", name=name)
    subject = next((each for each in report.subjects if (each.name, each.dtype) == key), None)
    results = [each for each in report.results if (each.subject, each.dtype) == key]
    rows = wording.environment_rows((subject and subject.environment) or report.environment)
    rows += [("device", subject.device), *wording.subject_rows(subject, results)] if subject else []
    rows += wording.get_unusual_rows(report.model_copy(update={"results": results}))
    latency = report.latency_of(subject) if subject else []
    rows += [(f"{row.phase}.batch{row.batch}.prompt{row.prompt}.p50_ms", str(row.p50_ms)) for row in latency]
    properties = SubElement(suite, "properties")
    for label, value in rows:
        SubElement(properties, "property", name=one_line(label), value=printable(value))
    for result, case_name in zip(results, _unique([result.law for result in results]), strict=True):
        _add_outcome(_case(suite, case_name), result)
    if latency:
        SubElement(suite, "system-out").text = render_latency(latency).plain
    return suite


def _case(suite: Element, name: str) -> Element:
    # A report holds no durations, and some readers show a missing one as NaN.
    return SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time="0")


def _add_outcome(case: Element, result: Result) -> None:
    if tag := _OUTCOMES.get(result.status):
        outcome = SubElement(case, tag, type=result.status, message=printable(result.reason or result.statement))
        if result.status != "skip":
            outcome.text = render_result(result).plain


def _unique(names: list[str]) -> list[str]:
    """Readers keep one case of a name, and a latency gate has a result for each shape."""
    unique: dict[str, None] = {}
    seen: Counter[str] = Counter()
    for name in map(one_line, names):
        candidate = name
        while candidate in unique:
            seen[name] += 1
            candidate = f"{name} ({seen[name] + 1})"
        unique[candidate] = None
    return list(unique)


def _count(element: Element, **tags: str) -> None:
    for attribute, tag in tags.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))

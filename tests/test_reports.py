import json
import math
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import jsonschema
import pydantic
import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from decodercheck.reports import (
    Environment,
    Evidence,
    Latency,
    Machine,
    Report,
    ReportError,
    Result,
    SubjectSummary,
    files,
    github,
    junit,
    markdown,
    merge,
    read_report,
    terminal,
    write_report,
)
from decodercheck.reports.latency import Bytes, Ratio, Shares
from decodercheck.reports.schema import schema
from decodercheck.reports.wording import one_line, printable

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/stored/report-1.json"
HERE = Environment(python="3.11", platform="Linux", packages={"torch": "2.7"}, profile="quick", seed=0)
TIMED = HERE.model_copy(update={"machine": Machine(processor="Zen", cores=2, threads=2)})
MARKDOWN = MarkdownIt("gfm-like", {"linkify": False})


@pytest.fixture(autouse=True)
def _outside_github(monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)


def result(law="shape.output", status="pass", subject="m", **fields):
    return Result(law=law, statement="It must hold.", subject=subject, dtype="float32", status=status, **fields)


def broken(law="cache.steps", subject="m", message="off by 1", **fields):
    evidence = Evidence(case={}, description="batch 1", observed=message, replay=f"replay {message}")
    return result(law, "fail", subject, reason=message, evidence=evidence, **fields)


def timing(subject="m", to=(), **fields):
    return Latency(
        **{"subject": subject, "dtype": "float32", "device": "cpu", "phase": "prefill", "batch": 1, "prompt": 16}
        | {"conformance": "pass", "p50_ms": 34.4, "tokens_per_second": 465, "samples": 9, "warmups": 1}
        | {"quartiles_ms": (34, 34.4, 35)}
        | {"ratios": [Ratio(to=name, value=1.2, interval=(1.1, 1.3)) for name in to]}
        | fields
    )


def report_of(*results, latency=(), convention="forward(x)", **fields):
    names = dict.fromkeys(each.subject for each in results)
    subjects = [SubjectSummary(name=name, dtype="float32", device="cpu", convention=convention) for name in names]
    fields = {"environment": TIMED if latency else HERE} | fields
    return Report(subjects=subjects, results=list(results), latency=list(latency), **fields)


def benchmark(first="old", second="new"):
    tails = {f"p{rank}_interval_ms": (1119, 1141) for rank in (50, 90, 99)} | {"p90_ms": 1130, "p99_ms": 1130}
    sizes = {"predicted_bytes": Bytes(weights=9**9, activations=9**8, cache=9**7), "peak_bytes": 9**9}
    shares = Shares(attention=0.4, feed_forward=0.3, norms=0.1, other=0.2)
    wrong = {"conformance": "fail", "cache_speedup": 3.2, "shares": shares, "p50_ms": 1130} | tails | sizes
    return report_of(
        result(subject=first),
        result("causal.window", "skip", first, reason="No window is declared."),
        broken(subject=second),
        *(result("latency.prefill", "fail", second, reason=f"Slower at batch {batch}.") for batch in (1, 4)),
        latency=[timing(first, notes=["It was noisy."]), timing(second, [first, "base.json"], **wrong)],
    )


def saying(name, message):
    """Puts the two in every place that a user's text can reach."""
    report = report_of(
        broken(subject=name, message=message, cause=message, notes=[message]),
        result("norm.mean", "skip", name, reason=message),
        result("grad.future", "error", name, reason=message),
        result(subject="other"),
        latency=[timing(name, [name], notes=[message])],
        convention=message,
        error=message,
    )
    report.subjects[0].limits = [message]
    report.subjects[0].device = name
    report.subjects[0].environment = HERE.model_copy(
        update={
            "platform": message,
            "packages": {name: message},
            "machine": Machine(processor=name, cores=1, threads=1),
        }
    )
    return report


def shown(inline):
    return "".join("\n" if each.content == "<br>" and each.type == "html_inline" else each.content for each in inline)


def annotations(report):
    """As the runner reads them."""
    found = []
    for line in github.render(report).splitlines():
        properties, message = line.removeprefix("::error ").split("::", 1)
        pairs = (each.split("=", 1) for each in properties.split(","))
        found.append({name: unquote(value) for name, value in pairs} | {"message": unquote(message)})
    return found


PIECES = [*"|`\\\n\r *_~#$@:&<>[]()!%,-=\x00\x1b\ud800\uffff\u2028", "```", "\n\n# ", "</details>", "&amp;", "%0A"]
PIECES += ["[a](http://b.c)", "![a](b)", "www.a.bc", "@you", "#123", "GH-1", ":smile:", "$x$", "\n::error::", "]]>"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(min_size=1, max_size=3), min_size=1, max_size=6).map("".join)


def with_any_text(test):
    test = example("<script>alert(1)</script>", "a|b")(example("a|b", "<script>alert(1)</script>")(test))
    return seed(0)(settings(max_examples=25, deadline=None, database=None)(given(TEXTS, TEXTS)(test)))


HARMLESS_OUTLINE = [token.type for token in MARKDOWN.parse(markdown.render(saying("name", "message")))]


@with_any_text
def test_text_stays_text_in_markdown(name, message):
    name, message = f"{name}x", f"{message}x"
    tokens = MARKDOWN.parse(markdown.render(saying(name, message)))
    assert [token.type for token in tokens] == HARMLESS_OUTLINE
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert one_line(name) in map(shown, inlines)
    assert printable(message).strip(" ") in map(shown, inlines)
    for part in (part for inline in inlines for part in inline):
        assert part.type in ("text", "code_inline", "strong_open", "strong_close") or part.content == "<br>"
        assert part.type != "text" or not re.search(r"[@#$]|:\w+:|://|www\.|GH-\d", part.content)


@with_any_text
def test_text_stays_text_in_junit(name, message):
    root = ElementTree.fromstring(junit.render(saying(name, message)).encode())
    assert root[0].get("name") == f"{one_line(name)} [float32]"
    outcomes = root.findall(".//testcase/*")
    assert [each.tag for each in outcomes] == ["failure", "skipped", "error", "error"]
    assert {each.get("message") for each in outcomes} == {printable(message)}


@with_any_text
def test_text_stays_text_in_annotations_and_terminals(name, message):
    report = saying(name, message)
    run, fault, error = annotations(report)
    assert run["message"] == printable(message)
    assert set(fault) == {"title", "message"} and fault["title"] == f"FAIL cache.steps of {one_line(name)}"
    assert error["message"].endswith(printable(message))
    assert str(report).replace("\n", "").isprintable()


def test_markdown_puts_the_verdict_first_and_folds_the_rest():
    text = markdown.render(benchmark())
    parts = ["decodercheck: FAIL", "| laws | `old` | `new` |", "FAIL `cache.steps`", "**WRONG**", "<details>", "window"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert "| subject | `new` |" in text and "| torch" not in text.partition("<details>")[0]


def test_markdown_fits_a_comment():
    report = report_of(*(broken(f"cache.law{number}", message="é" * 3000) for number in range(40)))
    text = markdown.render(report)
    assert len(text.encode()) <= markdown.COMMENT_BYTES
    assert "40 broken" in text and "`cache.law0`" in text and "left out" in text
    assert text.count("<details>") == text.count("</details>")
    assert "left out" not in markdown.render(report, markdown.SUMMARY_BYTES)


def test_junit_has_a_suite_for_each_subject_and_a_named_case_for_each_result():
    root = ElementTree.fromstring(junit.render(benchmark()))
    assert root.attrib == {"name": "decodercheck", "tests": "5", "failures": "3", "errors": "0"}
    assert [(suite.get("tests"), suite.get("skipped")) for suite in root] == [("2", "1"), ("3", "0")]
    names = [case.get("name") for case in root[1].iter("testcase")]
    assert names == ["cache.steps", "latency.prefill", "latency.prefill (2)"]
    assert root[0].find(".//property[@name='prefill.batch1.prompt16.p50_ms']").get("value") == "34.4"
    assert "WRONG" in root[1].findtext("system-out")


@pytest.mark.parametrize(
    "report",
    [
        report_of(),
        report_of(error="No file."),
        report_of(result(), error="No file."),
        report_of(result(status="skip")),
        report_of(result(), result("cache.steps", "error")),
        Report(environment=HERE, results=[broken()]),
    ],
)
def test_what_did_not_pass_never_reads_as_green(report):
    root = ElementTree.fromstring(junit.render(report))
    assert int(root.get("failures")) + int(root.get("errors")) == len(annotations(report)) == 1
    assert "PASS" not in markdown.render(report)
    assert merge({"good.json": report_of(result()), "bad.json": report}).verdict == report.verdict


def test_an_expected_failure_is_no_alarm():
    report = report_of(result(), result("cache.steps", "xfail", reason="Known."))
    assert github.render(report) == ""
    assert ElementTree.fromstring(junit.render(report)).find(".//skipped").get("type") == "xfail"


def test_one_annotation_for_each_fault():
    (found,) = annotations(report_of(broken(), broken("cache.padded", follows_from="cache.steps")))
    assert "also breaks: cache.padded" in found["message"]


@pytest.mark.parametrize(
    ("subject", "file"),
    [
        ("a,b.py:build", "src/a,b.py"),
        ("a,b.py,key=value", "src/a,b.py"),
        ("./a,b.py (before.json)", "src/a,b.py"),
        ("hf:a,b.py", None),
        (f"{__file__}:build", None),
        ("x" * 5000, None),
    ],
    ids=range(6),
)
def test_an_annotation_is_on_the_targets_file(subject, file, tmp_path, monkeypatch):
    Path("src").mkdir()
    Path("src/a,b.py").touch()
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.chdir("src")
    assert annotations(report_of(broken(subject=subject)))[0].get("file") == file


def test_inert_text_cannot_guess_its_token():
    stop, line, resume = github.inert("::error::x").splitlines()
    assert (line, resume) == ("::error::x", f"::{stop.removeprefix('::stop-commands::')}::")
    assert stop not in github.inert("::error::x")


def test_one_report_merges_to_itself():
    assert merge({"a.json": report_of(error="No file.")}) == report_of(error="No file.")


def test_merging_tells_clashing_subjects_apart():
    after = benchmark(second="newer")
    after.environment = TIMED.model_copy(update={"machine": Machine(processor="Arm", cores=1, threads=1)})
    merged = merge({"a.json": benchmark(), "b.json": after})
    assert [each.name for each in merged.subjects] == ["old (a.json)", "new", "old (b.json)", "newer"]
    assert [len(merged.results_of(each)) for each in merged.subjects] == [2, 3, 2, 3]
    assert [each.to for each in merged.latency_of(merged.subjects[3])[0].ratios] == ["old (b.json)", "base.json"]
    assert [each.environment for each in merged.subjects] == [None, None, after.environment, after.environment]
    assert "Timed on Arm, 1 thread on 1 core: old (b.json), newer" in str(merged)
    assert after.results[0].subject == "old"
    again = merge({"all.json": merged, "a.json": benchmark(), "b.json": after})
    assert len({each.name for each in again.subjects}) == 8


def test_merging_names_the_runs_that_checked_nothing():
    runs = {"a": report_of(result()), "b": report_of(error="No file."), "c": report_of(result(status="skip"))}
    assert merge(runs).error == "b: No file.\nc: No law ran, so nothing was checked."


GOOD = STORED.read_text()
UNREADABLE = {
    "is empty": b" \n",
    "is truncated: EOF": GOOD[:300].encode() + b"\n",
    "is truncated. ": '{"error": "é'.encode()[:-1],
    "is not JSON": b"<html>",
    "recursion": b"[" * 5000,
    "UTF-16": GOOD.encode("utf-16"),
    "not UTF-8": GOOD.encode("utf-16-le"),
    "conflict markers": GOOD.replace("\n", "\n<<<<<<< HEAD\n", 1).encode(),
    "not a report": b"{}",
    "no schema_version": b"[1]",
    "Upgrade": b'{"schema_version": 2}',
    "wrong field, results.0.status": GOOD.replace('"pass"', '"fine"').encode(),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_report_names_the_file_and_the_cause(cause):
    Path("base.json").write_bytes(UNREADABLE[cause])
    with pytest.raises(ReportError, match=rf"\Abase\.json .*{re.escape(cause)}.*\Z"):
        read_report("base.json")


def test_a_path_that_holds_no_report():
    with Path("huge.json").open("wb") as file:
        file.truncate(files.LARGEST_BYTES + 1)
    causes = {"a\nb": r"no file a\\nb", ".": "a folder", "huge.json": "256 MiB", "huge.json/x": "Cannot read"}
    for path, cause in causes.items():
        with pytest.raises(ReportError, match=cause):
            read_report(path)


def test_a_bom_and_crlf_read_as_clean():
    Path("base.json").write_bytes(GOOD.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_report("base.json") == read_report(STORED)


def test_any_report_is_written_as_strict_json_and_read_back():
    report = saying("caf\udce9", "é\ud800")
    report.results[0].ratio = math.inf
    report.latency[0].ratios = [Ratio(to="m", value=math.nan, interval=(-math.inf, math.inf))]
    write_report(report, "out.json", "json")
    jsonschema.validate(json.loads(Path("out.json").read_bytes(), parse_constant=pytest.fail), schema())
    again = read_report("out.json")
    assert again.results[0].ratio == math.inf and math.isnan(again.latency[0].ratios[0].value)
    assert str(again) == str(report)


@pytest.mark.parametrize(("kind", "render"), [("junit", junit.render), ("markdown", markdown.render)])
def test_a_written_report_replaces_the_last(kind, render):
    for report in (report_of(error="No file."), benchmark()):
        write_report(report, "out/report", kind)
    assert [path.read_text("utf-8") for path in Path("out").iterdir()] == [render(benchmark())]


def test_a_step_summary_is_added_to_and_kept_within_its_limit(tmp_path, monkeypatch):
    summary = tmp_path / "summary"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    summary.write_text("earlier")
    write_report(benchmark(), "summary", "markdown")
    assert summary.read_text("utf-8") == f"earlier\n\n{markdown.render(benchmark())}"
    for room, has_verdict in ((500, True), (5, False)):
        summary.write_text("x" * (markdown.SUMMARY_BYTES - room))
        write_report(benchmark(), summary, "markdown")
        assert summary.stat().st_size <= markdown.SUMMARY_BYTES
        assert (b"FAIL" in summary.read_bytes()) == has_verdict


@pytest.mark.skipif(
    f"pydantic=={pydantic.VERSION}" not in (ROOT / "constraints.txt").read_text().split(),
    reason="Releases of pydantic word one schema differently.",
)
def test_the_committed_schema_is_current():
    assert json.loads((ROOT / "docs/report.schema.json").read_text()) == schema(), "Run `make schema`."


def test_stored_and_fresh_reports_fit_the_schema():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/report.schema.json").read_text()))
    write_report(benchmark(), "bench.json", "json")
    write_report(report_of(error="No file."), "error.json", "json")
    for path in [*STORED.parent.glob("*.json"), *Path().glob("*.json")]:
        fields = json.loads(path.read_text())
        validator.validate(fields)
        assert not validator.is_valid(fields | {"verdict": "fine"})


def test_a_benchmark_is_short_and_narrow():
    long = "hf:some-organisation/" + "a-long-name" * 4
    text = terminal.render(benchmark(first=long))
    assert max(map(len, text.plain.splitlines())) <= 120
    assert (text.plain.count(long), text.plain.count("Zen"), text.plain.count("subject         new")) == (2, 1, 3)
    assert "SKIP" not in text.plain and "1 held, 1 skipped" in text.plain and "It was noisy." in text.plain
    assert ("WRONG", "bold red") in [(text.plain[span.start : span.end], span.style) for span in text.spans]


def test_a_benchmark_says_why_a_gate_did_not_run():
    gate = result("latency.decode", "skip", reason="The baseline lacks this shape.")
    assert "The baseline lacks this shape." in str(report_of(result(), gate, latency=[timing()]))


def test_figures_are_aligned_to_the_right():
    header, *rows = terminal.render_latency([timing(prompt=16), timing(prompt=2048)]).plain.splitlines()
    assert [row[: header.index("prompt") + 6][-4:] for row in rows] == ["  16", "2048"]


def test_a_check_collapses_what_does_not_apply_and_wraps_the_calling_convention():
    reasons = {"kernel.tiles": "kernels", "kernel.edges": "native decoders", "shape.width": "hidden states"}
    others = [result(law, "skip", reason=f"For {kind}.", is_applicable=False) for law, kind in reasons.items()]
    window = result("causal.window", "skip", reason="No window is declared.")
    text = str(report_of(result(), *others, window, convention="keep is [batch, keys]; " * 12))
    assert "No window is declared.\nNot for this kind of subject: shape.width, kernel.*\n" in text
    assert text.count("kernel") == 1 and max(map(len, text.splitlines())) <= 120


def test_reports_need_no_torch():
    code = "import sys\nfrom decodercheck.reports import github, junit, markdown, schema\nprint('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"

import os
import re
import shutil

import matplotlib
import pytest
from playwright.sync_api import sync_playwright

import decodercheck
from decodercheck import demo
from decodercheck.faults import FAULTS
from decodercheck.reports import Latency, Machine, Report, Result
from decodercheck.reports.page import render

HOSTILE = "_<script>alert(1)</script>\"'><img src=x> a|b $x$ {{ 7 }} 模型 \x1b[31m\ud800" + "w" * 300
SPELT_OUT = HOSTILE.replace("\x1b", r"\x1b").replace("\ud800", r"\ud800")


def check(subject):
    return decodercheck.check(subject, laws=["causal.future", "cache.chunked", "cross"], profile="quick", save_to=None)


def timed(subject, conformance, prompts):
    return [
        Latency(
            quartiles_ms=(1, 1, 1),
            **{"subject": "", "dtype": subject.dtype, "device": "cpu", "phase": phase, "batch": 1, "prompt": prompt},
            **{"p50_ms": prompt / 2, "p50_interval_ms": (prompt / 2.1, prompt / 1.9), "peak_bytes": 10**8},
            **{"conformance": conformance, "tokens_per_second": 2000, "samples": 50, "warmups": 5},
        ).model_copy(update={"subject": subject.name})
        for phase in ("prefill", "decode")
        for prompt in prompts
    ]


def renamed(report, name):
    report = report.model_copy(deep=True)
    report.subjects[0].name, report.subjects[0].notes = name, [name]
    for result in report.results:
        result.subject = name
        if evidence := result.evidence:
            evidence.observed = evidence.replay = evidence.picture.lines[0].label = evidence.picture.case = name
    return report


@pytest.fixture(scope="module")
def reports():
    right, wrong = check(demo.correct), renamed(check(demo.faulty), HOSTILE)
    [good], [bad] = right.subjects, wrong.subjects
    bad.environment = right.environment.model_copy(update={"machine": Machine(processor="Z80", cores=1, threads=1)})
    gates = [
        Result(law="latency.decode", statement="No slower.", subject=good.name, dtype=good.dtype, **outcome)
        for outcome in ({"status": "fail", "reason": "At prompt 16 it is slower."}, {"status": "pass"})
    ]
    bench = {"subjects": [good, bad], "results": right.results + wrong.results + gates}
    bench["latency"] = timed(good, "pass", [16, 64, 2048]) + timed(bad, "fail", [16, 64])
    return {
        "pass": right,
        "fail": check(FAULTS["SeesNextToken"].build(layer=1)),
        "bench": right.model_copy(update=bench),
        "one shape": wrong.model_copy(update={"latency": timed(bad, "fail", [64])}),
        "error": Report(environment=right.environment).model_copy(update={"error": HOSTILE}),
    }


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser, reports, tmp_path):
    """On a phone. Any console message, script error or request fails the test."""
    page, file, trouble = browser.new_page(viewport={"width": 375, "height": 700}), tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, trouble.append)
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request))

    def open_page(name):
        file.write_bytes(render(reports[name]).encode())
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        return page

    yield open_page
    page.close()
    assert not trouble


@pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["pass", "fail", "bench", "one shape", "error"])
@pytest.mark.lengthy
def test_a_page_leads_with_its_verdict_and_fits_a_phone(open_page, reports, name):
    page = open_page(name)
    assert page.inner_text("h1").endswith(reports[name].verdict.upper())
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator("script, img").count() == 0
    assert (SPELT_OUT in page.inner_text("header")) == (name not in ("pass", "fail"))


def test_a_broken_law_links_to_its_fault_and_its_picture(open_page):
    page = open_page("fail")
    page.locator(".families a", has_text="chunked").click()
    assert "causal.future" in page.inner_text(":target h3")
    assert page.locator(":target .influence td.broken").count() == 11


def test_a_benchmark_marks_the_wrong_subject_everywhere(open_page):
    page = open_page("bench")
    assert ["WRONG" in each for each in page.locator(".curves .key li").all_inner_texts()] == [False, True]
    assert page.locator("svg .s1 [stroke-dasharray]").count() and not page.locator("svg .s0 [stroke-dasharray]").count()
    rows = page.locator(".figures tbody tr").all_inner_texts()
    assert len(rows) == 20 and all(("WRONG" in row) == ("#2" in row) for row in rows)
    assert "At prompt 16 it is slower." in page.inner_text("#findings")
    assert "Z80" in page.inner_text("#subjects") and "Z80" not in page.inner_text("#environment")


def test_dark_differs_from_light_in_the_curves_too(open_page):
    page, parts = open_page("bench"), {"html": "backgroundColor", "svg text": "fill", "svg .s0 > path": "stroke"}

    def colours(scheme):
        page.emulate_media(color_scheme=scheme)
        read = "([part, property]) => getComputedStyle(document.querySelector(part))[property]"
        return [page.evaluate(read, list(part)) for part in parts.items()]

    assert all(light != dark for light, dark in zip(colours("light"), colours("dark"), strict=True))


def test_the_same_report_gives_the_same_bytes_whatever_matplotlibs_settings(reports):
    first = render(reports["bench"])
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        settings = matplotlib.rcParams.copy()
        assert render(reports["bench"]) == first
        assert dict.__eq__(matplotlib.rcParams, settings)
    ids = re.findall(r' id="([^"]+)"', first)
    assert len(ids) == len(set(ids))

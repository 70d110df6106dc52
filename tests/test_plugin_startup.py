"""The plugin beside a project's own options and layout, and under pytest's test selection."""

import shutil
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  # see test_plugin.py
from helpers import EXAMPLES

from decodercheck import read_report

TARGET = "tiny_gpt.py:build"
TABLE = f'[tool.decodercheck]\ntargets = "{TARGET}"\nprofile = "quick"\nlaws = ["shape.dtype", "padding.amount"]\n'
DECORATED_TESTS = f"""
import decodercheck

@decodercheck.parametrize_with_laws("{TARGET}", laws=["shape.dtype", "padding.amount"], profile="quick")
def test_decoder(law):
    law()

def test_other():
    assert 1 + 1 == 2
"""
OWN_OPTIONS = """
def pytest_addoption(parser):
    parser.addoption("--decoder", default="greedy")
    parser.addoption("--decoder-seed", default="own")
    parser.addoption("--decoder-layers", default=2)
"""
OWN_TEST = "def test_own(pytestconfig): print('decoder is', pytestconfig.getoption('decoder'))"


@pytest.fixture
def project(pytester):
    shutil.copy(EXAMPLES / "tiny_gpt.py", pytester.path)
    return pytester


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-k", "padding"], {"failed": 1, "deselected": 2}),
        (
            ["--deselect", "test_decorated.py::test_decoder[tiny_gpt.py:build-shape.dtype]"],
            {"failed": 1, "passed": 1, "deselected": 1},
        ),
        (["test_decorated.py::test_decoder[tiny_gpt.py:build-padding.amount]"], {"failed": 1}),
        (["-m", "decodercheck"], {"passed": 1, "skipped": 1, "deselected": 1}),
        (["-k", "other"], {"passed": 1, "deselected": 2}),
    ],
)
def test_a_selection_of_only_skipped_laws_fails(project, arguments, expected):
    write_files({"test_decorated.py": DECORATED_TESTS})
    project.runpytest(*arguments).assert_outcomes(**expected)


def test_each_decoder_needs_a_selected_law_that_runs(project):
    write_files({"pyproject.toml": TABLE})
    targets = ["--decoder", TARGET, "--decoder", "reference:gpt2"]
    result = project.runpytest(*targets, "-k", "padding", "--decoder-json=report.json")
    result.assert_outcomes(failed=1, passed=1, deselected=2)
    result.stdout.fnmatch_lines([f"*No selected law can run on {TARGET}*"])
    assert read_report("report.json").verdict == "error"
    assert project.runpytest(*targets, "--lf").ret == 1


def test_a_bad_option_under_xdist_is_not_a_crash(project):
    write_files({"pyproject.toml": TABLE})
    result = project.runpytest_subprocess("-n1", "--decoder-law=absent")
    output = result.stdout.str() + result.stderr.str()
    assert result.ret == 2 and "absent" in output
    assert "crashed" not in output and "INTERNALERROR" not in output


@pytest.mark.lengthy
def test_a_selection_of_only_skipped_laws_fails_under_xdist(project):
    write_files({"pyproject.toml": TABLE})
    project.runpytest_subprocess("-n2", "-k", "padding").assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("files", "directory", "arguments", "law_count"),
    [
        ({"tests/pytest.ini": ""}, ".", ["tests"], 1),
        ({"tests/pytest.ini": ""}, "tests", [], 1),
        ({"tests/pyproject.toml": "[tool.pytest.ini_options]\nminversion = '8'"}, "tests", [], 1),
        ({"ci/pytest.ini": ""}, ".", ["-c", "ci/pytest.ini"], 1),
        ({"tests/pyproject.toml": "[project]\nname = 'other'\n[tool.pytest.ini_options]"}, "tests", [], 0),
    ],
)
def test_the_table_is_found_from_another_rootdir(project, monkeypatch, files, directory, arguments, law_count):
    write_files({"pyproject.toml": TABLE, "tests/test_one.py": "def test_one(): assert 1 + 1 == 2"} | files)
    monkeypatch.chdir(directory)
    project.runpytest(*arguments).assert_outcomes(passed=1 + law_count, skipped=law_count)


@pytest.mark.parametrize("module", ["conftest.py", "tests/conftest.py", "own_plugin.py"])
def test_a_project_keeps_its_own_decoder_option(project, module):
    write_files({module: OWN_OPTIONS, "tests/test_own.py": OWN_TEST})
    project.syspathinsert()
    arguments = ["-s", "-p", "own_plugin"] if module == "own_plugin.py" else ["-s"]
    project.runpytest(*arguments).stdout.fnmatch_lines(["*decoder is greedy", "*1 passed*"])
    arguments += [
        "--decoder",
        "beam",
        "--decoder-seed",
        "text",
        "--decodercheck",
        TARGET,
        "--decoder-law",
        "shape.dtype",
    ]
    project.runpytest(*arguments).stdout.fnmatch_lines(["*decoder is beam", "*2 passed*"])


@pytest.mark.parametrize("arguments", [["--decoder"], ["--decoder", "-q", "checks"], ["--decoder", "checks"]])
def test_a_project_keeps_its_own_decoder_flag(project, arguments):
    directory = "checks" if "checks" in arguments else "tests"
    conftest = 'def pytest_addoption(parser): parser.addoption("--decoder", action="store_true")'
    write_files({f"{directory}/conftest.py": conftest, f"{directory}/test_own.py": OWN_TEST})
    project.runpytest("-s", *arguments).stdout.fnmatch_lines(["*decoder is True"])


def test_an_option_of_a_conftest_loaded_during_collection_keeps_its_default(project):
    write_files({"tests/unit/conftest.py": OWN_OPTIONS, "tests/unit/test_own.py": OWN_TEST})
    project.runpytest("-s").stdout.fnmatch_lines(["*decoder is greedy", "*1 passed*"])


def test_an_option_value_is_not_taken_for_a_test_path(project):
    conftest = 'def pytest_addoption(parser): parser.addoption("--slow", action="store_true")'
    write_files({"pytest.ini": "[pytest]\ntestpaths = checks", "checks/conftest.py": conftest})
    project.runpytest("--decoder", TARGET, "--decoder-law", "shape.dtype", "--slow").assert_outcomes(passed=1)


def test_the_table_applies_to_a_listed_target_however_it_is_passed(project):
    write_files({"pyproject.toml": TABLE + 'xfail = { "shape.dtype" = "stale" }'})
    result = project.runpytest("--decoder", f"./{TARGET}", "--decoder", "reference:gpt2", "-k", "shape.dtype")
    result.assert_outcomes(failed=1, passed=1, deselected=2)
    result.stdout.fnmatch_lines(["FAILED*tiny_gpt*"])


def test_a_requirement_is_checked_when_only_a_test_file_is_named(project):
    write_files({"pyproject.toml": TABLE, "test_one.py": "def test_one(): assert 1 + 1 == 2"})
    project.runpytest("test_one.py", "--decoder-require=padding.amount").assert_outcomes(passed=2, failed=1)


def test_the_baseline_of_a_deselected_test_is_not_overwritten(project):
    write_files({"test_decorated.py": DECORATED_TESTS.replace("profile=", 'baseline="base.json", profile=')})
    project.runpytest(
        "--decoder", TARGET, "--decoder-law=shape.dtype", "--ignore=test_decorated.py", "--decoder-json=base.json"
    )
    baseline = Path("base.json").read_text()
    assert project.runpytest("-k", "other", "--decoder-json=base.json").ret == 2
    assert Path("base.json").read_text() == baseline

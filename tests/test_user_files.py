"""Nothing of the user's is overwritten, and no stranger's code is run."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import EXAMPLES
from test_cli import STORED, run

from decodercheck import DecoderCheckError, counterexample, read_report, replay, write_report
from decodercheck.outputs import KINDS


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        ("json", "ckpt.pt", b"PK\x03\x04\xff\xfe"),
        ("json", "config.json", b'{"schema_version": 1, "environment": "production", "verdict": "pass"}'),
        ("markdown", "README.md", "# My model\n\n## \N{WHITE HEAVY CHECK MARK} decodercheck: PASS\n".encode()),
        ("html", "index.html", b"<!doctype html><title>decodercheck</title>"),
        ("junit", "junit.xml", b'<?xml version="1.0"?><testsuites name="pytest tests">'),
    ],
)
def test_a_report_does_not_replace_another_file(kind, name, content):
    Path(name).write_bytes(content)
    done = run("check", "reference:gpt2", f"--{kind}", name)
    assert done.exit_code == 2 and "would be lost" in done.stderr
    with pytest.raises(ValueError, match="would be lost"):
        write_report(read_report(STORED / "report-1.json"), name, kind)
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_replaces_an_empty_file_and_an_earlier_report(kind):
    path = Path("report")
    path.touch()
    write_report(read_report(STORED / "report-1.json"), path, kind)
    expected = path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + expected.replace(b"\n", b"\r\n")[:-30])
    write_report(read_report(STORED / "report-1.json"), path, kind)
    assert path.read_bytes() == expected


def test_a_report_replaces_one_that_a_formatter_has_sorted():
    Path("r.json").write_text(json.dumps(json.loads((STORED / "bench-1.json").read_text()), sort_keys=True))
    assert run("report", STORED / "report-1.json", "--json", "r.json").exit_code == 1
    assert not read_report("r.json").latency


def save_counterexample(**fields):
    saved, draws = counterexample.load(STORED / "counterexample-1.safetensors")
    return saved.model_copy(update={"spec": None, **fields}).save(draws, Path.cwd())


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    for path in ("outside.py", "project/.venv/site-packages/installed.py"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir("project")
    Path("link.py").symlink_to("../outside.py")
    shutil.copy(EXAMPLES / "tiny_gpt.py", "own_gpt.py")


@pytest.mark.parametrize(
    "target",
    [
        "../outside.py:build",
        "link.py:build",
        "outside:build",
        ".venv/site-packages/installed.py:build",
        "os:getcwd",
        "../impl.cpp",
        "impl.cpp,flags=-O0",
        "hf:local/model,trust_remote_code=true",
    ],
)
@pytest.mark.parametrize("field", ["target", "against"])
def test_replay_runs_no_code_from_outside_the_working_directory(field, target, project_directory):
    with pytest.raises(DecoderCheckError, match=f"If you trust it, pass it as --{field}"):
        replay(save_counterexample(**{field: target}))
    assert not Path("../imported").exists()


@pytest.mark.parametrize("target", ["own_gpt.py:build_with_fault", "own_gpt:build_with_fault"])
def test_replay_imports_the_projects_own_code(target, project_directory):
    assert replay(save_counterexample(target=target)).verdict == "fail"

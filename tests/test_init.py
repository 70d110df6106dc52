import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import EXAMPLES
from typer.testing import CliRunner

from decodercheck import runner, scaffolding, workflow
from decodercheck.cli import app

WORKFLOW = Path(".github/workflows/decodercheck.yml")
FEW = ["causal.future", "cache.chunked"]
ODD = """
import styles

class Odd(styles.Model):
    def forward(self, batch: dict, *, temperature=1.0):
        return super().forward(batch["ids"])
"""


@pytest.fixture
def project(pytester):
    shutil.copy(EXAMPLES / "tiny_gpt.py", pytester.path)
    return pytester


@pytest.fixture
def few_laws(monkeypatch):
    monkeypatch.setattr(scaffolding, "check", lambda *given, **more: runner.check(*given, laws=FEW, **more))


def init(target):
    return CliRunner().invoke(app, ["init", target])


def run_few(project, *arguments):
    return project.runpytest(*arguments, "-k", " or ".join(FEW))


def job():
    return yaml.safe_load(WORKFLOW.read_text())["jobs"]["laws"]


def test_a_correct_decoder_passes_from_any_folder_until_a_law_is_skipped(project, monkeypatch):
    project.mkdir("tests")
    done = init(f"{project.path}/tiny_gpt.py:build")
    assert done.exit_code == 0 and "pytest tests/test_decodercheck.py" in done.stdout
    assert '"./tiny_gpt.py:build"' in Path("tests/test_decodercheck.py").read_text()
    monkeypatch.chdir(project.mkdir("elsewhere"))
    skipped = "padding.amount"
    project.runpytest("..", "-k", f"cache.steps or {skipped}").assert_outcomes(passed=1, skipped=1)
    (project.path / "tiny_gpt.py").write_text("from styles import Model as build")  # which has no cache
    done = run_few(project, "..")
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["*It is required, but could not run*"])


def test_a_faulty_decoder_fails_and_its_name_stays_text(project, few_laws):
    name = 'it\'s "a" \\n ${{ x }} $(y) {z}.py'
    Path("tiny_gpt.py").rename(name)
    assert "1 did not hold" in init(f"{name}:build_with_fault").stdout
    assert "${{ x }}" not in WORKFLOW.read_text()
    done = run_few(project)
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["*FAIL cache.chunked*"])


def test_an_adapter_fails_until_it_is_filled_in(project):
    project.makepyfile(odd=ODD)
    assert init("odd.py:Odd").exit_code == 0
    adapter = Path("decodercheck_adapter.py")
    text = adapter.read_text()
    assert "Odd.forward(batch: dict, *, temperature=1.0)" in text and "cannot be called" in text
    done = run_few(project)
    done.assert_outcomes(failed=2)
    done.stdout.fnmatch_lines(["*Fill in Wrapper.forward*"])
    adapter.write_text(text.replace("raise NotImplementedError", 'return self.model({"ids": tokens})  #'))
    project.runpytest("-k", "causal.future or residual.equation").assert_outcomes(passed=2)


@pytest.mark.parametrize("target", ["missing.py:build", "broken.py:build", "raises.py:build", "tiny_gpt.py:nothing"])
def test_a_bad_target_writes_nothing(project, target):
    project.makepyfile(broken="import no_such_package", raises="def build(): 1 / 0")
    before = set(project.path.iterdir())
    done = init(target)
    assert done.exit_code == 2 and done.stderr.lstrip().startswith("ERROR")
    assert {path.name for path in set(project.path.iterdir()) - before} <= {"__pycache__"}


def test_nothing_is_overwritten(project, few_laws):
    Path("test_decodercheck.py").write_text("mine")
    WORKFLOW.parent.mkdir(parents=True)
    WORKFLOW.symlink_to(project.path / "nowhere")
    done = init("tiny_gpt.py:build")
    assert (done.exit_code, done.stdout.count("left "), done.stdout.count("wrote ")) == (0, 2, 0)
    assert Path("test_decodercheck.py").read_text() == "mine" and not Path("nowhere").exists()


def test_a_file_that_cannot_be_written_exits_2(project, few_laws):
    Path(".github").touch()
    done = init("tiny_gpt.py:build")
    assert done.exit_code == 2 and "wrote  test_decodercheck.py" in done.stdout and "Cannot write" in done.stderr


def test_the_workflow_goes_to_the_top_of_the_repository(project, few_laws, monkeypatch):
    project.mkdir(".git")
    monkeypatch.chdir(project.mkdir('a: "b" ${{ c }}'))
    monkeypatch.setattr(scaffolding, "installed_source", lambda: None)
    assert "DECODERCHECK_SOURCE" in init("reference:gpt2").stdout
    monkeypatch.chdir(project.path)
    assert job()["defaults"]["run"]["working-directory"] == "a: \"b\" ${{ '${{' }} c }}"
    install = job()["steps"][2]
    assert install["env"] == {"DECODERCHECK_SOURCE": ""} and "vars." not in WORKFLOW.read_text()
    monkeypatch.setenv("DECODERCHECK_SOURCE", "")
    done = project.run("bash", "-ec", install["run"])
    assert done.ret == 1 and "Set DECODERCHECK_SOURCE in this workflow file" in done.stdout.str()


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("https://me:secret@example.org/a/b.git?token=secret", "git+https://example.org/a/b.git@1f"),
        ("ssh://git@example.org/a/b.git", "git+ssh://git@example.org/a/b.git@1f"),
        ("file:///home/me/b", None),
    ],
)
def test_the_source_has_no_credentials(monkeypatch, url, source):
    origin = json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "1f"}})
    monkeypatch.setattr(workflow.metadata, "distribution", lambda name: SimpleNamespace(read_text=lambda _: origin))
    assert workflow.installed_source() == source

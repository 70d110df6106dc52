import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import EXAMPLES
from typer.testing import CliRunner

from decodercheck import read_report
from decodercheck.cli import app
from decodercheck.laws import all_laws

STORED = Path(__file__).parent / "stored"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_demo():
    done = run("demo")
    assert done.exit_code == 0
    assert "PASS  Laws" in done.stdout and "FAIL cache.chunked" in done.stdout and "chunks [1, 2]" in done.stdout


def test_laws():
    assert [line.split()[0] for line in run("laws").stdout.splitlines()] == list(all_laws())


def test_a_pass_and_its_json():
    assert run("check", "reference:gpt2", "--profile", "quick", "--json", "out/report.json").exit_code == 0
    report = json.loads(Path("out/report.json").read_text())
    assert {"schema_version", "verdict", "environment", "results", "latency"} <= set(report)
    assert report["verdict"] == "pass"
    assert {"law": "shape.output", "status": "pass", "layer": None, "cause": None}.items() <= report["results"][
        0
    ].items()


def test_the_printed_command_replays_the_failure():
    done = run("check", f"{EXAMPLES}/tiny_gpt.py:build_with_fault", "--law", "cache", "--save-to", "my cases")
    assert done.exit_code == 1
    command = next(shlex.split(line)[2:] for line in done.stdout.splitlines() if line.startswith("  replay"))
    again = run(*command)
    assert again.exit_code == 1
    assert next(line for line in done.stdout.splitlines() if "observed" in line) in again.stdout
    assert run(*command[:2], "--target", f"{EXAMPLES}/tiny_gpt.py:build").exit_code == 0


def test_stored_files_of_format_1_still_open():
    for file in (STORED / "report-1.json", STORED / "bench-1.json"):
        fields = read_report(file).model_dump_json(exclude_unset=True, exclude={"unusual"})
        assert json.loads(fields) == json.loads(file.read_text())
    assert run("replay", STORED / "counterexample-1.safetensors").exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check missing.py:build", "There is no file missing.py"),
        ("check missing.onnx", "no such file"),
        ("check bad.py", "file.py:factory"),
        ("check bad.py:nope", "Name one of: raises"),
        ("check bad.py:raises", "raised ValueError: no checkpoint (bad.py, line 2)"),
        ("check bad.py:exits", "raised SystemExit"),
        ("check bad.py:number", "A int is not a decoder"),
        ("check bad.py:nothing", "returned NoneType"),
        ("check no.such.module:build", "No module named 'no'"),
        ("check reference:gpt5", "original, gpt2, llama"),
        ("check reference:huge.toml", "past the limit"),
        ("check reference:gpt2 --spec odd.toml", "does not split into 4 heads"),
        ("check reference:gpt2 --law casual", "No law matches 'casual'"),
        ("check reference:gpt2 --dtype int8", "Choose from float32"),
        ("check reference:gpt2 --profile fast", "Choose from quick"),
        ("check reference:gpt2 --device abacus", "cannot be used"),
        ("check reference:gpt2 --xfail cache", "needs a reason"),
        ("check reference:gpt2 --max-length 99999999", "131,072"),
        ("replay missing.safetensors", "There is no file"),
        ("replay bad.py", "not a whole counterexample"),
    ],
)
def test_bad_input_exits_2_with_the_cause(arguments, message):
    Path("bad.py").write_text(
        "def raises():\n    raise ValueError('no checkpoint')\ndef exits():\n    raise SystemExit(0)\n"
        "def number():\n    return 3\ndef nothing():\n    pass\n"
    )
    Path("odd.toml").write_text("width = 30\nheads = 4\n")
    Path("huge.toml").write_text("width = 65536\nlayers = 100\n")
    done = run(*arguments.split(), "--json", "out.json")
    assert done.exit_code == 2
    assert message in done.stderr and "Traceback" not in done.stderr
    assert read_report("out.json").verdict == "error"


def test_users_text_stays_text():
    Path("bad.py").write_text("def build():\n    raise ValueError('[bold]x[/nope] \\x1b[2J')\n")
    assert "[bold]x[/nope] \\x1b[2J" in run("check", "bad.py:build").stderr


@pytest.mark.parametrize("command", [["decodercheck", "--help"], ["pytest", "--collect-only"]])
def test_torch_is_not_imported_until_it_is_needed(command):
    code = f"import runpy, sys\nsys.argv = {command}\ntry: runpy.run_module(sys.argv[0], run_name='__main__')\n"
    code += "except SystemExit: print('decodercheck' in sys.modules, 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("True False\n")

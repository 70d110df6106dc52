"""Building and loading native code, and what is said when that cannot be done."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import EXAMPLES
from natives import ANNOUNCE, EXAMPLE, changed, is_running, means
from typer.testing import CliRunner

from decodercheck import DecoderCheckError, check
from decodercheck.adapters.native.building import build
from decodercheck.cli import app

QUICK = {"laws": "shape.output", "profile": "quick"}


def shared_library(source):
    include = CliRunner().invoke(app, ["include"]).output.strip()
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", source, "-o", "built.so"], check=True)
    return "built.so"


def not_a_library():
    Path("text.so").write_text("not a library, and longer than the header of one would be" * 2)
    return "text.so"


def of_version(version):
    Path("other.c").write_text(f"int dc_version(void) {{ return {version}; }}")
    return shared_library("other.c")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [means("int past; };", "lnt past; };")], "means.c:"),
        (lambda: [means("void dc_destroy", "void other")], "does not define dc_destroy"),
        (lambda: [means("int dc_reset", "int other")], "does not define dc_reset"),
        (lambda: [means(NO_CACHE="", NO_FORWARD="")], "does not define dc_forward"),
        (lambda: [means(FORWARD="void absent(void); absent()")], "undefined symbol: absent"),
        (lambda: [of_version(2)], "version 2 of decodercheck.h"),
        (lambda: [changed(source="int main() {}", name="bare.c")], '#include "decodercheck.h"'),
        (lambda: [not_a_library()], "invalid ELF header"),
        (lambda: ["absent.cu"], "There is no file absent.cu"),
        (lambda: [means() + ",argument=missing, or moved"], "dc_create failed: missing, or moved"),
        (lambda: [means(DESCRIBE="abort()")], "crashed: Aborted"),
        (lambda: [means(DESCRIBE="for (;;)") + ",timeout=0.5"], "did not return in time"),
        (lambda: [means(DESCRIBE="info->vocab = -1")], "sets vocab to -1"),
        (lambda: [means(DESCRIBE='info->spec = "lama"')], "neither a preset"),
        (lambda: [means(DESCRIBE='info->spec = "norm = 1"')], "norm is 1"),
        (lambda: [means() + ",lenght=4"], "setting lenght is wrong"),
        (lambda: [means() + ",length=0"], "such as 16n"),
        (lambda: [means() + ",flags='open"], "setting flags is wrong"),
        (lambda: [means(), "--dtype", "bf16"], "computes in float32"),
        (lambda: [means(), "--sdpa", "flash"], "Leave out --sdpa"),
        (lambda: [shared_library(means()), "--sanitize"], "built without AddressSanitizer"),
        (lambda: ["reference:llama", "--sanitize"], "not native code"),
        (lambda: [changed("info->heads = HEADS,", "")], "Set heads"),
        (
            lambda: [
                changed("side, values, addend", "side, Weight(values, values + rows * WIDTH).data(), nullptr"),
                "--law",
                "norm",
            ],
            "not a copy",
        ),
        (lambda: [changed('"feed_forward", DC_INPUT', '"mlp", DC_INPUT'), "--law", "norm"], "taps 'mlp'"),
        (lambda: [changed("addend, rows * WIDTH)", "addend, rows)"), "--law", "norm"], "taps 2 values"),
    ],
)
def test_bad_input_is_named_and_exits_2(arguments, message):
    result = CliRunner().invoke(app, ["check", *arguments()])
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_cuda_with_no_gpu_exits_2(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DecoderCheckError, match="compiles, but there is no GPU"):
        check(EXAMPLES / "llama.cu")


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(DecoderCheckError, match=r"absent\+\+ is needed"):
        check(EXAMPLE)


def test_a_library_of_ones_own_build_is_checked():
    assert check(shared_library(means()), **QUICK)


def test_a_build_is_reused_until_anything_in_it_changes():
    Path("my folder").mkdir()
    header = Path("my folder/size $1.h")
    header.write_text("#define SIZE 1")
    source = Path(means("#include <assert.h>", '#include "size $1.h"', name="my folder/a, b.c"))
    first = build(source, [])
    made = first.stat().st_mtime_ns
    assert build(source, []).stat().st_mtime_ns == made
    assert check(source, **QUICK)
    header.write_text("#define SIZE 2")
    assert len({first, build(source, []), build(source, ["-DOTHER"])}) == 3


def test_flags_come_from_the_target_or_the_project():
    needs_flag = means(FORWARD="assert(A + B == 3)")
    assert check(f"{needs_flag},flags=-DA=1 -Wl,-z,now -DB=2,timeout=30", **QUICK)
    Path("pyproject.toml").write_text('[tool.decodercheck.native]\nflags = ["-DA=1", "-DB=1"]\nlength = 8')
    assert check(needs_flag, **QUICK).verdict == "fail"


def test_what_the_library_prints_stays_out_of_the_report():
    chatty = means(FORWARD='for (int i = 0; i < 5000; i++) puts("========= Error: chatter"); fflush(stdout)')
    result = CliRunner().invoke(app, ["check", chatty, "--law", "shape.output", "--profile", "quick"])
    assert result.exit_code == 0 and "chatter" not in result.output


def test_pytest_checks_native_code(pytester):
    result = pytester.runpytest("--decoder", means(), "--decoder-law", "cache.steps", "--decoder-sanitize")
    result.assert_outcomes(passed=1)


def test_an_endless_loop_does_not_outlive_the_checker():
    checker = subprocess.Popen([sys.executable, "-m", "decodercheck", "check", means(FORWARD=f"{ANNOUNCE}; for (;;)")])
    while not Path("pid").exists():
        assert checker.poll() is None
        time.sleep(0.05)
    os.kill(checker.pid, signal.SIGKILL)
    checker.wait()

    child, end = int(Path("pid").read_text()), time.monotonic() + 20
    while is_running(child):
        assert time.monotonic() < end
        time.sleep(0.05)


def test_no_process_is_left_after_a_check():
    check(means(FORWARD=ANNOUNCE), **QUICK)
    assert not is_running(int(Path("pid").read_text()))

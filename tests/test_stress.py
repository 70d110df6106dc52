"""Signals, kills, a full disk, a lack of memory, and a second run."""

import json
import os
import resource
import runpy
import select
import shutil
import signal
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import torch
from filelock import FileLock, Timeout
from helpers import EXAMPLES, laws_with
from natives import ANNOUNCE, is_running, means
from typer.testing import CliRunner

from decodercheck import DecoderCheckError, attention_kernel, check, export, read_report, write_report
from decodercheck.adapters.native.building import build
from decodercheck.cli import app
from decodercheck.reports import write_atomically
from decodercheck.reports.files import discard_report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc and /dev/full")

STORED = Path(__file__).parent / "stored"
LAWS = ["--law", "shape.output", "--law", "causal.future", "--law", "state.repeatable"]
CHECK = ["check", "subject.py:build", "--profile", "quick", *LAWS]
FILES = {"json": "r.json", "junit": "r.xml", "markdown": "r.md"}
REPORTS = [word for kind, name in FILES.items() for word in (f"--{kind}", name)]
SUBJECT = """
import ctypes, multiprocessing, os, signal, sys, torch
from tiny_gpt import FaultyAttention, TinyGPT

def is_called_from(name):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(name):
        frame = frame.f_back
    return frame is not None

def trouble(model, tokens, cache):
    {trouble}

class Model(TinyGPT):
    def forward(self, tokens, cache=None):
        if {when}:
            trouble(self, tokens, cache)
        return super().forward(tokens, cache)

def build():
    return Model(layers=1)

def faulty():
    return Model(layers=1, attention=FaultyAttention)
"""
EXPLICIT_SHORTAGE = "raise torch.OutOfMemoryError('CUDA out of memory')"


@pytest.fixture(autouse=True)
def _earlier_pass():
    shutil.copy(EXAMPLES / "tiny_gpt.py", ".")
    earlier = read_report(STORED / "report-1.json").model_copy(update={"error": "an earlier pass"})
    for kind, name in FILES.items():
        write_report(earlier, name, kind)


def subject(trouble="pass", when="is_called_from('laws/causal.py')"):
    Path("subject.py").write_text(SUBJECT.format(trouble=trouble, when=when))


def send(name):
    return f"os.kill(os.getpid(), signal.{name})"


@pytest.fixture(scope="module")
def together():
    """Runs commands at once, and gives each one's exit code."""
    script, environment = Path(__file__).with_name("forking.py"), os.environ | {"OMP_NUM_THREADS": "1"}
    with Popen([sys.executable, script], stdin=PIPE, stdout=PIPE, text=True, env=environment) as server:

        def ask(*commands):
            print(json.dumps(commands), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield ask


@pytest.fixture
def run(together):
    def alone(*arguments, **options):
        (code,) = together(command(*arguments, **options))
        return Path("printed").read_text(), code

    return alone


def command(*arguments, **options):
    given = {"arguments": list(map(str, arguments)), "folder": str(Path.cwd()), "environment": dict(os.environ)}
    usual = {"module": "decodercheck", "limits": [], "before": "", "stdout": "printed", "stderr": "printed"}
    return given | usual | options


def invoke(*arguments):
    """In this process, which saves importing torch again."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}  # a background job ignores them
    with ExitStack() as undo:
        for number, handler in usual.items():
            undo.callback(signal.signal, number, signal.signal(number, handler))
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    return done.output, done.exit_code


def leftovers():
    """Drafts, and reports from before the run."""
    drafts = [path for path in Path().rglob(".*") if path.name.startswith((".r.", ".model", ".recording"))]
    return drafts + [
        name for name in FILES.values() if Path(name).exists() and "an earlier pass" in Path(name).read_text()
    ]


def assert_kept_and_no_pass(cause):
    report = read_report("r.json")
    assert report.verdict == "error" and cause in report.error and not leftovers()
    assert "shape.output" in laws_with(report, "pass")
    return report


@pytest.mark.parametrize(("name", "cause"), [("SIGINT", "Ctrl-C"), ("SIGTERM", "SIGTERM"), ("SIGHUP", "SIGHUP")])
def test_a_signal_keeps_the_finished_laws(name, cause):
    subject(send(name))
    printed, code = invoke(*CHECK, *REPORTS)
    assert code == 128 + getattr(signal, name)
    assert f"ERROR  The run was stopped by {cause} before its end. Laws: 1 held." in printed
    assert_kept_and_no_pass(cause)
    assert 'errors="1"' in Path("r.xml").read_text() and cause in Path("r.md").read_text().replace("\\", "")


@pytest.mark.parametrize("handling", ["pass", "raise ValueError"])
def test_a_subject_that_catches_the_interrupt_neither_passes_nor_fails(handling):
    subject(f"try: {send('SIGINT')}; os.getpid()\n    except BaseException: {handling}")
    assert invoke(*CHECK, *REPORTS)[1] == 130
    assert len(assert_kept_and_no_pass("Ctrl-C").results) == 1


def test_a_second_signal_cuts_no_cleanup_short():
    subject(f"try: {send('SIGTERM')}; os.getpid()\n    finally: {send('SIGTERM')}; open('cleaned', 'w').close()")
    assert invoke(*CHECK, *REPORTS)[1] == 143 and Path("cleaned").exists()
    assert_kept_and_no_pass("SIGTERM")


@pytest.mark.parametrize("count", [1, 3])
def test_a_signal_waits_for_the_reports_unless_it_keeps_coming(count, monkeypatch):
    def show(*_, **__):
        for _ in range(count):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("decodercheck.commands._show", show)
    assert invoke("report", STORED / "report-1.json", *REPORTS)[1] == 130 and not leftovers()
    assert [Path(name).exists() for name in FILES.values()] == [count == 1] * len(FILES)


def test_sigterm_ends_a_subject_that_is_stuck_outside_python(run):
    Path("stuck.c").write_text(
        "#include <signal.h>\n#include <unistd.h>\nvoid stick(void) { kill(getppid(), SIGTERM); for (;;); }"
    )
    subject(f"ctypes.CDLL({str(build(Path('stuck.c'), ['-fvisibility=default']))!r}).stick()")
    impatient = "import decodercheck.stopping as stopping; stopping.GRACE_SECONDS = 0"
    assert run(*CHECK, *REPORTS, before=impatient)[1] == 143 and not leftovers()


def test_a_subject_may_terminate_its_own_workers(run):
    worker = f"worker = multiprocessing.get_context('fork').Process(target=lambda: {send('SIGTERM')})"
    subject(f"{worker}; worker.start(); worker.join(); assert worker.exitcode == -signal.SIGTERM")
    impatient = "import decodercheck.stopping as stopping; stopping.GRACE_SECONDS = 0"
    assert run(*CHECK, before=impatient)[1] == 0


def test_a_kill_leaves_no_earlier_pass_and_no_process(run):
    subject("open('pid', 'w').write(str(os.getpid())); os.kill(os.getppid(), signal.SIGKILL); signal.pause()")
    assert run(*CHECK, *REPORTS)[1] == -signal.SIGKILL and not leftovers()
    deadline = time.monotonic() + 10
    while is_running(int(Path("pid").read_text())):
        assert time.monotonic() < deadline


def test_a_killed_worker_is_an_error(run):
    subject(send("SIGKILL"))
    assert run(*CHECK, *REPORTS)[1] == 2
    assert_kept_and_no_pass("SIGKILL")


@pytest.mark.parametrize(
    ("trouble", "outcome"),
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os.abort()", "SIGABRT"),
        ("ctypes.CDLL(None).exit(0)", "exit code 0"),
        ("ctypes.PyDLL(None).system(b'sleep 4')", "did not return within 0.5 s"),
    ],
)
def test_a_call_that_python_cannot_survive_is_a_failure(trouble, outcome, run):
    subject(trouble)
    short_grace = "import decodercheck.supervisor as supervisor; supervisor.HANG_GRACE_SECONDS = 0.5"
    assert run(*CHECK, *REPORTS, "--timeout", 0.5, "--xfail", "causal=known", before=short_grace)[1] == 1
    report = read_report("r.json")
    (failure,) = report.failures
    assert "forward() on input of shape" in failure.reason and "causal.future" in failure.reason
    assert outcome in failure.reason and laws_with(report, "pass") == {"shape.output"} and not leftovers()


@pytest.mark.parametrize("command", [CHECK, ["identify", "subject.py:build"]])
def test_a_crash_in_an_import_is_an_error(command, run):
    Path("subject.py").write_text("import ctypes\nctypes.CDLL(None).exit(0)")
    printed, code = run(*command)
    assert code == 2 and "import or factory, ended the process with exit code 0" in printed


def test_an_exit_handler_cannot_change_the_exit_code(run):
    subject("__import__('atexit').register(os._exit, 0)")
    assert run("check", "subject.py:faulty", "--profile", "quick", "--law", "*.c[ah][cu]*")[1] == 1


def test_python_callers_get_their_interrupt():
    subject("raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        check("subject.py:build", laws="causal.future")


def test_a_stopped_benchmark_keeps_its_finished_rows():
    subject(send("SIGTERM"), when="is_called_from('latency/stage.py') and tokens.shape[1] == 9")
    arguments = ["subject.py:build", "--law", "shape.output", "--prompt", "4,9", "--max-seconds", 0.05]
    assert invoke("bench", *arguments, *REPORTS)[1] == 143
    assert {row.prompt for row in assert_kept_and_no_pass("SIGTERM").latency} == {4}


def test_a_stopped_export_leaves_no_unchecked_graph():
    subject(send("SIGTERM"), when="is_called_from('laws/parity.py')")
    laws = ["--law", "shape.output", "--law", "parity.forward", "--profile", "quick"]
    assert invoke("export", "subject.py:build", "-o", "model.onnx", "--no-cache", *laws, *REPORTS)[1] == 143
    assert_kept_and_no_pass("SIGTERM")
    assert not list(Path().glob("*.onnx*"))


@pytest.mark.parametrize(
    ("trouble", "limits", "code", "cause"),
    [(send("SIGTERM"), [], 143, "SIGTERM"), ("pass", [(resource.RLIMIT_FSIZE, 50_000)], 2, "File too large")],
    ids=["signal", "full disk"],
)
def test_half_a_recording_is_not_checked(trouble, limits, code, cause, run):
    subject(trouble, when="is_called_from('recording/writing.py') and tokens.shape == (6, 70)")
    printed, found = (partial(run, limits=limits) if limits else invoke)("record", "subject.py:build", "-o", "cases")
    assert found == code and cause in printed and not list(Path("cases").rglob(".*"))
    with pytest.raises(DecoderCheckError, match="Write it again"):
        check("cases")


def test_a_full_disk_leaves_no_earlier_pass_and_no_torn_file(run):
    limits = [(resource.RLIMIT_FSIZE, 1000)]  # room for the message
    printed, code = run("report", STORED / "report-1.json", *REPORTS, limits=limits, stdout=os.devnull)
    assert code == 2 and printed.count("File too large") == len(FILES)
    assert not leftovers() and not any(Path(name).exists() for name in FILES.values())


def test_a_full_disk_for_one_output_loses_no_other(run):
    arguments = ["report", STORED / "report-1.json", "--junit", "/dev/full", "--json", "r.json"]
    printed, code = run(*arguments, stdout="/dev/full")
    assert code == 2 and "Cannot print the report: No space left" in printed and "Cannot write /dev/full" in printed
    assert read_report("r.json").results and "Traceback" not in printed


def test_a_file_that_is_named_by_its_descriptor_is_not_discarded():
    with Path("out.json").open("w") as file:
        discard_report(Path(f"/dev/fd/{file.fileno()}"), "json")
    assert Path("out.json").exists()


def test_a_report_sent_to_redirected_output_is_not_discarded(run):
    run("report", STORED / "report-1.json", "--json", "/dev/stdout", stdout="out")
    assert read_report("out").results


@pytest.mark.parametrize(
    "trouble",
    [
        "torch.empty(2**60, dtype=torch.uint8)",
        "bytearray(2**60)",
        EXPLICIT_SHORTAGE,
        "raise RuntimeError('BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer')",
    ],
)
def test_a_lack_of_memory_is_neither_a_fault_nor_a_limit(trouble):
    subject(trouble, when="tokens.shape[1] > 20")
    report = check("subject.py:build", profile="quick", laws="shape")
    assert report.verdict == "error" and not report.subjects[0].limits and laws_with(report, "pass")
    assert {result.reason.split(".")[0] for result in report.results if result.status == "error"} == {"Memory ran out"}


def test_a_lack_of_memory_does_not_excuse_a_fault():
    subject(EXPLICIT_SHORTAGE, when="cache is not None and tokens.shape[1] > 1")
    with pytest.raises(DecoderCheckError, match="Memory ran out"):
        check("subject.py:faulty", profile="quick")


def test_a_lack_of_memory_is_no_missing_capability():
    class Short(runpy.run_path("tiny_gpt.py")["TinyGPT"]):
        def generate(self, tokens, max_new_tokens):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def ungrouped(q, k, v):
        if q.shape[1] != k.shape[1]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.zeros_like(q)

    for model, law in ((Short(layers=1), "cache.generate"), (attention_kernel(ungrouped), "kernel.groups")):
        (result,) = check(model, profile="quick", laws=law).results
        assert result.status == "error" and result.reason.startswith("Memory ran out")


def test_a_model_too_large_for_a_memory_cap(run):
    Path("large.toml").write_text("vocab = 1_000_000\nwidth = 1536\ntie_embeddings = true")
    printed, code = run("check", "reference:large.toml", *REPORTS, limits=[(resource.RLIMIT_DATA, 4 * 2**30)])
    assert code == 2 and "ERROR  Memory ran out" in printed and "Traceback" not in printed
    assert leftovers() == ["r.json"]  # no law ran, so it stays as a baseline


def test_a_killed_native_child_is_no_fault():
    killed = means(STEP="int raise(int); if (in.length > 2) raise(9)")
    report = check(killed, profile="quick", laws=["shape.output", "cache.steps"], xfail={"cache": "it is known"})
    assert report.verdict == "error" and laws_with(report, "pass") == {"shape.output"}
    assert "SIGKILL" in report.results[-1].reason


def test_sigterm_leaves_no_native_child():
    stuck = means(FORWARD=f"{ANNOUNCE}; int kill(int, int), getppid(void); kill(getppid(), 15); for (;;)")
    assert invoke("check", stuck, *REPORTS)[1] == 143
    assert not is_running(int(Path("pid").read_text())) and not leftovers()


def test_sigterm_leaves_no_compiler(monkeypatch):
    os.mkfifo("alive")
    Path("cc").write_text("#!/bin/sh\nchecker=$PPID\n(exec 3>alive; kill $checker; exec tail -f /dev/null) & wait")
    Path("cc").chmod(0o755)
    monkeypatch.setenv("CC", str(Path("cc").absolute()))
    with os.fdopen(os.open("alive", os.O_RDONLY | os.O_NONBLOCK)) as alive:
        assert invoke("check", means())[1] == 143
        assert select.select([alive], [], [], 60)[0]  # once nothing holds its other end


@pytest.mark.parametrize(
    ("name", "workers", "cause"), [("SIGINT", 0, "stopped early"), ("SIGKILL", 1, "crashed"), ("SIGTERM", 0, None)]
)
def test_pytest_under_a_signal(name, workers, cause, run):
    subject(send(name))
    options = [f"--decoder-{kind}={file}" for kind, file in FILES.items()]
    laws = [f"--decoder-law={law}" for law in LAWS[1:4:2]]
    arguments = ["--decoder=subject.py:build", "--decoder-profile=quick", f"-n{workers}", "--max-worker-restart=0"]
    assert run(*arguments, *laws, *options, module="pytest")[1] != 0 and not leftovers()
    if cause:
        assert_kept_and_no_pass(cause)


def test_two_runs_in_one_folder_write_whole_files(together):
    subject()
    both = [command("check", f"subject.py:{name}", "--law", "cache.chunked", *REPORTS) for name in ("build", "faulty")]
    assert together(*both) == [0, 1] and not leftovers()
    report = read_report("r.json")
    assert report.verdict == ("fail" if report.subjects[0].name.endswith("faulty") else "pass")


def test_an_export_holds_its_file_against_another(monkeypatch):
    monkeypatch.setattr("decodercheck.turns.FileLock", partial(FileLock, timeout=0))
    monkeypatch.setattr("decodercheck.turns.suppress", lambda *_: ExitStack())

    def meanwhile(*_):
        with pytest.raises(Timeout):
            export("reference:llama", Path("model.onnx").absolute())
        raise KeyboardInterrupt

    for _ in range(2):  # it lets go, too
        with pytest.raises(KeyboardInterrupt):
            export("reference:gpt2", output="model.onnx", progress=meanwhile)


def test_a_reader_never_sees_part_of_a_file():
    contents, path = [bytes([each]) * 2**18 for each in range(2)], Path("r.json")
    write_atomically(path, contents[0])
    writers = [threading.Thread(target=lambda x=x: [write_atomically(path, x) for _ in range(30)]) for x in contents]
    for each in writers:
        each.start()
    while any(each.is_alive() for each in writers):
        assert path.read_bytes() in contents

import os
import shutil

import execnet
import pytest
import torch._dynamo  # now, as pytester unloads what a run imports, and triton aborts if it is loaded again
from helpers import EXAMPLES, skipped_under

from decodercheck import preset, read_report
from decodercheck.laws import all_laws
from decodercheck.plugin import workers


@pytest.fixture
def project(pytester):
    shutil.copy(EXAMPLES / "tiny_gpt.py", pytester.path)
    return pytester


def test_one_test_for_each_law(project):
    done = project.runpytest("--decoder", "reference:gpt2", "--decoder-profile", "quick")
    skipped = len(skipped_under(preset("gpt2")))
    done.assert_outcomes(passed=len(all_laws()) - skipped, skipped=skipped)
    done.stdout.fnmatch_lines([f"collected {len(all_laws())} items"])


def test_a_failure_is_explained(project):
    done = project.runpytest("--decoder", "tiny_gpt.py:build_with_fault", "-k", "cache.chunked or cache.steps")
    done.assert_outcomes(passed=1, failed=1, deselected=len(all_laws()) - 2)
    done.stdout.fnmatch_lines(["*smallest case*chunks [[]1, 2[]]*", "*decodercheck replay*"])


def test_config_matrix_and_expected_failures(project, monkeypatch):
    project.makepyprojecttoml("""
        [tool.decodercheck]
        targets = ["tiny_gpt.py:build", "tiny_gpt.py:build_with_fault"]
        dtypes = ["float32", "bfloat16"]
        profile = "quick"
        laws = ["cache.steps", "cache.chunked"]
        xfail.cache.chunked = "is_causal on a warm cache"
    """)
    monkeypatch.chdir(project.mkdir("elsewhere"))
    done = project.runpytest()
    done.assert_outcomes(passed=4, xfailed=2, failed=2)
    done.stdout.fnmatch_lines(["*Remove the stale expectation*"])


def test_naming_a_test_file_runs_that_file_alone(project):
    project.makepyprojecttoml('[tool.decodercheck]\ntargets = "reference:gpt2"\nlaws = "shape.dtype"')
    project.makepyfile(test_one="def test_one(): assert 1 + 1 == 2")
    project.runpytest("test_one.py").assert_outcomes(passed=1)
    project.runpytest(".").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('target = "x"', "The keys are"),
        ('targets = "x"\nxfail = ["cache"]', "needs a reason"),
        ('targets = "x"\nprofile = "fast"', "no profile"),
    ],
)
def test_a_bad_config_stops_the_run(project, table, message):
    project.makepyprojecttoml(f"[tool.decodercheck]\n{table}")
    done = project.runpytest()
    assert done.ret == 2
    assert message in done.stdout.str() + done.stderr.str()


def test_a_subject_that_cannot_be_built_fails(project):
    project.runpytest("--decoder", "missing.py:build", "--decoder-law", "batch").assert_outcomes(failed=6)


def test_skips_alone_are_no_pass(project):
    project.runpytest("--decoder", "tiny_gpt.py:build", "--decoder-law", "padding").assert_outcomes(failed=6)


def test_subjects_are_built_lazily_and_once(project):
    project.makepyfile("""
        import decodercheck, tiny_gpt
        built = []

        def good():
            built.append(1)
            return tiny_gpt.build()

        def never():
            raise AssertionError

        @decodercheck.parametrize_with_laws(good, never, laws="residual", profile="quick")
        def test_decoder(law):
            assert law().cases > 0
            assert built == [1]
    """)
    project.runpytest("-k", "good").assert_outcomes(passed=3, deselected=3)


def test_only_parity_repeats_for_each_source_and_an_empty_body_still_checks(project):
    project.makepyfile("""
        import decodercheck, tiny_gpt

        def other():
            return tiny_gpt.TinyGPT(layers=1)

        @decodercheck.parametrize_with_laws(
            tiny_gpt.build, against=[tiny_gpt.build, other], laws=["shape.dtype", "parity.forward"], profile="quick"
        )
        def test_decoder(law):
            pass
    """)
    done = project.runpytest()
    done.assert_outcomes(passed=2, failed=1)
    done.stdout.fnmatch_lines(["FAILED*build-parity.forward-vs-other*"])


def test_xdist(project, monkeypatch):
    """Two workers, as --tx names them, write the serial report. Each builds a decoder once, on its share of threads."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    project.makeconftest("""
        import os, pytest, torch

        @pytest.fixture(autouse=True)
        def threads():
            torch.set_num_threads(2 if "PYTEST_XDIST_WORKER" in os.environ else 1)
    """)
    project.makepyfile(
        noted="""
        import os, tiny_gpt, torch

        def noted(build):
            with open("built.txt", "a") as file:
                print(os.getpid(), build.__name__, torch.get_num_threads(), file=file)
            return build()

        def good():
            return noted(tiny_gpt.build)

        def bad():
            return noted(tiny_gpt.build_with_fault)
    """
    )
    options = ["--decoder=noted.py:good", "--decoder=noted.py:bad", "--decoder-profile=quick"]
    options += ["--decoder-law=batch.rows", "--decoder-law=cache.steps", "--decoder-law=cache.chunked"]
    spread = project.runpytest_subprocess(*options, "-v", "-d", "--tx=2*popen", "--decoder-json=spread.json")
    spread.stdout.fnmatch_lines(["*WorkStealingScheduling*"])
    built = (project.path / "built.txt").read_text().splitlines()
    assert len({line.split()[0] for line in built}) == 2
    assert {line.split()[2] for line in built} == {"1"}
    assert len(built) <= 4

    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    assert project.runpytest(*options, "--decoder-json=serial.json").parseoutcomes() == spread.parseoutcomes()
    serial = read_report(project.path / "serial.json")
    assert serial.verdict == "fail" and len(serial.subjects) == 2
    assert read_report(project.path / "spread.json") == serial


def test_workers_are_counted_by_host():
    specs = list(map(execnet.XSpec, ["popen", "ssh=a", "ssh=b", "ssh=a", "popen", "socket=c:1", "socket=c:2"]))
    seats = [workers.seat_of(spec, specs) for spec in specs]
    assert seats == [(0, 2), (0, 2), (0, 1), (1, 2), (1, 2), (0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("device", "visible", "in_use", "expected"),
    [
        ("cuda", None, False, ("cuda", "1,2,0")),
        ("cuda", "5,6,7", False, ("cuda", "6,7,5")),
        ("cuda", None, True, ("cuda:1", None)),
        ("cuda:0", None, False, ("cuda:0", None)),
        (None, None, False, (None, None)),
    ],
)
def test_each_worker_has_its_own_gpu(monkeypatch, device, visible, in_use, expected):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(workers.Worker, "seat", workers.Seat(4, 6))
    monkeypatch.setattr(workers.Worker, "has_chosen_gpu", False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: in_use)
    for _ in range(2):  # once for each decorator
        assert (workers.own_device(device), os.environ.get("CUDA_VISIBLE_DEVICES")) == expected


def test_a_run_that_checks_no_decoder_imports_nothing_heavy(project):
    project.makepyfile("""
        import sys

        def test_modules():
            assert not {"torch", "pydantic", "typer", "decodercheck.plugin.collection"} & set(sys.modules)
    """)
    project.runpytest_subprocess().assert_outcomes(passed=1)

import json
from pathlib import Path

import cache_styles
import graphs
import natives
import pytest
import scripted
import styles
import torch
from helpers import EXAMPLES, laws_with, tiny
from test_cli import run
from test_extending import WithForward
from torch.nn import functional

import decodercheck
from decodercheck import DecoderCheckError, attention_kernel, norm_kernel, preset, read_report
from decodercheck.adapters import adapt
from decodercheck.adapters.timing import Shape, seconds_by_part
from decodercheck.latency import machine, sampling
from decodercheck.reference import Decoder

BRIEF = ["--prompt", 8, "--law", "shape.output", "--max-seconds", 0.01, "--threads", 1]


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(sampling, "_TURN_SECONDS", 0.0005)
    monkeypatch.setattr(sampling, "_WARMUP_SECONDS", 0.0005)
    monkeypatch.setattr(sampling, "gc", type("NoCollection", (), {"collect": staticmethod(lambda: None)}))


def bench(*subjects, **options):
    return decodercheck.bench(
        *subjects, **{"prompt": 8, "laws": "shape.output", "max_seconds": 0.01, "threads": 1} | options
    )


def graph():
    graphs.traced(graphs.Flat())
    return "model.onnx"


@pytest.mark.parametrize(
    ("build", "has_cache", "has_parts"),
    [
        (lambda: Decoder(preset("original")), True, True),
        (lambda: tiny("llama"), True, True),
        (cache_styles.StartPos, True, True),
        (cache_styles.OneAtATime, True, True),
        (lambda: styles.LastOnly(styles.PreNorm), False, True),
        (graph, True, True),
        (lambda: str(natives.EXAMPLE), True, True),
        (lambda: WithForward(Decoder(preset("llama"))), True, False),
        (lambda: attention_kernel(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v)), False, False),
        (lambda: norm_kernel(lambda x, w, b, eps: functional.layer_norm(x, w.shape, w, b, eps)), False, False),
    ],
)
def test_every_adapter_is_timed(build, has_cache, has_parts):
    rows = bench(build(), batch=2).latency
    assert [(row.phase, row.batch, row.prompt) for row in rows] == [("prefill", 2, 8), ("decode", 2, 8)]
    for row in rows:
        assert row.p50_interval_ms[0] <= row.p50_ms <= row.p50_interval_ms[1]
        assert (row.p99_ms is None) == (row.samples < 368)
        assert not any("raised" in note for note in row.notes)
        assert (row.shares is not None) == has_parts
        assert not has_parts or (row.shares.attention > 0 and sum(dict(row.shares).values()) == pytest.approx(1))
    assert (rows[1].cache_speedup is not None) == has_cache


def test_decoding_continues_from_the_prompt_and_starts_again():
    calls, decoder = [], Decoder(preset("llama"))
    decoder.register_forward_pre_hook(
        lambda _, args, kwargs: (
            calls.append((args[0].shape[1], kwargs["cache"].length)) if kwargs.get("cache") else None
        ),
        with_kwargs=True,
    )
    timer = adapt(decoder).timer(Shape(1, 5, 2))
    calls.clear()
    for _ in range(3):
        timer.decode()
    assert calls == [(5, 0), (1, 5), (1, 6), (5, 0), (1, 5)]


def test_a_norm_inside_attention_counts_as_a_norm():
    marks = [(1, "attention", True), (2, "norms", True), (4, "norms", False), (7, "attention", False)]
    assert seconds_by_part(marks, 10) == {"norms": 2, "attention": 4, "feed_forward": 0, "other": 4}


def test_memory_is_near_its_prediction():
    decoder = Decoder(preset("llama", vocab=8000))
    prefill, decode = bench(decoder, prompt=64, batch=4).latency
    assert prefill.predicted_bytes.weights == sum(weight.nbytes for weight in decoder.parameters())
    assert decode.predicted_bytes.cache == 2 * decoder.spec.layers * 4 * 65 * decoder.spec.key_value_width * 4
    for row in (prefill, decode):
        assert row.peak_bytes == pytest.approx(row.predicted_bytes.total, rel=0.1)


def test_the_module_and_the_threads_are_left_as_they_were():
    decoder, state = Decoder(preset("gpt2")).train(), torch.get_rng_state()
    assert bench(decoder, threads=2).environment.machine.threads == 2
    assert torch.get_num_threads() == 1 and torch.get_rng_state().equal(state)
    assert decoder.training and not any(each._forward_hooks for each in decoder.modules())


def test_busy_cores_are_left_alone(monkeypatch):
    torch.set_num_threads(2)
    monkeypatch.setattr(machine.psutil, "cpu_percent", lambda *_, **__: [100.0] * 4096)
    report = bench(scripted.usual, threads=None)
    assert report.environment.machine.threads == 1 and "cores busy" in str(report)


def test_fast_and_wrong_is_shown_as_wrong():
    subjects = [f"{EXAMPLES}/tiny_gpt.py:{name}" for name in ("build", "build_with_fault")]
    report = bench(*subjects, laws="cache.chunked", gate=False)
    assert [row.conformance for row in report.latency] == ["pass", "pass", "fail", "fail"]
    assert report.exit_code == 1 and "WRONG" in str(report)
    assert bench(subjects[1], laws="cache.chunked", xfail={"cache.chunked": "known"}).latency[0].conformance == "fail"


def test_a_failure_that_the_quick_check_does_not_reach_is_no_stale_expectation():
    report = bench(scripted.usual, xfail={"shape.output": "only in a long sequence"})
    assert report.verdict == "pass" and report.latency[0].conformance == "fail"


def test_a_gate_that_holds_is_no_pass_if_no_law_ran():
    report = bench(scripted.usual, scripted.usual, laws="cross")
    assert report.verdict == "error" and "No law ran on" in str(report)


@pytest.mark.lengthy
def test_every_timed_step_is_checked():
    class Late(Decoder):
        def forward(self, x, *, keep=None, cache=None):
            is_late = cache is not None and cache.length == 100
            return super().forward(x, keep=keep, cache=cache) + is_late

    assert bench(Late(preset("llama", layers=1)), prompt=80, laws="cache.steps").verdict == "fail"


def test_a_lost_cache_fails_against_a_baseline():
    options = {"laws": ["shape.output", "cache.steps"], "gate": False}
    decodercheck.write_report(bench(styles.StartPos(), **options), "base.json", "json")
    assert laws_with(bench(styles.Model(styles.PreNorm), baseline="base.json", **options), "fail") == {"cache.steps"}


def test_kernels_must_do_the_same_work():
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)

    with pytest.raises(DecoderCheckError, match="first size"):
        bench(attention_kernel(attend, head_sizes=[16]), attention_kernel(attend, head_sizes=[32]))
    kernels = attention_kernel(attend), attention_kernel(attend, short_queries=False)
    report = bench(*kernels, laws="kernel.causal", gate=False)
    assert report.verdict == "error" and "no decode to compare" in str(report)


def test_a_shared_cache_buffer_counts_as_memory():
    graphs.fused()
    one, many = (row.peak_bytes for row in bench("fused", batch=[1, 32]).latency if row.phase == "decode")
    assert one is None or many > 2 * one


@pytest.mark.lengthy
def test_a_fault_at_the_timed_shape_alone_is_found():
    class FastPath(Decoder):
        def forward(self, x, *, keep=None, cache=None):
            output = super().forward(x, keep=keep, cache=cache)
            return output + output.mean(1, keepdim=True) if x.shape == (4, 24) else output

    verdicts = [bench(FastPath(preset("llama")), batch=4, prompt=n, laws="causal.future").verdict for n in (23, 24)]
    assert verdicts == ["pass", "fail"]


def test_a_target_that_raises_does_not_lose_the_others():
    class RunsOut(scripted.Scripted):
        def timer(self, shape):
            raise MemoryError if shape.prompt > 8 else ValueError("too short")

    report = bench(scripted.usual, RunsOut())
    assert report.verdict == "error" and "too short" in str(report)
    assert [row.p50_ms for row in report.latency] == pytest.approx([8, 2])
    assert [row.tokens_per_second for row in report.latency] == pytest.approx([1000, 500])


def test_the_second_of_two_targets_is_gated():
    assert bench(scripted.usual, scripted.usual).verdict == bench(scripted.slower, scripted.usual).verdict == "pass"
    report = bench(scripted.usual, scripted.slower)
    assert laws_with(report, "fail") == {"latency.prefill", "latency.decode"} and "+10.0%" in str(report)
    assert [each.value for row in report.latency for each in row.ratios] == pytest.approx([1.1, 1.1])
    assert bench(scripted.usual, scripted.slower, max_slowdown=15)
    three = scripted.usual, scripted.usual, scripted.slower
    assert bench(*three) and not bench(*three, gate=True)


def test_a_baseline_from_the_command_line():
    assert run("bench", "scripted:usual", *BRIEF, "--batch", "1,3", "--json", "base.json").exit_code == 0
    again = ["--law", "shape.output", "--max-seconds", 0.01, "--baseline", "base.json"]
    assert run("bench", "scripted:usual", *again, "--json", "now.json").exit_code == 0
    assert [(row.batch, row.prompt) for row in read_report("now.json").latency] == [(1, 8), (1, 8), (3, 8), (3, 8)]
    assert run("bench", "scripted:slower", *again).exit_code == 1

    done = run("bench", "scripted:usual", *again, "--prompt", 9)
    assert done.exit_code == 2 and "has no prefill at this shape" in done.stdout
    stored = json.loads(Path("base.json").read_text())
    stored["environment"]["machine"]["processor"] = "another"
    Path("base.json").write_text(json.dumps(stored))
    for target in ("scripted:usual", "scripted:slower"):
        done = run("bench", target, *again)
        assert done.exit_code == 2 and "The machines differ" in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "from 1 to 4,096"),
        ({"prompt": [8, 2.5]}, "whole number"),
        ({"prompt": 512}, "takes up to 512 tokens"),
        ({"prompt": range(1, 300)}, "past the limit"),
        ({"max_slowdown": float("nan")}, "above 0"),
        ({"gate": True}, "something to compare with"),
        ({"baseline": "missing.json"}, "no file missing.json"),
        ({"baseline": Path(__file__).parent / "stored" / "report-1.json"}, "holds no times"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(DecoderCheckError, match=message):
        bench("reference:gpt2", **options)


def test_a_shape_that_cannot_fit_is_refused():
    with pytest.raises(DecoderCheckError, match=r"the output of .* alone takes"):
        bench(Decoder(preset("llama", vocab=50_000, max_length=2**17)), batch=4096, prompt=100_000)


def test_the_default_prompts_fit_a_short_decoder():
    assert {row.prompt for row in bench(Decoder(preset("gpt2", max_length=100)), prompt=()).latency} == {16, 64, 68}


def test_from_pytest(pytester):
    pytester.syspathinsert(Path(__file__).parent)
    pytester.makepyprojecttoml("""
        [tool.decodercheck]
        laws = "shape.output"
        latency = { prompt = 8, max_seconds = 0.01, threads = 1 }
    """)
    usual, slower = (["--decoder", f"scripted:{name}"] for name in ("usual", "slower"))
    pytester.runpytest(*usual, "--decoder-bench", "--decoder-json=base.json").assert_outcomes(passed=2)
    assert len(read_report("base.json").latency) == 2 and len(read_report("base.json").results) == 1
    pytester.runpytest(*usual, "--decoder-bench", "--decoder-baseline=base.json").assert_outcomes(passed=2)
    pytester.runpytest(*slower, "--decoder-bench", "--decoder-baseline=base.json").assert_outcomes(passed=1, failed=1)
    done = pytester.runpytest(*usual, *slower, "--decoder-bench")
    done.assert_outcomes(passed=2, failed=1)
    done.stdout.fnmatch_lines(["*FAIL latency.decode*"])

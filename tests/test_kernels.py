"""Kernels as subjects: sound ones pass in every dtype, and each law catches a fault."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import EXAMPLES, FOR_KERNELS, laws_with, result_of
from kernel_styles import add_norm, rope, running_sum_norm, tiled_attention
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from decodercheck import (
    DecoderCheckError,
    add_norm_kernel,
    attention_kernel,
    check,
    norm_kernel,
    replay,
    rope_kernel,
)


def sdpa(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[2], k.shape[2]), enable_gqa=True)


def naive(q, k, v):
    """It rounds its scores, and has no grouped heads."""
    hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1 + k.shape[1] - q.shape[1])
    scores = torch.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("bhts,bshd->bthd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


WRAPPERS = {
    "attention": lambda fault=None: attention_kernel(tiled_attention(fault), grouped=True),
    "norm": lambda fault=None: norm_kernel(running_sum_norm(fault)),
    "add_norm": lambda fault=None: add_norm_kernel(add_norm(fault), "rms"),
    "rope": lambda fault=None: rope_kernel(rope(fault), "bthd", pairing="adjacent"),
}
SOUND = {name: wrap() for name, wrap in WRAPPERS.items()} | {
    "sdpa": attention_kernel(sdpa),
    "naive": attention_kernel(naive, "bthd"),
    "layer_norm": norm_kernel(lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps)),
    "rms_norm": norm_kernel(lambda x, weight, bias, eps: functional.rms_norm(x, weight.shape, weight, eps), "rms"),
}
FAULTS = [
    ("attention", "drops a partial tile", "kernel.tiles", "length 33"),
    ("attention", "does not rescale", "kernel.tiles", ""),
    ("attention", "wrong scale", "kernel.tiles", ""),
    ("attention", "leaves output unwritten", "kernel.tiles", "batch 1, length 129, 1 head"),
    ("attention", "writes past the end", "kernel.tiles", "length 17"),
    ("attention", "scales q in place", "kernel.tiles", "length 1,"),
    ("attention", "drops channels past 128", "kernel.sizes", "of 160"),
    ("attention", "ignores strides", "kernel.views", "k transposed"),
    ("attention", "uses k's strides for v", "kernel.views", ""),
    ("attention", "reads spare cache", "kernel.views", "v sliced"),
    ("attention", "wrong groups", "kernel.groups", "4 heads of 64, 2 to a key"),
    ("attention", "anchored at the first key", "kernel.offsets", "length 1, 1 head of 64, 1 earlier"),
    ("attention", "no maximum", "kernel.scores", ""),
    ("attention", "starts its maximum at 0", "kernel.scores", ""),
    ("attention", "finite mask", "kernel.scores", "near 16,384"),
    ("attention", "decodes from a contiguous cache", "kernel.mixed", "length 1,"),
    ("attention", "leaks faintly", "kernel.causal", ""),
    ("norm", "drops a partial tile", "kernel.sizes", "width 33"),
    ("norm", "stops at 4096", "kernel.sizes", "width 4097"),
    ("norm", "ignores strides", "kernel.views", "x transposed"),
    ("norm", "overflows when wide", "kernel.mixed", "large values"),
    ("norm", "drops the bias", "norm.affine", ""),
    ("norm", "fixed epsilon", "norm.epsilon", ""),
    ("add_norm", "drops the residual", "norm.affine", ""),
    ("add_norm", "returns the old residual", "kernel.tiles", "length 1,"),
    ("rope", "wrong base", "kernel.tiles", ""),
    ("rope", "angles in bfloat16", "kernel.tiles", ""),
    ("rope", "counts on from the first position", "kernel.offsets", "batch 2, length 2"),
    ("rope", "changes its positions", "kernel.tiles", "length 1,"),
    ("rope", "ignores the offset", "kernel.offsets", "1 earlier"),
    ("rope", "uses the first row's positions", "kernel.offsets", "batch 2"),
]


def test_every_kernel_law_has_a_fault():
    assert {law for _, _, law, _ in FAULTS} >= FOR_KERNELS - {"kernel.edges"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", SOUND)
@pytest.mark.lengthy
def test_sound_kernels_pass(name, dtype):
    report = check(SOUND[name], dtype=dtype, max_length=260)
    assert report.verdict == "pass", report
    assert laws_with(report, "pass") >= {"kernel.tiles", "kernel.sizes", "kernel.views"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("kind", "fault", "law", "smallest"), FAULTS)
def test_a_fault_is_caught_shrunk_and_replayed(kind, fault, law, smallest, dtype):
    faulty = WRAPPERS[kind](fault)
    result = result_of(check(faulty, dtype=dtype, laws=law), law)
    assert result.status == "fail"
    assert dtype != "float32" or smallest in result.evidence.description
    assert replay(result.evidence.counterexample, faulty).results[0].reason == result.reason
    assert replay(result.evidence.counterexample, SOUND[kind]).verdict == "pass"


def test_a_one_pass_variance_is_caught_at_any_width_and_a_running_sum_is_not():
    assert check(WRAPPERS["norm"]("one-pass variance"), laws="norm.large").verdict == "fail"
    wide = {"laws": "kernel", "profile": "quick"}
    assert not check(norm_kernel(running_sum_norm("one-pass variance"), widths=[8192]), **wide)
    assert check(norm_kernel(running_sum_norm(), widths=[8192]), **wide)
    assert check(norm_kernel(running_sum_norm(centres=False), "rms", widths=[8192]), **wide)


def test_a_norm_that_drops_bits_of_its_input_breaks_the_norm_laws():
    def truncating(x, weight, bias, eps):
        return functional.layer_norm((x.view(torch.int32) >> 6 << 6).view(x.dtype), weight.shape, weight, bias, eps)

    assert check(norm_kernel(truncating), laws="norm.affine").verdict == "fail"


@pytest.mark.parametrize("spoil", [lambda x, y: y * (1 + 4e-6), lambda x, y: y + (x.half() - x) / 1024])
def test_a_faint_fault_in_a_wide_norm_is_caught(spoil):
    def faulty(x, weight, bias, eps):
        return spoil(x, functional.layer_norm(x, weight.shape, weight, bias, eps))

    assert not check(norm_kernel(faulty, widths=[8192]), laws="norm.affine")


def test_is_causal_is_wrong_after_earlier_tokens_unless_there_are_none():
    def prefill(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    assert laws_with(check(attention_kernel(prefill), profile="quick"), "fail") == {"kernel.offsets", "kernel.mixed"}
    assert check(attention_kernel(prefill, short_queries=False), profile="quick")


def test_a_float32_kernel_may_not_round_to_half_precision():
    assert not check(attention_kernel(lambda q, k, v: sdpa(q, k.half().float(), v)), laws="kernel.tiles")


def test_a_kernels_own_checks_are_limits_and_are_reported():
    def picky(q, k, v):
        assert q.shape[-1] in (32, 128) and q.shape[2] % 16 == 0
        return sdpa(q, k, v)

    report = check(attention_kernel(picky), profile="quick")
    assert report.verdict == "pass", report
    assert report.subjects[0].limits == ["lengths in multiples of 16"]
    assert "left out 13 of its cases" in result_of(report, "kernel.sizes").notes[0]


def test_a_large_length_multiple_still_gets_several_tiles():
    coarse = attention_kernel(sdpa, length_multiple=128, head_sizes=[16])
    assert result_of(check(coarse, profile="quick", laws="kernel.offsets"), "kernel.offsets").cases > 1
    assert check(coarse, max_length=128, laws="kernel.offsets").results[0].status == "skip"


def test_other_exceptions_and_checks_on_values_are_faults():
    def whole_tiles(q, k, v):
        return sdpa(q.unflatten(2, (-1, 16)).flatten(2, 3), k, v)

    def gives_up(q, k, v):
        assert q.abs().max() < 100
        return sdpa(q, k, v)

    assert check(attention_kernel(whole_tiles), laws="kernel.tiles").verdict == "fail"
    assert check(attention_kernel(gives_up), laws="kernel.scores").verdict == "fail"
    assert check(attention_kernel(naive, "bthd", grouped=True), laws="kernel.groups").verdict == "fail"


def test_an_assert_on_unwritten_output_and_a_passing_exception_are_faults():
    def notices(q, k, v):
        output = tiled_attention("leaves output unwritten")(q, k, v)
        assert not output.isnan().any()
        return output

    calls = itertools.count(1)

    def flaky(q, k, v):
        if next(calls) % 5 == 0:
            raise RuntimeError("no workspace")
        return tiled_attention()(q, k, v)

    assert check(attention_kernel(notices), laws="kernel.tiles").verdict == "fail"
    assert check(attention_kernel(flaky), laws="kernel.tiles").verdict == "fail"


def test_declared_limits_and_a_wide_residual_pass():
    def keeps_float32(x, residual, *rest):
        total = x.float() + residual
        return running_sum_norm()(total, *rest).to(x.dtype), total

    assert check(add_norm_kernel(keeps_float32), dtype="bfloat16", profile="quick")
    by_offset = rope("counts on from the first position")
    assert check(rope_kernel(by_offset, "bthd", pairing="adjacent", consecutive=True), profile="quick")


def test_a_compiled_kernel_is_run_compiled():
    def doubling(graph, inputs):
        return lambda *arguments: [2 * each for each in graph(*arguments)]

    options = {"laws": "kernel.tiles", "max_length": 9, "profile": "quick"}
    assert check(attention_kernel(torch.compile(naive, backend="eager"), "bthd"), **options)
    assert not check(attention_kernel(torch.compile(naive, backend=doubling), "bthd"), **options)


def test_requiring_a_family_asks_only_for_what_suits_the_subject():
    assert check(SOUND["rms_norm"], require=["norm", "kernel"], profile="quick")
    assert check(SOUND["rms_norm"], require="cache", profile="quick").verdict == "error"
    assert check("reference:gpt2", laws="shape", require="kernel", profile="quick").verdict == "error"


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: attention_kernel(sdpa, "bhd"), "layout is 'bhd'"),
        (lambda: attention_kernel("sdpa"), "not a kernel"),
        (lambda: attention_kernel(sdpa, head_sizes=[0]), "head_sizes takes"),
        (lambda: norm_kernel(sdpa, "batch"), "kind is 'batch'"),
        (lambda: rope_kernel(sdpa, head_sizes=[3]), "even head sizes"),
        (lambda: check(attention_kernel(lambda q, k: q)), "takes 2 positional arguments"),
        (lambda: check(attention_kernel(lambda q, k, v: None)), "returned NoneType"),
        (lambda: check(SOUND["sdpa"], against="reference:llama"), "compared with its formula"),
        (lambda: check(sdpa), "looks like a kernel"),
        (lambda: check(SOUND["naive"], sdpa="flash"), "never calls scaled_dot_product_attention"),
        (lambda: check(SOUND["sdpa"], sdpa="cudnn"), "cudnn backend has no kernel"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(DecoderCheckError, match=message):
        attempt()


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize(("change", "code", "said"), [("", 0, "8 held"), (", is_query)\n", 1, "bytes past the end")])
@pytest.mark.lengthy
def test_the_triton_example_in_the_interpreter(change, code, said):
    source = (EXAMPLES / "triton_attention.py").read_text()
    Path("example.py").write_text(source.replace(change, ")\n") if change else source)
    command = [sys.executable, "-m", "decodercheck", "check", "example.py:kernel", "--profile", "quick"]
    command += ["--law", "kernel.tiles"] * code
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert (done.returncode, said in done.stdout) == (code, True), done.stdout + done.stderr

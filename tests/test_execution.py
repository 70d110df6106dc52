"""Compiled modules, attention backends, coarse products and nondeterministic kernels."""

import os
import random
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import EXAMPLES, laws_with, result_of, tiny

from decodercheck import DecoderCheckError, check, preset, replay
from decodercheck.adapters.devices import CheckedLookups, full_float32
from decodercheck.reference import Decoder
from decodercheck.reference.feed_forward import FeedForward


def gpt():
    return runpy.run_path(str(EXAMPLES / "tiny_gpt.py"))["build"]()


def in_place(backend):
    decoder = gpt()
    decoder.compile(backend=backend)
    return decoder


def by_block(backend):
    decoder = gpt()
    for layer, block in enumerate(decoder.blocks):
        decoder.blocks[layer] = torch.compile(block, backend=backend)
    return decoder


def by_function(backend):
    decoder = gpt()
    decoder.forward = torch.compile(decoder.forward, backend=backend)
    return decoder


def miscompiling(graph, inputs):
    return lambda *arguments: [each * 1.01 if torch.is_tensor(each) else each for each in graph(*arguments)]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def test_a_compiled_module_passes_and_is_never_left_to_run_eagerly():
    shapes = set()

    def recording(graph, inputs):
        shapes.add(next(each.shape for each in inputs if each.dtype == torch.long))
        return graph

    compiled = torch.compile(gpt(), backend=recording, dynamic=False)
    report = check(compiled, profile="quick", laws=["shape.output", "causal.prefix", "runtime", "residual", "norm"])
    assert report.verdict == "pass" and "runtime.plain" in laws_with(report, "pass"), report
    assert len(shapes) > 8


@pytest.mark.parametrize(
    "build", [lambda backend: torch.compile(gpt(), backend=backend), in_place, by_block, by_function]
)
@pytest.mark.lengthy
def test_a_miscompiled_module_fails_and_the_compiler_is_named(build):
    result = check(build(miscompiling), laws="runtime.plain", profile="quick").results[0]
    assert result.status == "fail" and "torch.compile" in result.at_fault


def test_a_compiled_function_is_noticed_though_it_needs_no_more_compiling():
    decoder, doubled = gpt(), torch.compile(lambda x: 2 * x, backend=miscompiling, dynamic=True)
    decoder.register_forward_hook(lambda _, x, y: (doubled(y[0]), *y[1:]))
    for _ in range(2):
        assert check(decoder, laws="runtime.plain", profile="quick").verdict == "fail"


@pytest.mark.parametrize("backend", ["math", "flash"])
def test_the_backend_that_is_asked_for_runs(backend):
    seen = set()
    model = tiny("llama")
    flags = torch.backends.cuda
    model.register_forward_hook(lambda *_: seen.add((flags.math_sdp_enabled(), flags.flash_sdp_enabled())))
    report = check(model, sdpa=backend, profile="quick", laws=["causal", "runtime"])
    assert report.verdict == "pass" and backend in report.subjects[0].runtime
    assert (backend == "math", backend == "flash") in seen
    assert flags.math_sdp_enabled() and flags.flash_sdp_enabled()


@pytest.mark.lengthy
def test_a_fault_on_one_backend_names_it_and_replays():
    model = tiny("llama")
    model.lm_head.register_forward_hook(lambda _, x, y: y if torch.backends.cuda.math_sdp_enabled() else y.flip(1))
    result = result_of(check(model, sdpa="flash", laws="causal.future"), "causal.future")
    assert "the flash backend" in result.at_fault
    assert replay(result.evidence.counterexample, model).verdict == "fail"


@pytest.mark.parametrize("is_cudnns", [True, False])
def test_a_finite_mask_is_excused_only_where_it_is_cudnns(monkeypatch, is_cudnns):
    attend = torch.nn.functional.scaled_dot_product_attention

    def as_on_a_gpu(q, k, v, *_, **__):
        is_finite = torch.backends.cuda.cudnn_sdp_enabled() or not is_cudnns
        mask = torch.full((q.shape[2], k.shape[2]), -1e4 if is_finite else -torch.inf, dtype=q.dtype)
        return attend(q, k, v, mask.triu(1 + k.shape[2] - q.shape[2]))

    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", as_on_a_gpu)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    report = check(gpt(), laws="causal.future")
    assert (report.verdict, "cuDNN" in str(report)) == (("pass", True) if is_cudnns else ("fail", False))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_suspect_cannot_index_past_a_table_on_a_gpu():
    table = torch.nn.Embedding(4, 2, device="meta")  # which, like a GPU, checks no index
    with CheckedLookups():
        assert table(torch.tensor([0, 3])).shape == (2, 2)
        with pytest.raises(IndexError):
            table(torch.tensor([4]))


def test_offloaded_weights_are_named():
    decoder = gpt()
    decoder.blocks[1].to("meta")
    with pytest.raises(DecoderCheckError, match="offloaded"):
        check(decoder)


def test_a_backend_that_never_runs_is_no_pass():
    assert check(tiny("llama"), sdpa="cudnn", profile="quick").verdict == "error"
    with pytest.raises(DecoderCheckError, match="never calls scaled_dot_product_attention"):
        check("reference:llama", sdpa="flash")
    with pytest.raises(DecoderCheckError, match="no SDPA backend 'fast'"):
        check(tiny("llama"), sdpa="fast")


def test_a_trusted_run_has_no_tf32_and_the_flags_come_back():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with full_float32():
            assert torch.__version__ < "2.9" or torch.backends.cuda.matmul.fp32_precision == "ieee"
            assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.enabled)
        assert check("reference:llama", laws="parity", profile="quick")
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
        assert torch.backends.cudnn.enabled
    finally:
        torch.set_float32_matmul_precision(before)


# In a new process, because cuDNN's initial setting cannot be set again once another test has overwritten it.
INHERITANCE_SCRIPT = """
import torch
from decodercheck.adapters.devices import full_float32

backends = torch.backends
operators = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]

def read_precisions():
    original, precisions = backends.fp32_precision, []
    for inherited in ("none", "ieee", "tf32", original):
        backends.fp32_precision = inherited
        precisions.append([operator.fp32_precision for operator in (*operators, backends.cudnn.conv)])
    return precisions

for statement in (
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.mkldnn.conv.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.fp32_precision = 'ieee'",
):
    exec(statement)
    expected = read_precisions()
    with full_float32():
        assert {operator.fp32_precision for operator in operators} == {"ieee"}, statement
    assert read_precisions() == expected, statement
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="fp32_precision is new in torch 2.9")
def test_inherited_fp32_precisions_stay_inherited():
    result = subprocess.run([sys.executable, "-c", INHERITANCE_SCRIPT], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def with_feed_forward(forward):
    decoder = Decoder(preset("gpt2"))
    for block in decoder.blocks:
        block.feed_forward.__class__ = type("Changed", (FeedForward,), {"forward": forward})
    return decoder


def test_sums_in_any_order_get_a_budget_though_float64_takes_another_path():
    def shuffled(self, x):
        inner = self.activation(self.up(x))
        order = list(range(inner.shape[-1]))
        if x.dtype == torch.float32:
            random.Random(os.urandom(4)).shuffle(order)
        return inner[..., order] @ self.down.weight[:, order].T

    report = check(with_feed_forward(shuffled), laws=["causal.future", "state.repeatable"], profile="quick")
    assert report.verdict == "pass", report
    assert "identical calls differ by rounding" in report.results[0].notes[0]


def test_a_race_is_not_taken_for_rounding():
    def racing(self, x):
        return FeedForward.forward(self, x) * (1 + 0.01 * random.SystemRandom().random() * (x.dtype == torch.float32))

    assert check(with_feed_forward(racing), laws="state.repeatable").verdict == "fail"

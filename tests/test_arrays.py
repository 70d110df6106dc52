"""A function of NumPy tokens as a subject."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import laws_with, result_of
from ports import numpy_port, small_gpt2

from decodercheck import DecoderCheckError, bench, check

PARTS = {"parity.forward", "parity.sublayers"}


def wrong_sites(report):
    return [each.evidence.site for each in report.failures if each.law == "parity.sublayers"]


def test_the_example_passes_alone_and_against_its_source():
    source = small_gpt2()
    assert {"causal.future", "batch.rows", "state.inputs"} <= laws_with(check(numpy_port(source)), "pass")
    report = check(numpy_port(source), against=source)
    assert report.verdict == "pass" and PARTS | {"parity.weights"} <= laws_with(report, "pass"), report
    assert "length up to 80" in report.subjects[0].limits


def test_every_wrong_sublayer_is_named():
    source = small_gpt2()
    port = numpy_port(source)
    port.weights["h.0.attn.c_proj.weight"] = port.weights["h.0.attn.c_proj.weight"].T
    port.weights["h.2.mlp.c_proj.bias"] = np.zeros(32, np.float32)
    report = check(port, against=source, laws="parity")
    assert wrong_sites(report) == ["layer 0, self-attention", "layer 2, feed-forward"]
    assert [fault[0].cause_id for fault in report.faults] == [
        "transposed",
        "not_loaded",
    ]


def as_in_transformers(port, tokens):
    logits, stream = port(tokens)
    return SimpleNamespace(logits=logits, hidden_states=(*stream[:-1:2], port.norm("ln_f", stream[-1])))


def after_each_block(port, tokens):
    logits, stream = port(tokens)
    return {"logits": logits.astype(np.float64), "hidden_states": np.stack(stream[2::2])}


def one_sequence(port, tokens):
    (length,) = tokens.shape
    logits, stream = port(tokens.reshape(1, length))
    return logits[0], [each[0] for each in stream[::2]]


@pytest.mark.parametrize("style", [as_in_transformers, after_each_block, one_sequence])
@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.lengthy
def test_hidden_states_are_read_in_their_usual_forms(style, layer):
    source = small_gpt2()
    port = numpy_port(source)
    assert laws_with(check(partial(style, port), against=source, laws="parity"), "pass") == PARTS
    port.weights[f"h.{layer}.attn.c_proj.weight"] = port.weights[f"h.{layer}.attn.c_proj.weight"].T
    report = check(partial(style, port), against=source, laws="parity")
    is_normed = style is as_in_transformers and layer == 2
    assert wrong_sites(report) == [f"layer {layer}, block" + " (with the final norm)" * is_normed]


def test_inputs_of_blocks_are_told_from_outputs_and_from_what_is_no_stream():
    source = small_gpt2()
    port = numpy_port(source)
    port.weights["h.1.attn.c_proj.weight"] = port.weights["h.1.attn.c_proj.weight"].T
    for shown, sites in ((lambda x: x, ["layer 1, block"]), (lambda x: x[..., ::-1], [])):

        def function(tokens, shown=shown):
            logits, stream = port(tokens)
            return logits, [shown(each) for each in stream[:-1:2]]

        assert wrong_sites(check(function, against=source, laws="parity.sublayers")) == sites


@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.lengthy
def test_logits_alone_give_a_verdict_and_say_how_to_get_the_layer(last_only):
    source = small_gpt2()
    port = numpy_port(source)

    def logits(tokens):
        return port(tokens)[0][:, -1] if last_only else port(tokens)[0]

    report = check(logits, against=source, profile="quick")
    assert report and "return (logits, hidden_states)" in result_of(report, "parity.sublayers").reason
    port.heads = 2
    assert laws_with(check(logits, against=source, profile="quick"), "fail") == {"parity.forward"}


def test_a_leak_is_found_with_no_source():
    port = numpy_port(small_gpt2())
    assert not check(lambda tokens: port(tokens)[0] + tokens[:, -1:, None] / 1e3, laws="causal.future")


def test_a_fault_on_one_token_need_not_recur():
    source = small_gpt2()
    port = numpy_port(source)
    assert not check(lambda tokens: port(np.where(tokens == 77, 78, tokens))[0], against=source, laws="parity.forward")


def test_a_function_in_half_precision_is_judged_at_it_only_if_that_is_declared():
    source = small_gpt2()
    half = small_gpt2().bfloat16().eval()
    half.load_state_dict(source.state_dict())

    def logits(tokens):
        return half(torch.from_numpy(tokens)).logits.detach().float().numpy()

    assert check(logits, against=source, dtype="bfloat16", laws="parity.forward", max_length=20)
    assert not check(logits, against=source, laws="parity.forward", max_length=20)


def test_an_unrelated_function_is_named():
    port = numpy_port(small_gpt2())
    report = check(lambda tokens: port(tokens)[0], against=small_gpt2(), laws="parity.forward", profile="quick")
    assert "unrelated" in report.failures[0].cause


def test_a_function_can_be_the_source_and_can_be_timed():
    source = small_gpt2()
    assert check(source, against=numpy_port(source), laws="parity", profile="quick")
    assert bench(numpy_port(source), prompt=[4], max_seconds=0.05).latency[0].p50_ms > 0


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda config: config.width, "raised AttributeError"), (lambda tokens: tokens, r"returned int64 \[2, 5\]")],
)
def test_a_function_that_is_no_decoder_is_refused(function, words):
    with pytest.raises(DecoderCheckError, match=words):
        check(function)

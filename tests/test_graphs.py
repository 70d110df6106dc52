"""Laws on graphs that other tools exported."""

import json
from pathlib import Path

import graphs
import onnx
import pytest
import torch
from graphs import Flat, Source, edited, fused, node_named, traced
from helpers import CORE, families_held, laws_with, result_of, tiny
from onnx import helper, numpy_helper

from decodercheck import DecoderCheckError, check, replay


def test_a_correct_graph_passes_alone_and_against_its_source():
    report = check(traced(Flat()), against=Source)
    assert report.verdict == "pass", report
    assert families_held(report) == CORE | {"padding", "batch", "state", "runtime", "parity"}
    assert {"parity.forward", "parity.padded", "parity.cached", "parity.contents"} <= laws_with(report, "pass")
    assert report.subjects[0].limits == [f"length up to {graphs.POSITIONS}"]


@pytest.mark.parametrize(
    ("fault", "law"),
    [
        ("frozen past", "cache.steps"),
        ("ignored mask", "padding.contents"),
        ("restarting positions", "cache.steps"),
        ("no causal mask", "causal.future"),
        ("misaligned chunk", "cache.chunked"),
    ],
)
def test_a_faulty_export_fails_without_its_source(fault, law):
    report = check(traced(Flat(fault)))
    failure = result_of(report, law)
    assert (report.verdict, failure.status) == ("fail", "fail")
    assert failure.at_fault.startswith("the export")
    assert replay(failure.evidence.counterexample).results[0].reason == failure.reason
    if fault == "misaligned chunk":
        assert result_of(report, "cache.steps").status == "pass"


def test_a_past_that_is_frozen_in_the_signature_is_no_limit():
    report = check(traced(Flat(), fixed=("past",)), profile="quick")
    assert "frozen at 2" in result_of(report, "cache.steps").reason
    assert result_of(report, "causal.future").status == "pass"


@pytest.mark.parametrize(("length", "past"), [(1, 12), (4, 12)])
@pytest.mark.lengthy
def test_a_graph_of_fixed_shapes_is_checked_inside_them(length, past):
    shapes = {"length": length, "past": past, "fixed": ("batch", "length", "past", "total")}
    report = check(traced(Flat(), **shapes), against=Source)
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE
    assert "batch up to 2" in report.subjects[0].limits
    assert check(traced(Flat("ignored mask"), **shapes), against=Source, profile="quick").verdict == "fail"


def test_a_wrong_cache_is_named_by_parity():
    def scale_the_cached_keys(graph):
        """Consistently on the way out and in, so that no logit moves."""
        graph.initializer.append(numpy_helper.from_array(torch.tensor(2.0).numpy(), "two"))
        for node in graph.node:
            node.input[:] = [f"{name}.own" if name.endswith("1.key") else name for name in node.input]
            node.output[:] = [f"{name}.own" if name.endswith("1.key") else name for name in node.output]
        graph.node.append(helper.make_node("Div", ["past_key_values.1.key", "two"], ["past_key_values.1.key.own"]))
        graph.node.append(helper.make_node("Mul", ["present.1.key.own", "two"], ["present.1.key"]))

    report = check(edited(traced(Flat()), scale_the_cached_keys), against=Source, laws="parity", profile="quick")
    assert laws_with(report, "fail") == {"parity.contents"}
    assert "present.1.key" in report.failures[0].reason


def test_a_fault_that_the_source_shares_is_put_down_to_it():
    source = Source()
    source.flat.fault = "no causal mask"
    report = check(traced(source.flat), against=source, laws="causal.future")
    assert report.failures[0].at_fault.startswith("the source")


def _without_skip(graph):
    add = node_named(graph, "/layers.1/Add_1")
    add.op_type, add.input[:] = "Identity", add.input[1:]


def _skip_from_norm(graph):
    node_named(graph, "/layers.1/Add_1").input[0] = node_named(graph, "/layers.1/n2/LayerNormalization").output[0]


def _stale_skip(graph):
    node_named(graph, "/layers.1/Add_1").input[0] = node_named(graph, "/layers.1/Add").input[0]


def _without_norm(graph):
    norm = node_named(graph, "/layers.1/n2/LayerNormalization")
    norm.CopyFrom(helper.make_node("Identity", norm.input[:1], norm.output))


def _other_epsilon(graph):
    next(each for each in node_named(graph, "/layers.1/n1/LayerNormalization").attribute if each.f).f = 1e-3


def _layer_dropped(graph):
    node_named(graph, "/norm/LayerNormalization").input[0] = node_named(graph, "/layers.0/Add_1").output[0]


@pytest.mark.parametrize(
    ("edit", "law"),
    [
        (_without_skip, "residual.identity"),
        (_skip_from_norm, "residual.identity"),
        (_stale_skip, "residual.equation"),
        (_layer_dropped, "residual.stack"),
        (_without_norm, "norm.applied"),
        (_other_epsilon, "norm.epsilon"),
    ],
)
def test_a_fault_inside_a_lone_graph_is_found_with_its_layer(edit, law):
    result = check(edited(traced(Flat()), edit), laws=law).results[0]
    assert (result.status, result.layer) == ("fail", 1)


def test_a_missing_skip_before_another_block_is_found():
    def without_skip(graph):
        add = node_named(graph, "/layers.0/Add_1")
        add.op_type, add.input[:] = "Identity", add.input[1:]

    result = check(edited(traced(Flat()), without_skip), laws="residual.identity").results[0]
    assert (result.status, result.layer) == ("fail", 0)


def test_a_past_that_the_exporter_dropped_is_an_error():
    class IgnoresPast(Flat):
        def forward(self, tokens, mask, positions, *pasts):
            empty = [torch.zeros(tokens.shape[0], graphs.H, 0, graphs.D // graphs.H)] * len(pasts)
            return super().forward(tokens, mask[:, -tokens.shape[1] :], positions, *empty)

    with pytest.raises(DecoderCheckError, match="takes no past"):
        check(traced(IgnoresPast()))


def test_steps_are_not_compared_with_themselves():
    path = traced(Flat("restarting positions"), length=1, past=12, fixed=("length", "past", "total"))
    report = check(path, against=Source, laws=["cache.steps", "parity.cached"], profile="quick")
    assert [result.status for result in report.results] == ["skip", "fail"]


def test_the_config_beside_a_graph_declares_its_epsilon():
    config = {"vocab_size": graphs.V, "n_layer": graphs.LAYERS, "layer_norm_epsilon": 1e-6}
    Path("config.json").write_text(json.dumps(config))
    assert check(traced(Flat()), laws="norm.epsilon").verdict == "fail"
    Path("config.json").write_text(json.dumps(config | {"vocab_size": 7}))  # some other model's
    assert check("model.onnx", laws="norm.epsilon").verdict == "pass"


def test_left_padding_on_a_genai_graph_is_reported_and_unpadded_use_passes():
    report = check(fused())
    assert laws_with(report, "fail") == {"padding.contents", "cache.padded"}
    assert "left pads" in result_of(report, "padding.contents").evidence.description
    unpadded = check("fused,padding=none")
    assert unpadded.verdict == "pass" and families_held(unpadded) >= CORE
    assert "optimisation extended; past and present share a buffer" in unpadded.subjects[0].runtime
    assert unpadded.subjects[0].limits == ["length up to 70", "batch for several tokens on a warm cache up to 1"]


def test_a_fused_add_and_norm_that_is_wired_wrongly_is_found():
    result = check(fused(skip_from_norm="1.attention"), laws="residual.identity").results[0]
    assert (result.status, result.layer) == ("fail", 1)


def test_a_graph_that_cannot_share_its_buffer_is_blamed_for_that():
    result = check(traced(Flat()) + ",share_buffer=true", laws="cache.steps", profile="quick").results[0]
    assert result.at_fault.startswith("the shared cache buffer")


def test_a_float16_overflow_names_its_first_node():
    model = Flat().half()
    assert result_of(check(traced(model), laws="runtime"), "runtime.range").status == "pass"
    with torch.no_grad():
        model.layers[1].mlp[2].bias.fill_(4e4)
        model.layers[1].out.bias.fill_(4e4)
    result = check(traced(model), laws="runtime.range").results[0]
    assert (result.status, result.evidence.site) == ("fail", "layer 1, node (Add /layers.1/Add_1)")


def test_a_float16_graph_is_judged_against_a_float32_graph():
    exact = traced(Flat(), "exact.onnx")
    assert check(traced(Flat().half()), against=exact, laws="parity")
    wrong = Flat()
    with torch.no_grad():
        wrong.layers[0].out.weight.mul_(1.2)
    assert check(traced(wrong.half()), against=exact, laws="parity.forward").verdict == "fail"


@pytest.mark.lengthy
def test_a_prefill_and_its_decoding_step_from_transformers_pass():
    exporters = pytest.importorskip("transformers.exporters")
    model, mask = tiny("llama", num_hidden_layers=1).eval(), torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    sample = {"input_ids": torch.randint(3, 80, (2, 4)), "attention_mask": mask}
    exporters.OnnxExporter().export_for_generation(model, sample, exporters.OnnxConfig(dynamic=True)).save_pretrained(
        "out"
    )
    assert len(onnx.load("out/decode.onnx").graph.input) == 5
    report = check("out", against=model, profile="quick")
    assert report.verdict == "pass", report
    assert {"cache.steps", "padding.amount", "norm.affine", "parity.contents"} <= laws_with(report, "pass")

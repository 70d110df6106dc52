"""Quantised graphs, made by onnxruntime's own tools."""

import numpy
import onnx
import pytest
import torch
from graphs import CACHE, D, Flat, H, Source, V, edited, traced
from helpers import CORE, families_held, laws_with, result_of
from onnx import numpy_helper
from onnxruntime import quantization

from decodercheck import DecoderCheckError, check


def int4(model):
    tools = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantiser = tools.MatMulNBitsQuantizer(onnx.load(traced(model)), block_size=16, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    quantiser.model.save_model_to_file("quantised.onnx")
    return "quantised.onnx"


def dynamic(model):
    quantization.quantize_dynamic(traced(model), "quantised.onnx", weight_type=quantization.QuantType.QUInt8)
    return "quantised.onnx"


def static(model):
    class Calibration(quantization.CalibrationDataReader):
        def __init__(self):
            feeds = {"input_ids": numpy.random.default_rng(0).integers(V, size=(8, 80))}
            feeds |= {"attention_mask": numpy.ones((8, 80), int), "position_ids": numpy.arange(80)[None].repeat(8, 0)}
            self.left = [feeds | {f"past_key_values.{name}": numpy.zeros((8, H, 0, D // H), "f") for name in CACHE}]

        def get_next(self):
            return self.left.pop() if self.left else None

    path = traced(model)
    products = [node.name for node in onnx.load(path).graph.node if "/MatMul" in node.name and node.name.count("/") > 2]
    unsigned = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
    quantization.quantize_static(path, "quantised.onnx", Calibration(), nodes_to_quantize=products, **unsigned)
    return "quantised.onnx"


@pytest.mark.parametrize(("quantise", "settings"), [(int4, ""), (static, ""), (dynamic, ",allow_coupling=true")])
@pytest.mark.lengthy
def test_the_laws_hold_and_parity_is_a_divergence(quantise, settings):
    report = check(quantise(Flat()) + settings, against=Source)
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE
    found = result_of(report, "parity.forward").divergence
    assert 0 < found.kl < 3 * found.explained_kl and found.top_token_agreement > 0.5
    assert "KL divergence" in str(report) and "top-token agreement" in str(report)


@pytest.mark.parametrize("quantise", [int4, static, dynamic])
@pytest.mark.lengthy
def test_quantisation_excuses_no_fault(quantise):
    settings = {"laws": ["cache.chunked", "parity.forward"], "against": Source}
    assert laws_with(check(quantise(Flat("misaligned chunk")), **settings), "fail") == {"cache.chunked"}
    wrong = Flat()
    with torch.no_grad():
        wrong.layers[0].mlp[2].weight.neg_()
    assert laws_with(check(quantise(wrong), **settings), "fail") == {"parity.forward"}


def test_coupling_by_dynamic_quantisation_is_named_and_a_real_leak_is_not():
    coupled = check(dynamic(Flat()), laws="causal.future").results[0]
    assert coupled.status == "fail" and "dynamic quantisation" in coupled.cause
    leak = check(dynamic(Flat("no causal mask")) + ",allow_coupling=true", laws="causal.future").results[0]
    assert (leak.status, leak.cause) == ("fail", None)


def test_a_miscalibrated_activation_is_no_excuse():
    def coarsen(graph):
        scales = {node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"}
        for tensor in graph.initializer:
            if tensor.name in scales:
                tensor.CopyFrom(
                    numpy_helper.from_array(numpy_helper.to_array(tensor) * numpy.float32(100), tensor.name)
                )

    assert check(edited(static(Flat()), coarsen), against=Source, laws="parity.forward").verdict == "fail"


def test_the_cache_shows_a_fault_that_the_logits_noise_hides():
    wrong = Flat()
    with torch.no_grad():
        wrong.layers[1].qkv.weight[2 * D :] *= 1.6
    report = check(int4(wrong), against=Source, laws=["parity.forward", "parity.contents"])
    assert "present.1.value" in result_of(report, "parity.contents").reason


def test_the_source_may_be_a_graph():
    assert check(int4(Flat()), against=traced(Flat(), "exact.onnx"), laws="parity.forward", profile="quick")


def test_a_quantised_graph_is_no_standard_for_an_exact_one():
    with pytest.raises(DecoderCheckError, match="4-bit weights"):
        check(Source, against=int4(Flat()))

"""External data, bfloat16 and quantised number formats."""

from pathlib import Path

import numpy
import onnx
import pytest
import torch
from graphs import Flat, Source, edited, node_named, traced
from helpers import laws_with, result_of
from onnx import TensorProto, helper, numpy_helper

from decodercheck import DecoderCheckError, check
from decodercheck.adapters import adapt
from decodercheck.adapters.graph.graph import Graph, op, port
from decodercheck.adapters.graph.loading import ModelFile
from decodercheck.adapters.graph.quantisation import quantisation_of
from decodercheck.adapters.graph.runtime import PLAIN, as_tensor
from decodercheck.adapters.weights import Quantisation, Role

POSITION_TABLE = "positions.weight"


def pop_initializer(graph, name):
    tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor)
    graph.initializer.remove(tensor)
    return values


def move_table_into_subgraphs(graph):
    """One branch holds it as an initializer, and the other as a node's attribute."""
    table = numpy_helper.from_array(pop_initializer(graph, POSITION_TABLE), "table")
    outputs = [helper.make_tensor_value_info("selected", TensorProto.FLOAT, None)]
    then_branch = helper.make_graph([op("Identity", ["table"], "selected")], "then", [], outputs, [table])
    else_branch = helper.make_graph([op("Constant", [], "selected", value=table)], "else", [], outputs)
    graph.initializer.append(numpy_helper.from_array(numpy.array(True), "condition"))
    graph.node.insert(0, op("If", ["condition"], POSITION_TABLE, then_branch=then_branch, else_branch=else_branch))


def make_table_sparse(graph):
    table = pop_initializer(graph, POSITION_TABLE)
    values, indices = numpy_helper.from_array(table.ravel(), POSITION_TABLE), numpy.arange(table.size)
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(indices), table.shape))


def remove_skip_connection(graph):
    add = node_named(graph, "/layers.1/Add_1")
    add.op_type, add.input[:] = "Identity", add.input[1:]


def save_with_external_data(path):
    Path("export").mkdir()
    settings = {"save_as_external_data": True, "convert_attribute": True, "location": "model.data"}
    onnx.save(onnx.load(path), "export/model.onnx", **settings)
    return "export/model.onnx"


@pytest.mark.parametrize("edit", [move_table_into_subgraphs, make_table_sparse])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_tensors_outside_the_initializers_hide_no_fault(edit, is_faulty):
    path = edited(traced(Flat()), edit)
    path = save_with_external_data(edited(path, remove_skip_connection) if is_faulty else path)
    result = check(path, laws="residual.identity", profile="quick").results[0]
    assert result.status == ("fail" if is_faulty else "pass")


def test_a_missing_data_file_of_an_attribute_is_an_input_error():
    value = numpy_helper.from_array(numpy.ones(1000, "float32"))
    graph = helper.make_graph([op("Constant", [], "y", value=value)], "graph", [], [port("y", TensorProto.FLOAT)])
    onnx.save(helper.make_model(graph), "model.onnx")
    path = save_with_external_data("model.onnx")
    Path("export/model.data").unlink()
    with pytest.raises(DecoderCheckError, match=r"model\.data, which is missing"):
        check(path)


def test_a_graph_that_runs_but_cannot_be_traced_does_not_pass(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("the CPU provider lacks a kernel")

    monkeypatch.setattr("decodercheck.adapters.graph.trace.every_value", raise_error)
    report = check(traced(Flat()), laws=["runtime.plain", "causal.future", "residual"], profile="quick")
    assert (report.verdict, result_of(report, "runtime.plain").status) == ("error", "error")


BFLOAT16_LAWS = ["shape.dtype", "causal.future", "cache.steps", "norm.affine", "residual.identity", "parity.forward"]


def test_a_bfloat16_graph_passes():
    report = check(traced(Flat().bfloat16()), against=Source, laws=BFLOAT16_LAWS, profile="quick")
    assert laws_with(report, "pass") == set(BFLOAT16_LAWS), report
    assert report.subjects[0].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("fault", "law"), [("no causal mask", "causal.future"), ("restarting positions", "cache.steps")]
)
def test_a_faulty_bfloat16_graph_fails(fault, law):
    assert check(traced(Flat(fault).bfloat16()), laws=law, profile="quick").verdict == "fail"


def test_each_bfloat16_node_is_rounded():
    nodes = (op("Add", ["x", "large"], "sum"), op("Sub", ["sum", "large"], "y"))
    weights = {"large": torch.tensor(256.0).bfloat16()}
    graph = Graph(nodes, weights, {}, (port("x", TensorProto.BFLOAT16),), ("y",), {"": 18})
    x = torch.tensor([0.5, 2.5, 7.25]).bfloat16()
    actual = PLAIN.open(graph).run({"x": x}, ["y"])["y"]
    assert actual.dtype == torch.bfloat16 and torch.equal(actual, (x + 256) - 256)


def test_bfloat16_values_cross_a_native_session_unchanged():
    graph = Graph((op("Identity", ["x"], "y"),), {}, {}, (port("x", TensorProto.BFLOAT16),), ("y",), {"": 18})
    runner, x = PLAIN.open(graph), torch.randn(2, 3).bfloat16()
    assert not runner.is_emulated
    assert torch.equal(as_tensor(runner.run({"x": runner.place("x", x)}, (), {"y": None})["y"]), x)


def quantise_bnb4(model, quant_type):
    tools = pytest.importorskip("onnxruntime.quantization.matmul_bnb4_quantizer")
    quantiser = tools.MatMulBnb4Quantizer(onnx.load(traced(model)), quant_type, 16)
    quantiser.process()
    quantiser.model.save_model_to_file("bnb4.onnx")
    return "bnb4.onnx"


def build_faulty_model(scale):
    model = Flat()
    with torch.no_grad():
        model.layers[0].mlp[2].weight.mul_(scale)
    return model


@pytest.mark.parametrize(("quant_type", "scale", "status"), [(0, 1, "pass"), (1, 1, "pass"), (1, -1, "fail")])
def test_bnb4_weights_are_judged_at_their_own_levels(quant_type, scale, status):
    path = quantise_bnb4(build_faulty_model(scale), quant_type)
    result = check(path, against=Source, laws="parity.forward", profile="quick").results[0]
    assert (result.status, result.floor_source) == (status, "the bit width")


def quantise_int16(graph):
    for name in [node.input[1] for node in graph.node if node.op_type == "MatMul" and "::" in node.input[1]]:
        weight = pop_initializer(graph, name)
        scale = numpy.array(abs(weight).max() / 32767, "float32")
        levels = numpy_helper.from_array((weight / scale).round().astype("int16"), f"{name}.levels")
        graph.initializer.extend([levels, numpy_helper.from_array(scale, f"{name}.scale")])
        graph.node.insert(0, op("DequantizeLinear", [levels.name, f"{name}.scale"], name, domain="com.microsoft"))


@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (1.005, "fail")])
def test_int16_weights_do_not_get_the_noise_floor_of_int8(scale, verdict):
    model = onnx.load(edited(traced(build_faulty_model(scale)), quantise_int16))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, "model.onnx")
    assert adapt("model.onnx").traits.quantisation.bits == 16
    assert check("model.onnx", against=Source, laws="parity.forward", profile="quick").verdict == verdict


def read_scheme(nodes, initializers):
    graph = helper.make_graph(nodes, "graph", [], [port("y", TensorProto.FLOAT)], initializers)
    return quantisation_of(ModelFile(helper.make_model(graph), Path()).graphs()[0], None)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("type_name", "bits", "level_count"),
    [("INT2", 2, 0), ("UINT4", 4, 0), ("FLOAT4E2M1", 4, 15), ("FLOAT8E5M2", 8, 255)],
)
def test_the_data_type_of_a_weight_gives_its_bit_width(type_name, bits, level_count, is_constant):
    if not hasattr(TensorProto, type_name):
        pytest.skip(f"this release of onnx has no {type_name}")
    weight = TensorProto(name="w", data_type=getattr(TensorProto, type_name), dims=[8, 8], raw_data=bytes(8 * bits))
    nodes = [op("DequantizeLinear", ["w", "scale"], "y")]
    scheme = (
        read_scheme([op("Constant", [], "w", value=weight), *nodes], [])
        if is_constant
        else read_scheme(nodes, [weight])
    )
    assert (scheme.bits, len(scheme.levels)) == (bits, level_count)


def test_a_float_weight_that_is_quantised_in_the_graph_counts():
    nodes = [op("QuantizeLinear", ["w", "scale"], "levels"), op("DequantizeLinear", ["levels", "scale"], "y")]
    assert read_scheme(nodes, [numpy_helper.from_array(numpy.ones((8, 8), "float32"), "w")]).bits == 8


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (4, 64)), ({"expert_weight_bits": 8, "block_size": 16}, (8, 16)), ({"fc2_expert_weight_bits": 2}, (2, 64))],
)
def test_quantised_experts_count(settings, expected):
    shapes = {"fc1": (4, 64, 16), "fc2": (4, 32, 32)}
    weights = [numpy_helper.from_array(numpy.zeros(shape, "uint8"), name) for name, shape in shapes.items()]
    node = op("QMoE", ["x", "router", "fc1", "scale1", "", "fc2", "scale2"], "y", domain="com.microsoft", **settings)
    scheme = read_scheme([node], weights)
    assert (scheme.bits, scheme.group) == expected


def test_weights_are_rounded_to_the_nearest_uneven_level():
    scheme = Quantisation(2, None, levels=(-1.0, 0.0, 0.25, 1.0))
    actual = scheme.rounded(Role("matrix", 4), torch.tensor([[-1.5, 0.2, 0.9, 2.0]]))
    assert actual.tolist() == [[-2.0, 0.0, 0.5, 2.0]]

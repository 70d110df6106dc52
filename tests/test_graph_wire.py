"""Large weights, written and read in place."""

import re
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from decodercheck.adapters import AdapterError
from decodercheck.adapters.graph import loading, wire

WEIGHTS = {
    "transposed": numpy.random.default_rng(0).random((200, 300), "float32").T,
    "odd": numpy.arange(70_001).astype("uint8"),
    "half": numpy.linspace(0, 1, 40_000, dtype="float16"),
    "packed": numpy.linspace(0, 1, 40_000).astype(helper.tensor_dtype_to_np_dtype(TensorProto.UINT32)),
}


@pytest.fixture(params=["by protobuf", "streamed"])
def path(request):
    nodes = [helper.make_node("Shape", [name], [f"{name}.shape"]) for name in WEIGHTS]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    model = helper.make_model(helper.make_graph(nodes, "graph", [], outputs))
    if request.param == "streamed":
        with Path("blob").open("wb") as file:
            wire.write(file, model, WEIGHTS)
    else:
        model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in WEIGHTS.items())
        onnx.save(model, "blob", format="protobuf")
    Path("model.onnx").symlink_to("blob")  # as in the Hugging Face cache
    return Path("model.onnx")


def test_both_readers_see_what_was_written(path):
    assert len(wire.outline(path)) < 1000
    [graph] = loading.ModelFile.read(path).graphs()
    for tensor in onnx.load(path).graph.initializer:
        assert numpy.array_equal(numpy_helper.to_array(tensor), WEIGHTS[tensor.name])
    assert numpy.array_equal(numpy_helper.to_array(graph.packed["packed"]), WEIGHTS["packed"])
    for name in WEIGHTS.keys() - {"packed"}:
        assert torch.equal(graph.weights[name], torch.tensor(WEIGHTS[name]))


@pytest.mark.parametrize("kept", [3, 100_000, -1])
def test_a_truncated_file_is_named_as_such(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(AdapterError, match=re.escape("model.onnx is truncated")):
        loading.ModelFile.read(path)

"""An ONNX graph as flat lists, with its weights held apart so that copies can share them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy
import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT64: torch.int64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT16: torch.int16,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.BOOL: torch.bool,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
SHAPE_READERS = ("Shape", "Size")
_FED_FROM = 2**16
_INLINE_UP_TO = 1024  # elements; the runtime reads shapes and axes only from the model itself


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[NodeProto, ...]
    weights: Mapping[str, Tensor]
    packed: Mapping[str, TensorProto]  # weights in types that numpy lacks, such as int4
    inputs: tuple[ValueInfoProto, ...]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int]

    @cached_property
    def makers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def readers(self) -> dict[str, list[NodeProto]]:
        readers: dict[str, list[NodeProto]] = {}
        for node in self.nodes:
            for name in reads(node):
                readers.setdefault(name, []).append(node)
        return readers

    @property
    def has_bfloat16(self) -> bool:
        types = [value.type.tensor_type.elem_type for value in self.inputs]
        types += [attribute.i for node in self.nodes for attribute in node.attribute if attribute.name == "to"]
        return TensorProto.BFLOAT16 in [*types, *(CODES[weight.dtype] for weight in self.weights.values())]

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Of the weight that this value is, give or take its dtype."""
        while name in self.makers and self.makers[name].op_type in ("Cast", "DequantizeLinear", "QuantizeLinear"):
            name = self.makers[name].input[0]
        if name in self.packed:
            return tuple(self.packed[name].dims)
        return tuple(self.weights[name].shape) if name in self.weights else ()

    def downstream(self, names: Iterable[str]) -> set[str]:
        """The values whose numbers, not just their shapes, depend on these."""
        found = set(names)
        for node in self.nodes:
            if node.op_type not in SHAPE_READERS and not found.isdisjoint(reads(node)):
                found.update(filter(None, node.output))
        return found

    def computing(self, outputs: Iterable[str], given: Collection[str] = ()) -> "Graph":
        """Only what these outputs need, if the `given` values are known."""
        outputs = tuple(dict.fromkeys(outputs))
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.output):
                nodes.append(node)
                needed.update(reads(node))
        needed.difference_update(given)
        return replace(
            self,
            nodes=tuple(reversed(nodes)),
            weights={name: weight for name, weight in self.weights.items() if name in needed},
            packed={name: weight for name, weight in self.packed.items() if name in needed},
            outputs=outputs,
        )

    def model(self) -> tuple[bytes, dict[str, Tensor], dict[str, Tensor]]:
        """The model; the weights that a session is to copy in; and the largest, which it takes as inputs.

        A check holds a dozen sessions, and each would otherwise keep its own copy of every matrix.
        """
        fed = {
            name: each for name, each in self.weights.items() if each.numel() > _FED_FROM and each.is_floating_point()
        }
        held = {name: each for name, each in self.weights.items() if name not in fed}
        external = {name: weight for name, weight in held.items() if weight.numel() > _INLINE_UP_TO}
        tensors = [
            _stub(name, weight) if name in external else convert_to_proto(name, weight) for name, weight in held.items()
        ]
        inputs = [*self.inputs, *(helper.make_tensor_value_info(n, CODES[w.dtype], w.shape) for n, w in fed.items())]
        outputs = [ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "graph", inputs, outputs, [*tensors, *self.packed.values()])
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        version = max(7, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        return ModelProto(graph=graph, opset_import=opsets, ir_version=version).SerializeToString(), external, fed


def view_as_numpy(tensor: Tensor) -> numpy.ndarray:
    """A contiguous array. numpy has no bfloat16, so that dtype is returned as its uint16 bit patterns."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()


def convert_to_tensor(proto: TensorProto) -> Tensor:
    values = numpy_helper.to_array(proto).copy()
    if proto.data_type == TensorProto.BFLOAT16:
        return torch.from_numpy(values.view(numpy.uint16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def convert_to_proto(name: str, weight: Tensor) -> TensorProto:
    raw_data = view_as_numpy(weight).tobytes()
    return TensorProto(name=name, data_type=CODES[weight.dtype], dims=weight.shape, raw_data=raw_data)


def _stub(name: str, weight: Tensor) -> TensorProto:
    stub = TensorProto(name=name, data_type=CODES[weight.dtype], dims=weight.shape, data_location=TensorProto.EXTERNAL)
    stub.external_data.add(key="location", value="in memory")
    return stub


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    if node.op_type in ("If", "Loop", "Scan"):
        yield from (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and the names that its subgraphs use."""
    inner = [name for graph in subgraphs(node) for each in graph.node for name in reads(each)]
    return [name for name in node.input if name] + inner


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def optional(names: Iterable[str], count: int) -> list[str]:
    """Optional inputs or outputs that were left out are empty names."""
    return [*names, *[""] * count][:count]


def rewired(node: NodeProto, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> NodeProto:
    return NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        name=node.name,
        attribute=node.attribute,
        input=node.input if inputs is None else inputs,
        output=node.output if outputs is None else outputs,
    )


def op(op_type: str, inputs: Iterable[str], output: str, **settings: Any) -> NodeProto:
    return onnx.helper.make_node(op_type, list(inputs), [output], **settings)


def port(name: str, code: int) -> ValueInfoProto:
    """An input of any shape."""
    return helper.make_tensor_value_info(name, code, None)

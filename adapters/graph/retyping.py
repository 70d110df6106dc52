"""Rewriting the floating-point types of a graph."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from .graph import CODES, DTYPES, FLOAT_TYPES, Graph, convert_to_proto, convert_to_tensor, op, port, rewired, subgraphs

TypeMap = Mapping[int, int]  # from one TensorProto data type to another


def retyped(graph: Graph, dtype: torch.dtype) -> Graph:
    """Every real number in one dtype, whatever the graph casts it to."""
    return convert_graph(graph, dict.fromkeys(FLOAT_TYPES, CODES[dtype]))


def convert_graph(graph: Graph, type_map: TypeMap) -> Graph:
    dtypes = {DTYPES[old]: DTYPES[new] for old, new in type_map.items()}
    return replace(
        graph,
        nodes=tuple(convert_node(node, type_map) for node in graph.nodes),
        weights={name: weight.to(dtypes.get(weight.dtype, weight.dtype)) for name, weight in graph.weights.items()},
        inputs=tuple(_convert_port(value, type_map) for value in graph.inputs),
    )


def _convert_port(value: ValueInfoProto, type_map: TypeMap) -> ValueInfoProto:
    copy = ValueInfoProto(name=value.name, type=value.type)
    if copy.type.tensor_type.elem_type in type_map:
        copy.type.tensor_type.elem_type = type_map[copy.type.tensor_type.elem_type]
    return copy


def convert_node(node: NodeProto, type_map: TypeMap) -> NodeProto:
    copy = rewired(node) if node.attribute or node.op_type == "ConstantOfShape" else node
    if copy.op_type == "ConstantOfShape" and not copy.attribute:  # it then makes float32 zeros
        copy.attribute.add(name="value", type=AttributeProto.TENSOR, t=numpy_helper.from_array(torch.zeros(1).numpy()))
    for attribute in copy.attribute:
        if attribute.name in ("to", "dtype") and attribute.i in type_map:
            attribute.i = type_map[attribute.i]
        elif attribute.type == AttributeProto.TENSOR:
            _convert_tensor(attribute.t, type_map)
    for inner in subgraphs(copy):
        _convert_subgraph(inner, type_map)
    return copy


def _convert_subgraph(graph: GraphProto, type_map: TypeMap) -> None:
    del graph.value_info[:]
    for tensor in graph.initializer:
        _convert_tensor(tensor, type_map)
    for value in (*graph.input, *graph.output):
        value.CopyFrom(_convert_port(value, type_map))
    for node in graph.node:
        node.CopyFrom(convert_node(rewired(node), type_map))


def _convert_tensor(tensor: TensorProto, type_map: TypeMap) -> None:
    if tensor.data_type in type_map:
        values = convert_to_tensor(tensor).to(DTYPES[type_map[tensor.data_type]])
        tensor.CopyFrom(convert_to_proto(tensor.name, values))


def rounding(graph: Graph, values: Collection[str], dtype: torch.dtype) -> Graph:
    """In float32, with these values rounded to `dtype` as they are made.

    The CPU provider runs a float16 graph in float32, so it neither rounds nor overflows as a GPU does.
    """
    graph, nodes = retyped(graph, torch.float32), []
    for node in graph.nodes:
        nodes.append(rewired(node, outputs=[f"{name}/exact" if name in values else name for name in node.output]))
        for name in node.output:
            if name in values:
                nodes.append(op("Cast", [f"{name}/exact"], f"{name}/rounded", to=CODES[dtype]))
                nodes.append(op("Cast", [f"{name}/rounded"], name, to=TensorProto.FLOAT))
    return replace(graph, nodes=tuple(nodes))


def build_type_probe(graph: Graph) -> Graph:
    """A graph that is loaded and never run. It outputs every value, in float16 exactly where `graph` has bfloat16."""
    type_map: TypeMap = {TensorProto.BFLOAT16: TensorProto.FLOAT16, TensorProto.FLOAT16: TensorProto.FLOAT}
    constants = {name: weight for name, weight in graph.weights.items() if weight.ndim < 2}
    matrices = [port(name, CODES[weight.dtype]) for name, weight in graph.weights.items() if name not in constants]
    probe = replace(graph, weights=constants, inputs=(*graph.inputs, *matrices), outputs=tuple(graph.makers))
    return convert_graph(probe, type_map)


def emulate_bfloat16(graph: Graph, bfloat16_values: Collection[str]) -> Graph:
    """Computes in float32 and rounds `bfloat16_values`. Weights stay in bfloat16, so that copies share their memory."""
    stored_names = {name: f"{name}/stored" for name, weight in graph.weights.items() if weight.dtype == torch.bfloat16}
    other_weights = {name: weight for name, weight in graph.weights.items() if name not in stored_names}
    emulated = rounding(replace(graph, weights=other_weights), bfloat16_values, torch.bfloat16)
    casts = [op("Cast", [stored_name], name, to=TensorProto.FLOAT) for name, stored_name in stored_names.items()]
    stored_weights = {stored_name: graph.weights[name] for name, stored_name in stored_names.items()}
    return replace(emulated, nodes=(*casts, *emulated.nodes), weights={**emulated.weights, **stored_weights})

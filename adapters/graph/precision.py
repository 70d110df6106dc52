"""A graph in float64."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import torch
from onnx import NodeProto, TensorProto

from ..errors import AdapterError
from .graph import FLOAT_TYPES, Graph, op, port, rewired, subgraphs
from .retyping import convert_node, retyped
from .runtime import PLAIN

Types = Mapping[str, int]


def widened(graph: Graph, types: Types) -> Graph:
    """In float64. An operator that the runtime has only in float32 runs in that, between casts."""
    wide = retyped(graph, torch.float64)
    return replace(wide, nodes=tuple(part for node in wide.nodes for part in _runnable(node, graph, types)))


def lacks_float64(node: NodeProto, graph: Graph, types: Types) -> bool:
    codes = tuple(types.get(name) if name else 0 for name in node.input)
    if None in codes or not any(code in FLOAT_TYPES for code in codes) or any(subgraphs(node)):
        return False
    inputs = [f"in{index}" if name else "" for index, name in enumerate(node.input)]
    alone = rewired(node, inputs, [f"out{index}" if name else "" for index, name in enumerate(node.output)])
    alone.name = ""
    wide = tuple(TensorProto.DOUBLE if code in FLOAT_TYPES else code for code in codes)
    converted = convert_node(alone, dict.fromkeys(FLOAT_TYPES, TensorProto.DOUBLE))
    return not _loads(converted.SerializeToString(), wide, tuple(graph.opsets.items()))


@cache
def _loads(serialised: bytes, codes: tuple[int, ...], opsets: tuple[tuple[str, int], ...]) -> bool:
    node = NodeProto.FromString(serialised)
    inputs = tuple(port(name, code) for name, code in zip(node.input, codes, strict=True) if name)
    try:
        runner = PLAIN.open(Graph((node,), {}, {}, inputs, tuple(filter(None, node.output)), dict(opsets)))
    except AdapterError:
        return False
    return runner.types[node.output[0]] != TensorProto.FLOAT


def _runnable(node: NodeProto, graph: Graph, types: Types) -> Iterator[NodeProto]:
    if not lacks_float64(node, graph, types):
        yield node
        return
    prefix = f"{node.output[0]}/float32/"
    narrow = {name: prefix + name for name in (*node.input, *node.output) if types.get(name) in FLOAT_TYPES}
    for name in dict.fromkeys(node.input):
        if name in narrow:
            yield op("Cast", [name], narrow[name], to=TensorProto.FLOAT)
    yield rewired(node, *([narrow.get(name, name) for name in names] for names in (node.input, node.output)))
    for name in node.output:
        if name in narrow:
            yield op("Cast", [narrow[name]], name, to=TensorProto.DOUBLE)

"""Splitting the fused operators that hide a residual add or a norm."""

from collections.abc import Iterator
from dataclasses import replace

from onnx import NodeProto

from .graph import Graph, attributes, op, optional

SKIP_NORMS = {
    "SkipLayerNormalization": "LayerNormalization",
    "SkipSimplifiedLayerNormalization": "SimplifiedLayerNormalization",
}
_CONTRIB_EPS = 1e-12


def unfused(graph: Graph) -> Graph:
    """Every value that the graph had keeps its name."""
    return replace(graph, nodes=tuple(part for node in graph.nodes for part in _parts(node, graph)))


def skip_norm_inputs(node: NodeProto) -> list[str]:
    """The sublayer's output, the skip, the gain, the norm's bias and the sublayer's bias."""
    inputs = optional(node.input, 5)
    return inputs if node.op_type == "SkipLayerNormalization" else [*inputs[:3], "", inputs[3]]


def _parts(node: NodeProto, graph: Graph) -> Iterator[NodeProto]:
    if node.op_type in SKIP_NORMS:
        x, skip, gain, bias, input_bias = skip_norm_inputs(node)
        total = optional(node.output, 4)[3] or f"{node.output[0]}/sum"
        if input_bias:
            # The add is symmetric, so either operand may be the sublayer's. The bias belongs to that one.
            if skip in graph.makers and "MatMul" in graph.makers[skip].op_type:
                x, skip = skip, x
            yield op("Add", [x, input_bias], f"{total}/biased", name=f"{node.name}/bias")
        yield op("Add", [f"{total}/biased" if input_bias else x, skip], total, name=f"{node.name}/add")
        yield _norm(SKIP_NORMS[node.op_type], node, [total, gain, bias])
    elif node.op_type == "EmbedLayerNormalization" and _only_embeds(inputs := optional(node.input, 9)):
        total = optional(node.output, 3)[2] or f"{node.output[0]}/sum"
        yield op("Gather", [inputs[2], inputs[0]], f"{total}/tokens")
        yield op("Gather", [inputs[3], inputs[8]], f"{total}/positions")
        yield op("Add", [f"{total}/tokens", f"{total}/positions"], total)
        yield _norm("LayerNormalization", node, [total, inputs[5], inputs[6]])
    else:
        yield node


def _only_embeds(inputs: list[str]) -> bool:
    """It is given positions, and neither segments nor a mask."""
    return bool(inputs[8]) and not inputs[1] and not inputs[7]


def _norm(op_type: str, fused: NodeProto, inputs: list[str]) -> NodeProto:
    epsilon = attributes(fused).get("epsilon", _CONTRIB_EPS)
    return op(op_type, filter(None, inputs), fused.output[0], name=fused.name, epsilon=epsilon, axis=-1)

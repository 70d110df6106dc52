"""How a graph is quantised, and the same graph with only its weights rounded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from onnx import NodeProto, TensorProto
from torch import Tensor

from ..errors import AdapterError
from ..weights import Quantisation
from .graph import CODES, Graph, attributes, op, optional, port, rewired
from .number_formats import BNB4_FORMATS, FLOAT4, FLOAT8, NumberFormat, get_number_format
from .runtime import PLAIN, as_tensor

UNIT_SCALE = "decodercheck/unit_scale"
_INTEGER_PRODUCTS = ("MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_BY_WHOLE_TENSOR = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_PACKED_PRODUCTS = ("MatMulNBits", "MatMulBnb4")
_SCALE_INDEX = {"DequantizeLinear": 1, "MatMulInteger": -1, "DynamicQuantizeMatMul": 2, "MatMulIntegerToFloat": 3}
_SCALE_INDEX |= {"QAttention": 4}
_EXPERT_FORMATS = {b"fp4": FLOAT4, b"nvfp4": FLOAT4, b"wfp4afp8": FLOAT4, b"fp8": FLOAT8}
_FEWEST_LEVELS = 16  # of 256: calibration on more data than one call widens a range, but not sixteenfold
_RANGES = {
    dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16)
}


def quantisation_of(graph: Graph, vocab: int | None) -> Quantisation | None:
    """The coarsest scheme among its weights."""
    if fused := next((node.op_type for node in graph.nodes if node.op_type.startswith(("QLinear", "QGemm"))), None):
        raise AdapterError(f"The graph is quantised in the QOperator format ({fused}). Quantise it in the QDQ format.")
    schemes = [scheme for node in graph.nodes if (scheme := _scheme(node, graph, vocab))]
    if not schemes:
        return None
    bits = min(scheme.bits for scheme in schemes)
    coarsest = [scheme for scheme in schemes if scheme.bits == bits]
    # Tables are looked up in, not multiplied by, and their scheme may differ from the matrices'.
    groups = [scheme.group for scheme in coarsest if not scheme.embeddings] or [coarsest[0].group]
    return Quantisation(
        bits,
        None if None in groups else max(filter(None, groups)),
        embeddings=any(scheme.embeddings for scheme in schemes),
        levels=coarsest[0].levels,
        couples_tokens=any(node.op_type in _BY_WHOLE_TENSOR for node in graph.nodes),
    )


def _scheme(node: NodeProto, graph: Graph, vocab: int | None) -> Quantisation | None:
    if node.op_type in _SCALE_INDEX:
        return _read_stored_scheme(node, graph, vocab)
    if node.op_type == "QMoE":
        return _read_expert_scheme(node, graph)
    if not node.op_type.startswith((*_PACKED_PRODUCTS, "GatherBlockQuantized", "MatMulBlockQuantized")):
        return None
    settings = attributes(node)
    formats = {"MatMulBlockQuantizedFp4Weight": FLOAT4, "MatMulBlockQuantizedFp8Weight": FLOAT8}
    formats["MatMulBnb4"] = BNB4_FORMATS[settings.get("quant_type", 0)]
    bits, levels = formats.get(node.op_type, NumberFormat(settings.get("bits", 4)))
    is_table = node.op_type == "GatherBlockQuantized" or (vocab is not None and settings.get("N") == vocab)
    return Quantisation(bits, settings.get("block_size", 128), is_table, levels=levels)


def _read_expert_scheme(node: NodeProto, graph: Graph) -> Quantisation:
    settings = attributes(node)
    default_bits = settings.get("expert_weight_bits", 4)
    integer_bits = min(settings.get(f"fc{index}_expert_weight_bits", default_bits) for index in (1, 2))
    bits, levels = _EXPERT_FORMATS.get(settings.get("quant_type", b"int"), NumberFormat(integer_bits))
    # Without a block size, a whole row shares a scale. The row length of each projection is the other's row count.
    row_length = max(size for index in (2, 5) for size in graph.stored_shape(node.input[index])[1:2] or [0])
    return Quantisation(bits, settings.get("block_size") or row_length or None, levels=levels)


def _read_stored_scheme(node: NodeProto, graph: Graph, vocab: int | None) -> Quantisation | None:
    """For an operator whose format is the data type of its weight."""
    name = node.input[node.op_type != "DequantizeLinear"]
    if (lookup := graph.makers.get(name)) and lookup.op_type in ("Gather", "Transpose"):
        name = lookup.input[0]
    shape = graph.stored_shape(name)
    if len(shape) < 2 or (number_format := get_number_format(_get_data_type(name, graph))) is None:
        return None
    bits, levels = number_format
    # `reduce_range` leaves the top bit unused, for processors whose sums would saturate.
    if bits == 8 and name in graph.weights and int(graph.weights[name].max()) - int(graph.weights[name].min()) <= 128:
        bits = 7
    per_channel = math.prod(graph.stored_shape(node.input[_SCALE_INDEX[node.op_type]])) > 1
    group = attributes(node).get("block_size") or (max(shape) if per_channel else None)
    return Quantisation(bits, group, vocab in shape, levels=levels)


def _get_data_type(name: str, graph: Graph) -> int:
    """Of a weight, or of the output of QuantizeLinear, which quantisation-aware training applies to float weights."""
    if name in graph.packed:
        return graph.packed[name].data_type
    if name in graph.weights:
        return CODES[graph.weights[name].dtype]
    if (producer := graph.makers.get(name)) is None or producer.op_type != "QuantizeLinear":
        return TensorProto.UNDEFINED
    zero_point = optional(producer.input, 3)[2]
    return _get_data_type(zero_point, graph) or attributes(producer).get("output_dtype") or TensorProto.UINT8


def miscalibrated(graph: Graph, spans: Mapping[str, float]) -> str | None:
    """An activation that uses only a few of its stored scale's levels."""
    for node in graph.nodes:
        scale = graph.weights.get(node.input[1]) if node.op_type == "QuantizeLinear" else None
        if scale is None or (number_format := get_number_format(_get_data_type(node.output[0], graph))) is None:
            continue
        least_span = _FEWEST_LEVELS * 2 ** (number_format.bits - 8) * float(scale.min())
        if 0 < spans.get(node.input[0], 0) < least_span:
            return node.input[0]
    return None


def dequantised(graph: Graph, *, clip: bool) -> Graph:
    """Real-valued weights, and activations that are never rounded. `clip` keeps their calibrated ranges."""
    weights = dict(graph.weights) | {UNIT_SCALE: torch.tensor(1.0)}
    nodes = [part for node in graph.nodes for part in _real(node, graph, weights, clip)]
    return replace(graph, nodes=tuple(nodes), weights=weights).computing(graph.outputs)


def _real(node: NodeProto, graph: Graph, weights: dict[str, Tensor], clip: bool) -> Iterator[NodeProto]:
    kind, inputs, output = node.op_type, optional(node.input, 7), node.output[0]
    source = graph.makers.get(inputs[0])
    if kind in _PACKED_PRODUCTS:
        weights[f"{output}/weight"] = _matrix_of(node, graph)
        yield from _product(node, inputs[0], inputs[5])
    elif kind == "QMoE":
        yield _disable_activation_rounding(rewired(node))
    elif kind == "DequantizeLinear" and (source is None or graph.stored_shape(inputs[0])):
        weights[output] = as_tensor(PLAIN.open(replace(graph, inputs=()).computing([output])).run({}, [output])[output])
    elif kind == "DequantizeLinear" and source and source.op_type == "QuantizeLinear":
        scale, zero = (graph.weights.get(name) for name in inputs[1:3])
        if clip and scale is not None and zero is not None and zero.numel() == 1 and zero.dtype in _RANGES:
            for side, end in zip(("low", "high"), _RANGES[zero.dtype], strict=True):
                weights[f"{output}/{side}"] = ((end - int(zero)) * scale).reshape(())
            yield op("Clip", [source.input[0], f"{output}/low", f"{output}/high"], output, name=node.name)
        else:
            yield op("Identity", source.input[:1], output, name=node.name)
    elif kind == "DynamicQuantizeLinear" and _feeds_only_products(node, graph):
        yield op("Identity", [UNIT_SCALE], node.output[1])
    elif kind in _INTEGER_PRODUCTS and inputs[1] in graph.weights:
        unrounded = source and source.op_type == "DynamicQuantizeLinear" and _feeds_only_products(source, graph)
        if kind != "DynamicQuantizeMatMul" and not unrounded:
            yield node
            return
        at = {"MatMulInteger": (6, 3, 6), "DynamicQuantizeMatMul": (2, 3, 4), "MatMulIntegerToFloat": (3, 5, 6)}[kind]
        scale_name, zero_name, bias = (inputs[index] for index in at)
        matrix = graph.weights[inputs[1]].float() - graph.weights.get(zero_name, 0)
        weights[f"{output}/weight"] = matrix * graph.weights.get(scale_name, 1)
        yield from _product(node, source.input[0] if source and unrounded else inputs[0], bias)
    else:
        yield node


def _feeds_only_products(quantiser: NodeProto, graph: Graph) -> bool:
    readers = graph.readers.get(quantiser.output[0], [])
    return all(node.op_type in _INTEGER_PRODUCTS and node.input[1] in graph.weights for node in readers)


def _product(node: NodeProto, x: str, bias: str) -> Iterator[NodeProto]:
    output = node.output[0]
    yield op("MatMul", [x, f"{output}/weight"], f"{output}/unbiased" if bias else output, name=node.name)
    if bias:
        yield op("Add", [f"{output}/unbiased", bias], output)


def _disable_activation_rounding(node: NodeProto) -> NodeProto:
    for attribute in node.attribute:
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return node


def _matrix_of(node: NodeProto, graph: Graph) -> Tensor:
    """The runtime unpacks it, when it multiplies the identity by it."""
    exact = _disable_activation_rounding(rewired(node, ["identity", *node.input[1:5]], ["matrix"]))
    settings = attributes(node)
    row_count = settings["K" if settings.get("transB", 1) else "N"]
    dtype = graph.weights[node.input[2]].dtype
    alone = replace(graph, nodes=(exact,), inputs=(port("identity", CODES[dtype]),)).computing(["matrix"])
    return as_tensor(PLAIN.open(alone).run({"identity": torch.eye(row_count)}, ["matrix"])["matrix"])

"""Products, norms and attention."""

from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from .sizes import Size, require
from .values import Call, Made, Traced, broadcast, rule


@rule("embedding")
def _embedding(call: Call, tokens: Traced, weight: Traced, *, max_norm: float | None, **_: object) -> Made:
    require(max_norm is None, "an embedding that rescales its table")
    return call.op("Gather", weight.value, tokens.value, axis=0), [*tokens.shape, weight.shape[1]]


@rule("linear")
def _linear(call: Call, x: Traced, weight: Traced, bias: Traced | None = None) -> Made:
    value = call.op("MatMul", x.value, call.op("Transpose", weight.value, perm=[1, 0]))
    return call.op("Add", value, bias.value) if bias else value, [*x.shape[:-1], weight.shape[0]]


@rule("addmm")
def _addmm(call: Call, bias: Traced, x: Traced, weight: Traced) -> Made:
    return call.op("Gemm", x.value, weight.value, bias.value), [x.shape[0], weight.shape[1]]


@rule("matmul __matmul__ bmm mm")
def _matmul(call: Call, left: Traced, right: Traced) -> Made:
    shape = [*broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]]
    return call.op("MatMul", left.value, right.value), shape


@rule("layer_norm")
def _layer_norm(call: Call, x: Traced, shape: Any, *, weight: Traced | None, bias: Traced | None, eps: float) -> Made:
    gain = call.cast(weight) if weight else call.graph.store(torch.ones(shape, dtype=call.result.dtype))
    affine = [gain, call.cast(bias)] if bias else [gain]
    return call.op("LayerNormalization", x.value, *affine, axis=-len(shape), epsilon=float(eps)), x.shape


@rule("rms_norm")
def _rms_norm(call: Call, x: Traced, shape: Any, weight: Traced | None = None, eps: float | None = None) -> Made:
    require(eps is not None and call.result.itemsize <= 4, "a norm in float64, or with no epsilon")
    op, number = call.op, partial(call.cast, dtype=torch.float32)
    power = op("ReduceMean", op("Pow", number(x), number(2)), call.vector(range(-len(shape), 0)), keepdims=1)
    value = op("Mul", number(x), op("Reciprocal", op("Sqrt", op("Add", power, number(eps)))))
    value = op("Mul", value, number(weight)) if weight else value
    return call.converted(value, torch.float32), x.shape


@rule("dropout")
def _dropout(call: Call, x: Traced, *, p: float, training: bool, inplace: bool) -> Made:
    require(not (training and p), "dropout that is on")
    return x.value, x.shape


@rule("scaled_dot_product_attention")
def _attention(
    call: Call,
    query: Traced,
    key: Traced,
    value: Traced,
    attn_mask: Traced | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Made:
    op, number, width = call.op, call.cast, query.shape[-1]
    require(not dropout_p and not (is_causal and attn_mask), "attention with dropout, or with two masks")
    require(all(len(each.shape) == 4 for each in (query, key, value)), "attention without four axes")
    scale = float(width) ** -0.5 if scale is None else scale
    require(scale >= 0, "a negative scale")
    keys, values = (_for_each_head(call, each, query) if enable_gqa else each.value for each in (key, value))
    keys = op("Transpose", keys, perm=[0, 1, 3, 2])
    if call.result.dtype == torch.float32:
        scores = op("MatMul", op("Mul", query.value, number(scale)), keys)
    else:  # half of the scale on each side keeps the products inside float16
        scores = op("MatMul", op("Mul", query.value, number(scale**0.5)), op("Mul", keys, number(scale**0.5)))
    visible = attn_mask.value if attn_mask and attn_mask.example.dtype == torch.bool else None
    if is_causal:
        everything = op("Expand", number(True, torch.bool), call.vector([query.shape[2], key.shape[2]]))
        visible = op("Trilu", everything, upper=0)
    if visible is not None:
        scores = op("Add", scores, op("Where", visible, number(0), number(-torch.inf)))
    elif attn_mask:
        scores = op("Add", scores, number(attn_mask))
    weights = op("Softmax", scores, axis=-1)
    if attn_mask:  # torch gives zeros to a query that sees no key
        weights = op("Where", _sees_nothing(call, attn_mask), number(0), weights)
    leading = [(each.shape[0], query.shape[1] if enable_gqa else each.shape[1]) for each in (query, key, value)]
    return op("MatMul", weights, values), [*broadcast(*leading), query.shape[2], value.shape[3]]


def _sees_nothing(call: Call, mask: Traced) -> ir.Value:
    most = call.op("ReduceMax", call.cast(mask, torch.float32), call.vector([-1]), keepdims=1)
    return call.op("Equal", most, call.cast(0 if mask.example.dtype == torch.bool else -torch.inf, torch.float32))


def _for_each_head(call: Call, shared: Traced, query: Traced) -> ir.Value:
    batch, _, length, width = shared.shape
    require(not isinstance(query.shape[1], Size) and not isinstance(shared.shape[1], Size), "free heads")
    group = query.example.shape[1] // shared.example.shape[1]
    spread = call.op("Expand", call.op("Unsqueeze", shared.value, call.vector([2])), call.vector([1, 1, group, 1, 1]))
    return call.op("Reshape", spread, call.vector([batch, query.shape[1], length, width]), allowzero=1)

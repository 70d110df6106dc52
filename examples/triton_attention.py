"""Causal attention in Triton, with an online softmax, as a kernel to check.

decodercheck check examples/triton_attention.py:kernel --device cuda --dtype bfloat16
TRITON_INTERPRET=1 decodercheck check examples/triton_attention.py:kernel --profile quick    # with no GPU
"""

import torch
import triton
import triton.language as tl

import decodercheck


@triton.jit
def head_of(tensor, strides, row, head, tokens, channels):
    return tensor + row * strides[0] + head * strides[1] + tokens[:, None] * strides[2] + channels[None, :] * strides[3]


# A specialisation for each length would be compiled again and again.
@triton.jit(do_not_specialize=["queries", "keys", "group"])
def attend(
    out, q, k, v, out_strides, q_strides, k_strides, v_strides, queries, keys, group, scale,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(1), tl.program_id(2)
    mine, channels = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED_SIZE)
    is_query = (mine[:, None] < queries) & (channels[None, :] < SIZE)
    query = tl.load(head_of(q, q_strides, row, head, mine, channels), is_query, 0.0)
    past = keys - queries  # the last query sees every key

    maximum, total = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.float32)
    summed = tl.zeros([TILE, PADDED_SIZE], tl.float32)
    for start in range(0, tl.minimum(keys, past + (tl.program_id(0) + 1) * TILE), TILE):
        theirs = start + tl.arange(0, TILE)
        is_key = (theirs[:, None] < keys) & (channels[None, :] < SIZE)
        key = tl.load(head_of(k, k_strides, row, head // group, theirs, channels), is_key, 0.0)
        value = tl.load(head_of(v, v_strides, row, head // group, theirs, channels), is_key, 0.0)
        scores = tl.dot(query, tl.trans(key)) * scale
        scores = tl.where(theirs[None, :] <= past + mine[:, None], scores, float("-inf"))
        grown = tl.maximum(maximum, tl.max(scores, 1))
        rescale, weights = tl.exp(maximum - grown), tl.exp(scores - grown[:, None])
        summed = summed * rescale[:, None] + tl.dot(weights.to(value.dtype), value)
        maximum, total = grown, total * rescale + tl.sum(weights, 1)
    tl.store(head_of(out, out_strides, row, head, mine, channels), summed / total[:, None], is_query)


def attention(q, k, v):
    batch, heads, queries, size = q.shape
    out, tile = torch.empty_like(q), 32
    attend[triton.cdiv(queries, tile), batch, heads](
        out, q, k, v, out.stride(), q.stride(), k.stride(), v.stride(), queries, k.shape[2], heads // k.shape[1],
        size**-0.5, size, triton.next_power_of_2(size), tile,
    )  # fmt: skip
    return out


kernel = decodercheck.attention_kernel(attention, layout="bhtd", grouped=True)

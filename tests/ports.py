"""The example port of a Llama, and what goes wrong in converting one."""

import runpy

import torch
from helpers import EXAMPLES, tiny

example = runpy.run_path(str(EXAMPLES / "fused_llama.py"))
convert, interleaved = example["convert"], example["interleaved"]


def small_llama(**changes):
    """With weights like a trained one's: no two gains alike, and attention that is far from uniform."""
    source = tiny("llama", **{"num_hidden_layers": 4, "initializer_range": 0.15} | changes)
    for weight in source.parameters():
        if weight.ndim == 1:
            weight.data.normal_(1, 0.2)
    return source


def keys_of(layer):
    attention = layer.attn
    return attention.wqkv.weight.data.split([count * attention.size for count in attention.counts])[1]


def keys_not_permuted(layer):
    keys = keys_of(layer)
    keys.copy_(keys.unflatten(0, (-1, layer.attn.size // 2, 2)).transpose(1, 2).flatten(0, 2).clone())


def keys_permuted_by_query_heads(layer):
    keys_not_permuted(layer)
    keys = keys_of(layer)
    heads = 2 * layer.attn.counts[1] if len(keys) % (2 * layer.attn.counts[0]) else layer.attn.counts[0]
    keys.copy_(interleaved(keys, len(keys) // heads).clone())


def never_loaded(layer):
    layer.ffn.w2.reset_parameters()


def keys_never_loaded(layer):
    keys_of(layer).normal_(0, 0.02)


def gain_never_loaded(layer):
    layer.ffn_norm.reset_parameters()


def gate_and_up_swapped(layer):
    layer.ffn.w13.weight.data = torch.cat(layer.ffn.w13.weight.data.chunk(2)[::-1])


def transposed(layer):
    layer.attn.wo.weight.data = layer.attn.wo.weight.data.T.contiguous()


def reshaped(layer):
    weight = layer.ffn.w2.weight
    weight.data = weight.data.T.reshape(weight.shape)


def scaled(layer):
    layer.ffn.w2.weight.data *= 1.5


def wrong_base(layer):
    layer.attn.base *= 10


def wrong_epsilon(layer):
    layer.attn_norm.eps = 0.1


# Each with its sublayer, and a word of its cause.
FAULTS = {
    keys_not_permuted: ("self-attention", "permuted"),
    keys_permuted_by_query_heads: ("self-attention", "permuted"),
    never_loaded: ("feed-forward", "never loaded"),
    keys_never_loaded: ("self-attention", "never loaded"),
    gain_never_loaded: ("feed-forward", "never"),
    gate_and_up_swapped: ("feed-forward", "gate and up"),
    transposed: ("self-attention", "transposed"),
    reshaped: ("feed-forward", "out of place"),
    scaled: ("feed-forward", "1.5 times"),
    wrong_base: ("self-attention", "RoPE base"),
    wrong_epsilon: ("self-attention", "epsilon"),
}


in_numpy = runpy.run_path(str(EXAMPLES / "numpy_gpt2.py"))
answer = in_numpy["answer"]


def small_gpt2():
    source = tiny("gpt2", num_hidden_layers=3, initializer_range=0.15)
    for name, weight in source.named_parameters():
        if weight.ndim == 1:
            weight.data.normal_(name.endswith("weight"), 0.2)
    return source


def numpy_port(source):
    weights = {name: each.detach().numpy().copy() for name, each in source.named_parameters()}
    return in_numpy["GPT2"](weights, source.config.n_head)

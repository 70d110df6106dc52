"""A head-parallel and a sequence-parallel decoder, each cut from the same single-process twin.

torchrun --nproc-per-node 2 -m decodercheck check examples/parallel.py:by_heads --against examples/parallel.py:twin

by_sequence passes too. by_heads_with_fault and by_sequence_with_fault each fail in layer 1.
"""

import torch
import torch.distributed as dist
from tiny_gpt import Attention, TinyGPT
from torch import nn
from torch.nn import functional


class HeadParallelAttention(Attention):
    """Each rank holds some heads and their cache. The output projection sums over all heads."""

    def __init__(self, whole, reduces=True):
        nn.Module.__init__(self)
        rank, ranks, width = dist.get_rank(), dist.get_world_size(), whole.out.in_features
        self.heads, self.reduces = whole.heads // ranks, reduces
        self.qkv, self.out = nn.Linear(width, 3 * width // ranks), nn.Linear(width // ranks, width, bias=False)
        self.qkv.weight.data = whole.qkv.weight.data.view(3, ranks, -1, width)[:, rank].flatten(0, 1)
        self.qkv.bias.data = whole.qkv.bias.data.view(3, ranks, -1)[:, rank].flatten()
        self.out.weight.data = whole.out.weight.data.chunk(ranks, 1)[rank].clone()
        self.bias = whole.out.bias  # added once, after the sum

    def forward(self, x, past):
        y, present = super().forward(x, past)
        if self.reduces:
            dist.all_reduce(y)
        return y + self.bias, present


def gathered(x, axis):
    shards = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, x.contiguous())
    return torch.cat(shards, axis)


class SequenceParallelAttention(Attention):
    """Each rank holds a run of positions, whose queries meet every rank's keys."""

    def __init__(self, whole, offsets=True):
        nn.Module.__init__(self)
        self.heads, self.qkv, self.out, self.offsets = whole.heads, whole.qkv, whole.out, offsets

    def attend(self, q, k, v):
        k, v = gathered(torch.stack([k, v]), 3)
        offset = dist.get_rank() * q.shape[2] if self.offsets else 0
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(offset)
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=visible)


class SequenceParallelGPT(TinyGPT):
    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        x = functional.pad(x, (0, 0, 0, -length % dist.get_world_size()))
        x = x.chunk(dist.get_world_size(), 1)[dist.get_rank()]
        for block in self.blocks:
            x, _ = block(x, None)
        return gathered(self.head(self.norm(x)), 1)[:, :length]


def twin(kind=TinyGPT):
    torch.manual_seed(0)  # the same weights on every rank
    return kind()


def by_heads(faulty_layer=None):
    model = twin()
    for layer, block in enumerate(model.blocks):
        block.attention = HeadParallelAttention(block.attention, reduces=layer != faulty_layer)
    return model


def by_sequence(faulty_layer=None):
    model = twin(SequenceParallelGPT)
    for layer, block in enumerate(model.blocks):
        block.attention = SequenceParallelAttention(block.attention, offsets=layer != faulty_layer)
    return model


def by_heads_with_fault():
    return by_heads(faulty_layer=1)


def by_sequence_with_fault():
    return by_sequence(faulty_layer=1)

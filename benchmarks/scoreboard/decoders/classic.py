"""In the style of the tutorials: post-norm, everything written out, torch's own initialisation, and no cache."""

import math

import torch
from torch import nn


class LayerNorm(nn.Module):
    def __init__(self, features, eps=1e-5):
        super().__init__()
        self.gamma, self.beta, self.eps = nn.Parameter(torch.ones(features)), nn.Parameter(torch.zeros(features)), eps

    def forward(self, x):
        return self.affine(self.standardise(x.float()).type_as(x))

    def standardise(self, x):
        return (x - x.mean(-1, keepdim=True)) / (self.variance(x) + self.eps).sqrt()

    def variance(self, x):
        return x.var(-1, unbiased=False, keepdim=True)

    def affine(self, x):
        return self.gamma * x + self.beta


class MultiHeadAttention(nn.Module):
    def __init__(self, d_model, heads):
        super().__init__()
        self.heads, self.d_k = heads, d_model // heads
        self.w_q, self.w_k, self.w_v, self.w_o = (nn.Linear(d_model, d_model) for _ in range(4))

    def forward(self, x, source, pads):
        q, k, v = self.split(self.w_q(x)), self.split(self.w_k(source)), self.split(self.w_v(source))
        scores = self.scale(torch.matmul(q, k.transpose(-2, -1)))
        scores = self.fill(scores, self.blocked(x.size(1), source.size(1), pads).to(x.device))
        context = torch.matmul(self.softmax(scores), v)
        return self.w_o(context.transpose(1, 2).contiguous().view(x.shape))

    def split(self, x):
        return x.view(x.size(0), -1, self.heads, self.d_k).transpose(1, 2)

    def scale(self, scores):
        return scores / math.sqrt(self.d_k)

    def blocked(self, queries, keys, pads):
        return torch.zeros(queries, keys, dtype=torch.bool) if pads is None else pads[:, None, None, :]

    def fill(self, scores, blocked):
        return scores.masked_fill(blocked, float("-inf"))

    def softmax(self, scores):
        return torch.softmax(scores, dim=-1)


class MaskedAttention(MultiHeadAttention):
    def future(self, size):
        return torch.triu(torch.ones(size, size, dtype=torch.bool), diagonal=1)

    def blocked(self, queries, keys, pads):
        if pads is None:
            return self.future(keys)
        others = ~torch.eye(keys, dtype=torch.bool, device=pads.device)
        return self.future(keys).to(pads.device) | (pads[:, None, None, :] & others)


class PositionwiseFeedForward(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(d_model, d_ff), nn.Linear(d_ff, d_model)

    def forward(self, x):
        return self.w_2(self.w_1(x).relu())


class DecoderLayer(nn.Module):
    def __init__(self, d_model, heads, d_ff, cross):
        super().__init__()
        self.self_attn, self.norm1 = MaskedAttention(d_model, heads), LayerNorm(d_model)
        self.src_attn, self.norm2 = (MultiHeadAttention(d_model, heads), LayerNorm(d_model)) if cross else (None, None)
        self.feed_forward, self.norm3 = PositionwiseFeedForward(d_model, d_ff), LayerNorm(d_model)

    def forward(self, x, pads, memory=None, memory_pads=None):
        x = self.look_back(x, pads)
        if self.src_attn is not None:
            x = self.consult(x, memory, memory_pads)
        return self.feed(x)

    def look_back(self, x, pads):
        return self.norm1(x + self.self_attn(x, x, pads))

    def consult(self, x, memory, memory_pads):
        return self.norm2(x + self.src_attn(x, memory, memory_pads))

    def feed(self, x):
        return self.norm3(x + self.feed_forward(x))


class Stack(nn.Module):
    """Hidden states to hidden states."""

    def __init__(self, d_model=32, heads=4, d_ff=64, layers=2):
        super().__init__()
        self.max_seq_len = 100
        self.layers = nn.ModuleList(DecoderLayer(d_model, heads, d_ff, cross=False) for _ in range(layers))

    def forward(self, x, key_padding_mask=None):
        for layer in self.layers:
            x = layer(x, key_padding_mask)
        return x


class Translator(nn.Module):
    """The decoder of an encoder and decoder pair."""

    def __init__(self, vocab=60, d_model=32, heads=4, d_ff=64, layers=2):
        super().__init__()
        self.max_seq_len, self.d_model = 100, d_model
        self.embedding = nn.Embedding(vocab, d_model)
        self.layers = nn.ModuleList(DecoderLayer(d_model, heads, d_ff, cross=True) for _ in range(layers))
        self.generator = nn.Linear(d_model, vocab)

    def forward(self, tgt, memory, tgt_key_padding_mask=None, memory_key_padding_mask=None):
        x = self.embedding(tgt)
        x = x + self.encoding(self.positions(tgt, tgt_key_padding_mask)).type_as(x)
        for layer in self.layers:
            x = layer(x, tgt_key_padding_mask, memory, memory_key_padding_mask)
        return self.generator(x)

    def positions(self, tgt, pads):
        real = torch.ones_like(tgt) if pads is None else (~pads).long()
        return (real.cumsum(1) - 1).clamp(min=0)

    def encoding(self, positions):
        even = torch.arange(0, self.d_model, 2, device=positions.device).float()
        phase = positions.unsqueeze(-1) * torch.exp(even * (-math.log(10_000.0) / self.d_model))
        table = phase.new_zeros(*positions.shape, self.d_model)
        table[..., 0::2], table[..., 1::2] = torch.sin(phase), torch.cos(phase)
        return table

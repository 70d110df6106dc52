"""In the style of Llama and its relatives: RMSNorm, RoPE, gated feed-forwards, and a cache object."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from .llama_attention import Attention, RMSNorm


@dataclass
class ModelArgs:
    vocab_size: int = 64
    max_seq_len: int = 100
    dim: int = 32
    n_layers: int = 2
    n_heads: int = 4
    n_kv_heads: int = 2
    head_dim: int = 8
    hidden_dim: int = 80
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    interleaved: bool = False
    partial_rotary_factor: float = 1.0
    rope_scaling: str | None = None
    rope_factor: float = 1.0
    original_max_seq_len: int | None = None
    sliding_window: int | None = None
    tile: int | None = None
    qk_norm: bool = False
    conv_size: int | None = None
    n_experts: int | None = None
    experts_per_token: int = 2
    gemma: bool = False  # sandwich norms with 1 + weight, GeGLU, scaled and tied embeddings, every other layer global
    attn_softcap: float | None = None
    final_softcap: float | None = None


class Cache:
    def __init__(self, layers):
        self.layers, self.length = layers, 0

    def reorder(self, rows):
        for layer in self.layers:
            layer.reorder(rows)

    def rewind(self, tokens):
        self.length -= tokens
        for layer in self.layers:
            layer.crop(self.length)


class GatedMLP(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.gemma = args.gemma
        self.gate_proj = nn.Linear(args.dim, args.hidden_dim, bias=False)
        self.up_proj = nn.Linear(args.dim, args.hidden_dim, bias=False)
        self.down_proj = nn.Linear(args.hidden_dim, args.dim, bias=False)

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))

    def act(self, x):
        return F.gelu(x, approximate="tanh") if self.gemma else F.silu(x)


class FusedMLP(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.gate_up_proj = nn.Linear(args.dim, 2 * args.hidden_dim, bias=False)
        self.down_proj = nn.Linear(args.hidden_dim, args.dim, bias=False)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(up * F.silu(gate))


class SparseMoE(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.top_k = args.experts_per_token
        self.router = nn.Linear(args.dim, args.n_experts, bias=False)
        self.experts = nn.ModuleList(GatedMLP(args) for _ in range(args.n_experts))

    def forward(self, x):
        tokens = x.reshape(-1, x.size(-1))
        weights, chosen = self.route(self.router(tokens).float().softmax(-1))
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, rank = self.assigned(chosen, number)
            out = out.index_add(0, rows, expert(tokens[rows]) * weights[rows, rank, None].type_as(x))
        return out.view(x.shape)

    def route(self, probs):
        weights, chosen = probs.topk(self.top_k, dim=-1)
        return weights / weights.sum(-1, keepdim=True), chosen

    def assigned(self, chosen, number):
        return torch.where(chosen == number)


class DecoderLayer(nn.Module):
    def __init__(self, args, index):
        super().__init__()
        self.attn_norm, self.ffn_norm = RMSNorm(args.dim, args), RMSNorm(args.dim, args)
        self.self_attn = Attention(args, index)
        self.mlp = (SparseMoE if args.n_experts else FusedMLP if args.tile else GatedMLP)(args)
        self.sandwich = args.gemma
        if args.gemma:
            self.post_attn_norm, self.post_ffn_norm = RMSNorm(args.dim, args), RMSNorm(args.dim, args)

    def forward(self, x, positions, real, documents, cache):
        h = self.self_attn(self.attn_norm(x), positions, real, documents, cache)
        return self.feed(x + (self.post_attn_norm(h) if self.sandwich else h))

    def feed(self, x):
        h = self.mlp(self.ffn_norm(x))
        return x + (self.post_ffn_norm(h) if self.sandwich else h)


class Llama(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.max_seq_len = args, args.max_seq_len
        self.embed_tokens = nn.Embedding(args.vocab_size, args.dim)
        self.layers = nn.ModuleList(DecoderLayer(args, index) for index in range(args.n_layers))
        self.norm = RMSNorm(args.dim, args)
        self.lm_head = nn.Linear(args.dim, args.vocab_size, bias=False)
        if args.gemma:
            self.lm_head.weight = self.embed_tokens.weight
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def new_cache(self):
        return Cache([layer.self_attn.new_cache() for layer in self.layers])

    def forward(self, input_ids, attention_mask=None, position_ids=None, document_ids=None, cache=None):
        B, T = input_ids.shape
        total = T + (0 if cache is None else cache.length)
        if total > self.max_seq_len:
            raise ValueError(f"at most {self.max_seq_len} tokens")
        real = input_ids.new_ones(B, total).bool() if attention_mask is None else attention_mask.bool()
        if position_ids is None:
            position_ids = self.count(real, document_ids)[:, -T:]
        x = self.embed(input_ids)
        for index, layer in enumerate(self.layers):
            x = layer(x, position_ids, real, document_ids, None if cache is None else cache.layers[index])
        if cache is not None:
            cache.length = total
        return self.capped(self.lm_head(self.norm(x)))

    def count(self, real, documents):
        before = real.long().cumsum(-1) - real.long()
        if documents is not None:
            starts = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0))
            before = before - (before * starts).cummax(-1).values
        return before * real

    def embed(self, input_ids):
        x = self.embed_tokens(input_ids)
        return x * self.args.dim**0.5 if self.args.gemma else x

    def capped(self, logits):
        cap = self.args.final_softcap
        return torch.tanh(logits / cap) * cap if cap else logits

"""Grouped-query attention for the Llama style, eager or by tiles, with its cache."""

import torch
from torch import nn

from .rotary import Rotary


class RMSNorm(nn.Module):
    def __init__(self, dim, args):
        super().__init__()
        self.eps, self.unit_offset = args.norm_eps, args.gemma
        self.weight = nn.Parameter(torch.zeros(dim) if args.gemma else torch.ones(dim))

    def forward(self, x):
        return (self.unit(x.float()) * self.scale()).type_as(x)

    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def scale(self):
        return 1.0 + self.weight.float() if self.unit_offset else self.weight.float()


class LayerCache:
    """Named tensors, each with time as its last axis but one."""

    def __init__(self):
        self.held = {}

    def append(self, name, new):
        self.held[name] = torch.cat((self.held[name], new), dim=-2) if name in self.held else new
        return self.held[name]

    def reorder(self, rows):
        self.held = {name: tensor[rows] for name, tensor in self.held.items()}

    def crop(self, length):
        self.held = {name: tensor[..., :length, :] for name, tensor in self.held.items()}


class ShortConv(nn.Module):
    def __init__(self, name, channels, size):
        super().__init__()
        self.name = name
        self.weight = nn.Parameter(torch.empty(channels, 1, size).uniform_(-(size**-0.5), size**-0.5))

    def forward(self, x, related, cache):
        T, S = related.shape[1:]
        history, rows, out = self.history(x, S, cache), torch.arange(T, device=x.device), 0
        for lag, tap in enumerate(self.weight[:, 0].flip(-1).unbind(-1)):
            source = rows + S - T - lag
            usable = related[:, rows, source.clamp_min(0)] & (source >= 0)
            out = out + history[:, source.clamp_min(0)].masked_fill(~usable[..., None], 0) * tap
        return out

    def history(self, x, total, cache):
        return x if cache is None else cache.append(self.name, x)


class Attention(nn.Module):
    def __init__(self, args, index):
        super().__init__()
        self.args = args
        self.window = None if args.gemma and index % 2 else args.sliding_window
        sizes = {"q": args.n_heads * args.head_dim} | dict.fromkeys("kv", args.n_kv_heads * args.head_dim)
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(args.dim, size, bias=False) for size in sizes.values())
        self.o_proj = nn.Linear(sizes["q"], args.dim, bias=False)
        self.rotary = Rotary(args)
        if args.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(args.head_dim, args), RMSNorm(args.head_dim, args)
        if args.conv_size:
            self.q_conv, self.k_conv, self.v_conv = (
                ShortConv(f"conv_{name}", size, args.conv_size) for name, size in sizes.items()
            )

    def new_cache(self):
        return LayerCache()

    def forward(self, x, positions, real, documents, cache):
        B, T, _ = x.shape
        related = self.related(T, real, documents)
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if self.args.conv_size:
            q, k, v = self.q_conv(q, related, cache), self.k_conv(k, related, cache), self.v_conv(v, related, cache)
        q, k, v = (t.reshape(B, T, -1, self.args.head_dim).transpose(1, 2) for t in (q, k, v))
        q, k = self.encode(q, k, positions)
        if cache is not None:
            k, v = self.remember(k, v, positions, cache)
        attend = self.tiled if self.args.tile else self.eager
        y = attend(q, self.repeat_kv(k), self.repeat_kv(v), self.allowed(related)[:, None])
        return self.o_proj(y.transpose(1, 2).reshape(B, T, -1))

    def related(self, T, real, documents):
        """`[B, T, S]`: the key is a real token of the query's document."""
        related = real[:, None, :].expand(-1, T, -1)
        return related if documents is None else related & (documents.unsqueeze(2) == documents.unsqueeze(1))

    def allowed(self, related):
        T, S = related.shape[1:]
        ones = torch.ones(T, S, dtype=torch.bool, device=related.device)
        band, window = ones.tril(S - T), self.span(T, S)
        if window:
            band = band.triu(S - T - window + 1)
        return related & band

    def span(self, T, S):
        return self.window

    def encode(self, q, k, positions):
        if self.args.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.rotary(q, k, positions)

    def remember(self, k, v, positions, cache):
        return cache.append("k", k), cache.append("v", v)

    def repeat_kv(self, x):
        B, H, S, D = x.shape
        return x[:, :, None].expand(B, H, self.args.n_heads // H, S, D).reshape(B, -1, S, D)

    def logits(self, q, k):
        scores = torch.einsum("bhtd,bhsd->bhts", q, k) / self.args.head_dim**0.5
        cap = self.cap()
        return torch.tanh(scores / cap) * cap if cap else scores

    def cap(self):
        return self.args.attn_softcap

    def masked(self, scores, allowed):
        return torch.where(allowed, scores, torch.finfo(scores.dtype).min)

    def eager(self, q, k, v, allowed):
        return self.masked(self.logits(q, k), allowed).float().softmax(-1).type_as(v) @ v

    def tiles(self, total):
        return [slice(start, start + self.args.tile) for start in range(0, total, self.args.tile)]

    def tiled(self, q, k, v, allowed):
        """Online softmax: a running maximum, and sums that are rescaled whenever it rises."""
        peak, total, acc = None, 0.0, 0.0
        for tile in self.tiles(k.size(2)):
            scores = self.masked(self.logits(q.float(), k[:, :, tile].float()), allowed[..., tile])
            top = scores.amax(-1, keepdim=True).detach()
            if peak is not None:
                top = torch.maximum(top, peak)
                total, acc = self.rescaled(total, acc, (peak - top).exp())
            p = (scores - top).exp()
            peak, total, acc = top, total + p.sum(-1, keepdim=True), acc + p @ v[:, :, tile].float()
        return (acc / total).type_as(q)

    def rescaled(self, total, acc, factor):
        return total * factor, acc * factor

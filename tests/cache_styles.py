"""One correct decoder, with its cache kept in each of the usual ways."""

import torch
from styles import D, H, V
from torch import nn
from torch.nn import functional

ROOM = 40


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(V, D), nn.Embedding(ROOM, D)
        self.norm, self.qkv, self.out, self.head = (
            nn.LayerNorm(D),
            nn.Linear(D, 3 * D),
            nn.Linear(D, D),
            nn.Linear(D, V),
        )

    def run(self, tokens, positions, remember, **mask):
        """Keys and values are `[B, T, heads, channels]`."""
        x = self.tokens(tokens) + self.positions(positions)
        q, k, v = self.qkv(self.norm(x)).view(len(x), x.shape[1], 3, H, -1).unbind(2)
        k, v = remember(k, v)
        mask = mask or {"attn_mask": torch.arange(k.shape[1]) <= positions[:, None]}
        y = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), **mask)
        return self.head(x + self.out(y.transpose(1, 2).flatten(2)))


class FilledDict(Base):
    def forward(self, tokens, cache=None, **mask):
        cache = {} if cache is None else cache
        start = cache["k"].shape[1] if cache else 0

        def remember(k, v):
            cache["k"], cache["v"] = (torch.cat([cache["k"], k], 1), torch.cat([cache["v"], v], 1)) if cache else (k, v)
            return cache["k"], cache["v"]

        return self.run(tokens, torch.arange(start, start + tokens.shape[1]), remember, **mask)


class OneAtATime(FilledDict):
    def forward(self, tokens, cache=None):
        assert not cache or tokens.shape[1] == 1
        return super().forward(tokens, cache, is_causal=not cache)


class StartPos(Base):
    def __init__(self):
        super().__init__()
        self.keys, self.values = torch.zeros(2, 4, ROOM, H, D // H).clone().unbind()

    def forward(self, tokens, start_pos):
        batch, end = len(tokens), start_pos + tokens.shape[1]

        def remember(k, v):
            self.keys[:batch, start_pos:end], self.values[:batch, start_pos:end] = k, v
            return self.keys[:batch, :end], self.values[:batch, :end]

        return self.run(tokens, torch.arange(start_pos, end), remember)


class InputPos(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("k_cache", torch.zeros(1, ROOM, H, D // H))
        self.register_buffer("v_cache", torch.zeros(1, ROOM, H, D // H))

    def forward(self, tokens, input_pos):
        def remember(k, v):
            self.k_cache[:, input_pos], self.v_cache[:, input_pos] = k, v
            return self.k_cache, self.v_cache

        return self.run(tokens, input_pos, remember)


class Counter(Base):
    def reset_cache(self):
        self.seen, self.held = 0, None

    def forward(self, tokens, use_cache=False):
        if not use_cache:
            return self.run(tokens, torch.arange(tokens.shape[1]), lambda k, v: (k, v))

        def remember(*new):
            self.held = [torch.cat(pair, 1) for pair in zip(self.held, new, strict=True)] if self.held else new
            return self.held

        self.seen += tokens.shape[1]
        return self.run(tokens, torch.arange(self.seen - tokens.shape[1], self.seen), remember)


ALL = {each.__name__: each for each in (FilledDict, OneAtATime, StartPos, InputPos, Counter)}

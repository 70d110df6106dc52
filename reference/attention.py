"""Attention(Q, K, V) = softmax(Q K^T / sqrt(d)) V (Vaswani et al. 2017, section 3.2)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .context import Context
from .norms import Norm, at_least_float32
from .positions import alibi_slopes, angles, rope_frequencies, rope_magnitude, rotate
from .spec import Spec


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


class Attention(nn.Module):
    """What self- and cross-attention share. Heads are laid out as `[B, heads, T, d]`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        queries, keys = spec.heads * spec.head_width, spec.key_value_heads * spec.head_width
        self.query = nn.Linear(spec.width, queries, spec.attention_bias)
        self.key = nn.Linear(spec.width, keys, spec.attention_bias)
        self.value = nn.Linear(spec.width, keys, spec.attention_bias)
        self.output = nn.Linear(queries, spec.width, spec.attention_bias)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.spec.head_width)).transpose(1, 2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None = None) -> Tensor:
        scores = self.cap(self.scores(q, self.shared(k)))
        if bias is not None:
            scores = scores + bias
        if visible is not None:
            scores = self.hide(scores, visible)
        return self.output(self.merged(self.weights(scores).to(v.dtype) @ self.shared(v)))

    def shared(self, x: Tensor) -> Tensor:
        """Grouped queries (Ainslie et al. 2023): neighbouring query heads share a key and a value."""
        return x.repeat_interleave(self.spec.heads // self.spec.key_value_heads, 1)

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return (q * (self.spec.attention_scale or q.shape[-1] ** -0.5)) @ k.mT

    def cap(self, scores: Tensor) -> Tensor:
        return soft_cap(scores, self.spec.attention_softcap)

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores.masked_fill(~visible, -math.inf)

    def weights(self, scores: Tensor) -> Tensor:
        return at_least_float32(scores).softmax(-1)

    def merged(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).flatten(2)


class SelfAttention(Attention):
    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__(spec)
        self.layer = layer
        if spec.qk_norm:
            self.query_norm, self.key_norm = Norm(spec, spec.head_width), Norm(spec, spec.head_width)
        if spec.conv_width:
            self.query_conv, self.key_conv, self.value_conv = (
                Convolution(spec, each.out_features, (layer, index))
                for index, each in enumerate([self.query, self.key, self.value])
            )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.heads(self.query(x)), self.heads(self.key(x)), self.heads(self.value(x))
        if self.spec.conv_width:
            q, k, v = self.query_conv(q, context), self.key_conv(k, context), self.value_conv(v, context)
        q, k = self.placed(*self.normed(q, k), context)
        k, v = self.with_past(k, v, context)
        return self.attend(q, k, v, self.visible(x.shape[1], context), self.bias(q, context))

    def normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """QK-norm (Dehghani et al. 2023), within each head."""
        return (self.query_norm(q), self.key_norm(k)) if self.spec.qk_norm else (q, k)

    def placed(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if self.spec.positions != "rope":
            return q, k
        angle = self.angles(self.positions(q.shape[2], context), self.frequencies(context), q)
        return self.rotate(q, angle), self.rotate(k, angle)

    def positions(self, queries: int, context: Context) -> Tensor:
        return context.positions[:, -queries:]

    def frequencies(self, context: Context) -> Tensor:
        length = int(context.positions.max()) + 1 if self.spec.rope_scaling == "dynamic_ntk" else 0
        return rope_frequencies(self.spec, length).to(getattr(torch, self.spec.rope_frequency_dtype))

    def angles(self, positions: Tensor, frequencies: Tensor, like: Tensor) -> Tensor:
        return angles(positions, frequencies, like)

    def rotate(self, x: Tensor, angle: Tensor) -> Tensor:
        return rotate(x, angle, adjacent=self.spec.rope_pairing == "adjacent", magnitude=rope_magnitude(self.spec))

    def with_past(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        return (k, v) if context.cache is None else context.cache.update(self.layer, k, v)

    def bias(self, q: Tensor, context: Context) -> Tensor | None:
        if self.spec.positions != "alibi":
            return None
        apart = (self.positions(q.shape[2], context)[:, None, :, None] - context.positions[:, None, None]).abs()
        return -apart * alibi_slopes(self.spec.heads).to(at_least_float32(q.new_empty(0)))[:, None, None]

    def visible(self, queries: int, context: Context) -> Tensor:
        """`[B, 1, queries, keys]`, True where the query sees the key."""
        spec, distance = self.spec, self.distance(queries, context.keep)
        visible = self.mask(distance, context.keep)
        query, key = context.places[:, None, -queries:, None], context.places[:, None, None]
        if spec.sparse_block:
            visible = visible & self.sparse(query // spec.sparse_block, key // spec.sparse_block)
        if spec.prefix:
            visible = visible | (self.in_prefix(query, key) & context.keep[:, None, None])
        if context.documents is not None:
            visible = visible & self.same_document(context.documents)
        return visible

    def distance(self, queries: int, keep: Tensor) -> Tensor:
        """How far each key lies behind each query. The queries are the sequence's last tokens."""
        slots = torch.arange(keep.shape[1], device=keep.device)
        return slots[-queries:, None] - slots

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        visible = distance >= 0
        if window := self.window(len(distance), keep):
            visible = visible & (distance < window)
        # A pad sees itself, so that no row of the softmax is empty.
        return (visible & keep[:, None, None, :]) | (distance == 0)

    def window(self, queries: int, keep: Tensor) -> int | None:
        return self.spec.window_of(self.layer)

    def sparse(self, query_block: Tensor, key_block: Tensor) -> Tensor:
        """After Child et al. 2019: a sliding window of blocks, and blocks that all later ones see."""
        near, stride = query_block - key_block < self.spec.sparse_local, self.spec.sparse_stride
        return near | ((key_block + 1) % stride == 0) if stride else near

    def in_prefix(self, query: Tensor, key: Tensor) -> Tensor:
        return torch.maximum(query, key) < (self.spec.prefix or 0)

    def same_document(self, documents: Tensor) -> Tensor:
        return documents[:, None, :, None] == documents[:, None, None]


class Convolution(nn.Module):
    """Each channel becomes a weighted sum of its last few values (Primer: So et al. 2021)."""

    def __init__(self, spec: Spec, channels: int, cache_key: tuple[int, int]) -> None:
        super().__init__()
        self.cache_key, width = cache_key, spec.conv_width or 1
        self.weight = nn.Parameter(torch.randn(channels, 1, width) / math.sqrt(width))  # the last is the token's own
        self.bias = nn.Parameter(torch.zeros(channels)) if spec.attention_bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        new, width = x.shape[2], self.weight.shape[-1]
        recent = functional.pad(self.with_past(x, context), [0, 0, width - 1, 0]).unfold(2, width, 1)[:, :, -new:]
        lags = torch.arange(width - 1, -1, -1, device=x.device)
        is_own = lags <= context.places[:, None, -new:, None, None]  # not a pad's, nor an earlier document's
        sums = (recent.where(is_own, 0) * self.weight.view(x.shape[1], 1, -1, width)).sum(-1)
        return sums if self.bias is None else sums + self.bias.view(x.shape[1], 1, -1)

    def with_past(self, x: Tensor, context: Context) -> Tensor:
        return x if context.cache is None else context.cache.update(self.cache_key, x)[0]


class CrossAttention(Attention):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if spec.adapter_width:
            self.adapter_down = nn.Linear(spec.width, spec.adapter_width)
            self.adapter_up = nn.Linear(spec.adapter_width, spec.width)

    def forward(self, x: Tensor, memory: Tensor, memory_keep: Tensor | None) -> Tensor:
        q, k, v = self.heads(self.query(x)), self.heads(self.key(memory)), self.heads(self.value(memory))
        return self.adapted(self.attend(q, k, v, self.visible(q, k, memory_keep)))

    def visible(self, q: Tensor, k: Tensor, memory_keep: Tensor | None) -> Tensor | None:
        return None if memory_keep is None else memory_keep[:, None, None]

    def adapted(self, x: Tensor) -> Tensor:
        """A bottleneck with its own skip connection (Houlsby et al. 2019)."""
        return x + self.adapter_up(functional.gelu(self.adapter_down(x))) if self.spec.adapter_width else x

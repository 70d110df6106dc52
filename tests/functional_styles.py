"""Decoders that compute with torch functions instead of sublayer modules, and share no code with the reference."""

import torch
from torch import nn
from torch.nn import functional

VOCAB, WIDTH, HEADS, MAX_LENGTH = 50, 32, 4, 24


def create_parameter(*shape, mean=0.0, std=WIDTH**-0.5):
    return nn.Parameter(mean + std * torch.randn(*shape))


def split_heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def attend(q, k, v, is_causal=True):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    scores = scores.masked_fill(~visible, float("-inf")) if is_causal else scores
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def rotate(x, start=0):
    half = x.shape[-1] // 2
    angles = torch.arange(start, start + x.shape[2])[:, None] * 1e4 ** (-torch.arange(half) / half)
    cos, sin, (first, second) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Stacked(nn.Module):
    """All matrices are in one tensor. `missing_skips` holds (layer, sublayer) pairs."""

    max_seq_len = MAX_LENGTH

    def __init__(self, layers=3, placement="pre", missing_skips=(), unmasked_layer=None, last_only=False):
        super().__init__()
        self.placement, self.missing_skips = placement, missing_skips
        self.unmasked_layer, self.last_only = unmasked_layer, last_only
        self.table, self.offsets = create_parameter(VOCAB, WIDTH, std=1), create_parameter(MAX_LENGTH, WIDTH, std=1)
        self.w, self.b = create_parameter(layers, 6, WIDTH, WIDTH), create_parameter(layers, 6, WIDTH)
        self.g, self.h = create_parameter(layers + 1, 2, WIDTH, mean=1), create_parameter(layers + 1, 2, WIDTH)

    def standardize(self, x, layer, index):
        return functional.layer_norm(x, (WIDTH,), self.g[layer, index], self.h[layer, index])

    def project(self, x, layer, index):
        return x @ self.w[layer, index] + self.b[layer, index]

    def run_sublayer(self, x, layer, index):
        if index:
            return self.project(functional.gelu(self.project(x, layer, 4)), layer, 5)
        q, k, v = (split_heads(self.project(x, layer, part)) for part in range(3))
        return self.project(attend(q, k, v, layer != self.unmasked_layer), layer, 3)

    def run_layer(self, x, layer):
        if self.placement == "parallel":
            normed = self.standardize(x, layer, 0)
            outputs = self.run_sublayer(normed, layer, 0) + self.run_sublayer(normed, layer, 1)
            return outputs if (layer, 0) in self.missing_skips else x + outputs
        for index in range(2):
            y = self.run_sublayer(self.standardize(x, layer, index) if self.placement == "pre" else x, layer, index)
            x = y if (layer, index) in self.missing_skips else x + y
            x = self.standardize(x, layer, index) if self.placement == "post" else x
        return x

    def forward(self, tokens):
        x = self.table[tokens] + self.offsets[: tokens.shape[1]]
        for layer in range(len(self.w)):
            x = self.run_layer(x, layer)
        x = x[:, -1] if self.last_only else x
        return (x if self.placement == "post" else self.standardize(x, -1, 0)) @ self.table.T


class InlineLayerNorm(Stacked):
    def __init__(self, unbiased=False, **options):
        super().__init__(**options)
        self.unbiased = unbiased

    def standardize(self, x, layer, index):
        wide = x.float()
        variance = wide.var(-1, keepdim=True, unbiased=self.unbiased)
        normed = (wide - wide.mean(-1, keepdim=True)) / torch.sqrt(variance + 1e-5)
        return normed.to(x.dtype) * self.g[layer, index] + self.h[layer, index]


class LlamaLoop(nn.Module):
    """One inline loop over ParameterLists, with in-place skip connections and one cache tensor for all layers."""

    max_seq_len = MAX_LENGTH

    def __init__(self, layers=2):
        super().__init__()
        self.table, self.unembed = create_parameter(VOCAB, WIDTH, std=1), create_parameter(WIDTH, VOCAB)
        self.gains = nn.ParameterList(create_parameter(WIDTH, mean=1) for _ in range(2 * layers + 1))
        shapes = {"qkv": (3 * WIDTH, WIDTH), "out": (WIDTH, WIDTH), "w13": (96, WIDTH), "w2": (WIDTH, 48)}
        self.layers = nn.ModuleList(
            nn.ParameterDict({name: create_parameter(*shape) for name, shape in shapes.items()}) for _ in range(layers)
        )
        self.register_buffer("kv", torch.zeros(layers, 2, 8, HEADS, MAX_LENGTH, WIDTH // HEADS))

    def rescale(self, x, index):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * self.gains[index]

    def forward(self, tokens, start_pos=0):
        x, batch_size, end = self.table[tokens], len(tokens), start_pos + tokens.shape[1]
        for layer, weights in enumerate(self.layers):
            q, k, v = map(split_heads, functional.linear(self.rescale(x, 2 * layer), weights["qkv"]).chunk(3, -1))
            keys, values = self.kv[layer, :, :batch_size, :, :end]
            keys[:, :, start_pos:], values[:, :, start_pos:] = rotate(k, start_pos).detach(), v.detach()
            x += functional.linear(attend(rotate(q, start_pos), keys, values), weights["out"])
            gate, up = functional.linear(self.rescale(x, 2 * layer + 1), weights["w13"]).chunk(2, -1)
            x += functional.linear(functional.silu(gate) * up, weights["w2"])
        return self.rescale(x, -1) @ self.unembed


class FunctionalBlock(nn.Module):
    """A block module with norm modules, whose sublayers are functional."""

    def __init__(self, has_skip=True):
        super().__init__()
        self.has_skip, self.first, self.second = has_skip, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = create_parameter(WIDTH, 3 * WIDTH), create_parameter(WIDTH, WIDTH)
        self.up, self.down = create_parameter(WIDTH, 48), create_parameter(48, WIDTH)

    def forward(self, x):
        attended = attend(*map(split_heads, (self.first(x) @ self.qkv).chunk(3, -1))) @ self.out
        x = x + attended if self.has_skip else attended
        return x + (self.second(x) @ self.up).relu() @ self.down


def build_block_modules(skips=(True, True)):
    return nn.Sequential(
        nn.Embedding(VOCAB, WIDTH), *map(FunctionalBlock, skips), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)
    )


class LinearContainers(nn.Module):
    """Takes hidden states. Its nn.Linear modules only hold weights, and are never called."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6)) for _ in range(2))

    def forward(self, x):
        for linears in self.layers:
            q, k, v, out, up, down = ((linear.weight, linear.bias) for linear in linears)
            normed = functional.rms_norm(x, (WIDTH,), eps=1e-6)
            heads = (split_heads(functional.linear(normed, *weights)) for weights in (q, k, v))
            attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), *out)
            hidden = functional.linear(functional.rms_norm(x, (WIDTH,), eps=1e-6), *up)
            x = x + functional.linear(hidden.relu(), *down)
        return x

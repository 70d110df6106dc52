"""Correct decoders in many styles, sharing no code with the reference."""

import torch
from torch import nn

V, D, H = 50, 32, 4


def attend(q, k, v, keep=None):
    q, k, v = (each.unflatten(-1, (H, -1)).transpose(1, 2) for each in (q, k, v))
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, float("-inf"))
    if keep is not None:
        scores = scores.masked_fill(~keep[:, None, None].bool() & visible, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(D, 3 * D), nn.Linear(D, D)

    def forward(self, x, keep=None):
        return self.out(attend(*self.qkv(x).chunk(3, -1), keep))


class RMSNorm(nn.Module):
    def __init__(self, width=D, eps=1e-6):
        super().__init__()
        self.eps, self.scale = eps, nn.Parameter(torch.zeros(width))

    def forward(self, x):
        y = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)
        return (y * (1 + self.scale.float())).type_as(x)


def mlp():
    return nn.Sequential(nn.Linear(D, 2 * D), nn.GELU(), nn.Linear(2 * D, D), nn.Dropout(0.1))


class PreNorm(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.n1, self.attention, self.n2, self.mlp = norm(D), Attention(), norm(D), mlp()

    def forward(self, x, keep=None):
        x = x + self.attention(self.n1(x), keep)
        return x + self.mlp(self.n2(x))


class PostNorm(PreNorm):
    def forward(self, x, keep=None):
        x = self.n1(x + self.attention(x, keep))
        return self.n2(x + self.mlp(x))


class Parallel(PreNorm):
    def forward(self, x, keep=None):
        return x + self.attention(self.n1(x), keep) + self.mlp(self.n2(x))


class Sandwich(PreNorm):
    def __init__(self):
        super().__init__(RMSNorm)
        self.n3, self.n4 = RMSNorm(), RMSNorm()

    def forward(self, x, keep=None):
        x = x + self.n3(self.attention(self.n1(x), keep))
        return x + self.n4(self.mlp(self.n2(x)))


class ReZero(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp, self.alpha = Attention(), mlp(), nn.Parameter(torch.zeros(1))

    def forward(self, x, keep=None):
        x = x + self.alpha * self.attention(x, keep)
        return x + self.alpha * self.mlp(x)


class Flat(nn.Module):
    """Every projection is a child of the block."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o, self.fc1, self.fc2 = (nn.Linear(D, D) for _ in range(6))
        self.n1, self.n2 = nn.RMSNorm(D, eps=1e-5), nn.RMSNorm(D, eps=1e-5)

    def forward(self, x, keep=None):
        h = self.n1(x)
        x = x + self.o(attend(self.q(h), self.k(h), self.v(h), keep))
        return x + self.fc2(self.fc1(self.n2(x)).relu())


class TimeFirstInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = nn.MultiheadAttention(D, H, dropout=0.1), mlp()
        self.n1, self.n2 = nn.LayerNorm(D), nn.LayerNorm(D)

    def forward(self, x, keep=None):
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        h = x.transpose(0, 1)
        x = self.n1(x + self.attention(h, h, h, attn_mask=hidden)[0].transpose(0, 1))
        return self.n2(x + self.mlp(x))


class Connection(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(D)

    def forward(self, x, sublayer):
        return x + sublayer(self.norm(x))


class WithConnections(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), mlp()
        self.connections = nn.ModuleList([Connection(), Connection()])

    def forward(self, x, keep=None):
        return self.connections[1](self.connections[0](x, lambda h: self.attention(h, keep)), self.mlp)


class Experts(PreNorm):
    def __init__(self):
        super().__init__()
        self.mlp = Mixture()


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(D, 4), nn.ModuleList(mlp() for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2, -1)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, positions, slots = (chosen == index).nonzero(as_tuple=True)
            y[rows, positions] += weights[rows, positions, slots, None] * expert(x[rows, positions])
        return y


class Model(nn.Module):
    def __init__(self, block=PreNorm, layers=2):
        super().__init__()
        self.positions, self.tokens = nn.Embedding(80, D), nn.Embedding(V, D)
        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(D), nn.Linear(D, V)

    def hidden(self, tokens, keep=None):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, keep)
        return self.norm(x)

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


class Masked(Model):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return {"loss": None, "logits": self.head(self.hidden(input_ids, attention_mask))}


class LastOnly(Model):
    def forward(self, idx, targets=None):
        assert idx.shape[1] <= 20, "too long"
        return self.head(self.hidden(idx)[:, [-1]]), None


class StaticCacheAttention(Attention):
    def __init__(self):
        super().__init__()
        self.keys, self.values = torch.zeros(8, 80, D), torch.zeros(8, 80, D)

    def forward(self, x, start):
        q, k, v = self.qkv(x).chunk(3, -1)
        batch, end = len(x), start + x.shape[1]
        self.keys[:batch, start:end], self.values[:batch, start:end] = k, v
        return self.out(attend(q, self.keys[:batch, :end], self.values[:batch, :end]))


class StartPos(Model):
    """A cache held inside, and no gradients."""

    def __init__(self):
        super().__init__(lambda: PreNorm(RMSNorm))
        for block in self.blocks:
            block.attention = StaticCacheAttention()

    @torch.inference_mode()
    def forward(self, tokens, start_pos):
        x = self.tokens(tokens) + self.positions(torch.arange(start_pos, start_pos + tokens.shape[1]))
        for block in self.blocks:
            x = block(x, start_pos)
        return self.head(self.norm(x)).float()


class TorchDecoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(D, H, 4 * D, batch_first=True, **options), 2)

    def forward(self, x, memory):
        return self.decoder(x, memory, tgt_mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))


class TorchEncoder(Model):
    def __init__(self):
        super().__init__(layers=0)
        layer = nn.TransformerEncoderLayer(D, H, 2 * D, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        hidden = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        return self.head(self.encoder(self.hidden(tokens), mask=hidden))


class NoBlockModules(Model):
    """The skip connections are in the model's own loop."""

    def __init__(self):
        super().__init__(layers=0)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Sequential(nn.LayerNorm(D), Attention()), nn.Sequential(nn.LayerNorm(D), mlp())])
            for _ in range(2)
        )

    def forward(self, tokens):
        x = self.hidden(tokens)
        for attention, feed_forward in self.layers:
            x = attention(x) + x
            x = feed_forward(x) + x
        return self.head(x)


WITH_BLOCKS = {
    "pre-norm": Model,
    "post-norm": lambda: Model(PostNorm),
    "parallel": lambda: Model(Parallel),
    "sandwich": lambda: Model(Sandwich),
    "rezero": lambda: Model(ReZero),
    "flat": lambda: Model(Flat),
    "time-first": lambda: Model(TimeFirstInside),
    "connections": lambda: Model(WithConnections),
    "one-layer": lambda: Model(WithConnections, layers=1),
    "experts": lambda: Model(Experts),
    "masked": Masked,
    "last-only": LastOnly,
    "start-pos": StartPos,
    "torch-decoder": TorchDecoder,
    "torch-encoder": TorchEncoder,
    "sequential": lambda: nn.Sequential(nn.Embedding(V, D), PreNorm(), PreNorm(), nn.LayerNorm(D), nn.Linear(D, V)),
    "lone-block": lambda: nn.Sequential(PostNorm()),
    "bare-block": PreNorm,
    "no-block-modules": NoBlockModules,
}

"""Correct decoders that are called, or built, in other people's ways."""

import torch
from styles import Attention, D, H, Model, PreNorm, V, attend, mlp
from torch import nn
from torch.nn import functional

ROOM = 48
READERS = {
    "zero hides": lambda scores, mask: scores.masked_fill(mask == 0, -1e9),
    "true hides": lambda scores, mask: scores.masked_fill(mask, float("-inf")),
    "added": lambda scores, mask: scores + mask,
    "one minus": lambda scores, mask: scores + (1.0 - mask) * -1e9,
}


class MaskedAttention(nn.Module):
    """It sees everything, unless it is told otherwise."""

    def __init__(self, reader="zero hides", heads=H, unsqueeze=False):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(D, D) for _ in range(4))
        self.read, self.heads, self.unsqueeze = READERS[reader], heads, unsqueeze

    def forward(self, x, source, mask):
        q, k, v = (
            y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in (self.q(x), self.k(source), self.v(source))
        )
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if mask is not None:
            scores = self.read(scores, mask.unsqueeze(1) if self.unsqueeze else mask)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, cross=False, **options):
        super().__init__()
        self.attention, self.mlp = MaskedAttention(**options), mlp()
        self.cross = MaskedAttention(**options) if cross else None
        self.norms = nn.ModuleList(nn.LayerNorm(D) for _ in range(2 + cross))

    def forward(self, x, mask, memory=None, memory_mask=None):
        x = self.norms[0](x + self.attention(x, x, mask))
        if self.cross:
            x = self.norms[2](x + self.cross(x, memory, memory_mask))
        return self.norms[1](x + self.mlp(x))


class Stack(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(V, D), nn.Embedding(ROOM, D)
        self.layers, self.head = nn.ModuleList(Layer(**options) for _ in range(2)), nn.Linear(D, V)

    def hidden(self, tokens, *others):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x, *others)
        return x


class CallerMasks(Stack):
    def forward(self, tokens, mask=None):
        return self.head(self.hidden(tokens, mask))


class NeedsMasks(Stack):
    def __init__(self, **options):
        super().__init__(cross=True, **options)

    def forward(self, trg, enc_src, trg_mask, src_mask):
        return self.head(self.hidden(trg, trg_mask.clone(), enc_src, src_mask.clone()))


class Translator(nn.Module):
    """It makes its own masks from a pad id, and flattens its logits."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.pad_idx = Stack(), Stack(cross=True), 1

    def forward(self, src, trg):
        source_mask = (src != self.pad_idx)[:, None, None]
        mask = torch.ones(trg.shape[1], trg.shape[1], dtype=torch.bool).tril()
        hidden = self.decoder.hidden(trg, mask, self.encoder.hidden(src, source_mask), source_mask)
        return self.decoder.head(hidden).flatten(0, 1)


class NoForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Stack(cross=True)

    def decode(self, encoder_output, src_mask, tgt, tgt_mask):
        return self.decoder.hidden(tgt, tgt_mask, encoder_output, src_mask)


class TimeFirst(Model):
    def forward(self, tokens):
        return super().forward(tokens.T).transpose(0, 1)


class Unbatched(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(V, D), nn.Linear(D, V)
        self.blocks = nn.ModuleList(PreNorm() for _ in range(2))
        for block in self.blocks:
            block.attention.forward = lambda x, keep, own=block.attention: Attention.forward(own, x[None])[0]

    def forward(self, tokens):
        (_,) = tokens.shape
        return self.head(self.blocks[1](self.blocks[0](self.tokens(tokens))))


class NeedsLabels(Model):
    def forward(self, tokens, targets):
        logits = super().forward(tokens)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten()), logits


class HiddenFirst(Model):
    def forward(self, tokens, lengths):
        hidden = super().hidden(tokens, torch.arange(tokens.shape[1]) < lengths[:, None])
        return hidden.detach() * 0, self.head(hidden)


class Fused(nn.Module):
    """One projection starts both attention and the feed-forward, which run in parallel."""

    def __init__(self):
        super().__init__()
        self.norm, self.fused = nn.LayerNorm(D), nn.Linear(D, 5 * D)
        self.attention_out, self.mlp_out = nn.Linear(D, D), nn.Linear(2 * D, D)

    def forward(self, x, keep=None):
        q, k, v, inner = self.fused(self.norm(x)).split([D, D, D, 2 * D], -1)
        return x + self.attention_out(attend(q, k, v)) + self.mlp_out(inner.relu())


class OnlyLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Model()

    def forward(self, tokens):
        return functional.cross_entropy(self.net(tokens[:, :-1]).mT, tokens[:, 1:])


class DirectBlock(PreNorm):
    def forward(self, x, keep=None):
        x = x + self.attention.forward(self.n1.forward(x))
        return x + self.mlp.forward(self.n2.forward(x))


class CallsForward(Model):
    def __init__(self):
        super().__init__(DirectBlock)

    def forward(self, tokens):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block.forward(x)
        return self.head(self.norm.forward(x))


def rms_norm(x):
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).to(x.dtype)


class FunctionNorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), mlp()

    def forward(self, x, keep=None):
        x = rms_norm(x + self.attention(x))
        return functional.layer_norm(x + self.mlp(x), [D])


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(D), inner

    def forward(self, x):
        return self.inner(self.norm(x)) + x


class Pairs(Model):
    """Each layer is a list of two modules, which add their own skip connections."""

    def __init__(self):
        super().__init__(layers=0)
        self.layers = nn.ModuleList(nn.ModuleList([Residual(Attention()), Residual(mlp())]) for _ in range(3))

    def forward(self, tokens):
        x = self.tokens(tokens)
        for attention, feed_forward in self.layers:
            x = feed_forward(attention(x))
        return self.head(self.norm(x))


class Lists(Model):
    """One list for each kind of part, and post-norm."""

    def __init__(self):
        super().__init__(layers=0)
        self.attentions, self.mlps = (nn.ModuleList(make() for _ in range(3)) for make in (Attention, mlp))
        self.norms = nn.ModuleList(nn.LayerNorm(D) for _ in range(6))
        del self.norm

    def join(self, layer, x, y):
        return x + y

    def forward(self, tokens):
        x = self.tokens(tokens)
        for layer, (attention, feed_forward) in enumerate(zip(self.attentions, self.mlps, strict=True)):
            x = self.norms[2 * layer](self.join(layer, x, attention(x)))
            x = self.norms[2 * layer + 1](x + feed_forward(x))
        return self.head(x)


class Slots(nn.Module):
    def __init__(self, batch, length, dtype):
        super().__init__()
        self.register_buffer("held", torch.zeros(batch, length, 2 * D, dtype=dtype))


class CachedAttention(Attention):
    slots = None

    def forward(self, x, keep):
        places, remember, mask = keep
        q, kv = self.qkv(x).split([D, 2 * D], -1)
        kv = remember(self, kv)
        q, k, v = (each.unflatten(-1, (H, -1)).transpose(1, 2) for each in (q, *kv.chunk(2, -1)))
        mask = torch.arange(kv.shape[1]) <= places[:, None] if mask is None else mask[:, None]
        return self.out(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Cached(Model):
    max_seq_len = ROOM

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.attention = CachedAttention()

    def run(self, tokens, places, remember=lambda attention, kv: kv, mask=None):
        x = self.tokens(tokens) + self.positions(places)
        for block in self.blocks:
            x = block(x, (places, remember, mask))
        return self.head(self.norm(x))


class SetUp(Cached):
    """It does not run at all before its cache is set up."""

    def setup_caches(self, max_batch_size, max_seq_length, dtype):
        for block in self.blocks:
            block.attention.store = Slots(max_batch_size, max_seq_length, dtype)

    def write(self, tokens, places, mask=None):
        def remember(attention, kv):
            attention.store.held[:, places] = kv
            return attention.store.held

        return self.run(tokens, places, remember, mask)

    def forward(self, idx, input_pos=None):
        return self.write(idx, input_pos)


class MaskedSteps(SetUp):
    """Once it is set up, its caller must mask all the slots."""

    def forward(self, tokens, *, mask=None, input_pos=None):
        if not hasattr(self.blocks[0].attention, "store"):
            return self.run(tokens, torch.arange(tokens.shape[1]), mask=mask)
        if mask is None:
            raise ValueError("a cache needs a mask")
        return self.write(tokens, input_pos, mask)


class KVCache:
    def __init__(self, n_layers):
        self.layers = [None] * n_layers

    def extend(self, layer, kv):
        self.layers[layer] = kv if self.layers[layer] is None else torch.cat([self.layers[layer], kv], 1)
        return self.layers[layer]


class OwnClass(Cached):
    def through(self, cache, tokens, start):
        layers = {block.attention: layer for layer, block in enumerate(self.blocks)}
        places = torch.arange(start, start + tokens.shape[1])
        return self.run(tokens, places, lambda attention, kv: cache.extend(layers[attention], kv))

    def forward(self, tokens, cache=None, pos=0):
        return self.through(KVCache(2) if cache is None else cache, tokens, pos)


class InKeywords(OwnClass):
    def forward(self, tokens, cache=None, **options):
        return super().forward(tokens, cache, options.get("start_pos", 0))


class NeedsCache(OwnClass):
    def forward(self, tokens, cache, start_pos):
        return self.through(cache, tokens, start_pos)


class Refed(OwnClass):
    """It is given every token so far, and returns its cache only when asked."""

    def forward(self, tokens, return_hidden=False, return_state=False, cache=None):
        start = 0 if cache is None else tokens.shape[1] - 1
        cache = cache or KVCache(2)
        logits = self.through(cache, tokens[:, start:], start)
        return (logits, cache) if return_state else logits


class SingleTokens(SetUp):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.attention.held = torch.zeros(4, ROOM, 2 * D)

    setup_caches = None

    def forward(self, tokens, start_pos):
        assert tokens.shape[1] == 1, "one token at a time"

        def remember(attention, kv):
            attention.held[: len(kv), start_pos : start_pos + 1] = kv
            return attention.held[: len(kv), : start_pos + 1]

        return self.run(tokens, torch.tensor([start_pos]), remember)


def torch_layer(kind, **options):
    return kind(D, H, 2 * D, **options)


def torch_encoder(**options):
    return nn.TransformerEncoder(torch_layer(nn.TransformerEncoderLayer, **options), 2, enable_nested_tensor=False)


# Each with the families that it must get verdicts on, besides causal, residual and norm, and a part of its description.
ALL = {
    **{
        f"mask: {reader}": (lambda reader=reader: CallerMasks(reader=reader), "padding", said)
        for reader, said in zip(READERS, ["True where visible", "True where hidden", "added", "added"], strict=True)
    },
    "mask of three axes": (lambda: CallerMasks(heads=2, unsqueeze=True), "padding", "[batch, queries, keys]"),
    "required masks": (lambda: NeedsMasks(reader="true hides"), "cross padding", "src_mask is [batch, 1, 1, keys]"),
    "translator": (Translator, "cross", "trg=tokens"),
    "no forward": (NoForward, "cross", "decode("),
    "time first": (TimeFirst, "batch", "time first"),
    "unbatched": (Unbatched, "", "unbatched"),
    "labels": (NeedsLabels, "", "targets"),
    "hidden states first": (HiddenFirst, "", "lengths"),
    "fused parallel": (lambda: Model(Fused), "", ""),
    "only a loss": (OnlyLoss, "", "forward(tokens)"),
    "calls forward": (CallsForward, "", ""),
    "function norms": (lambda: Model(FunctionNorms), "", ""),
    "pairs": (Pairs, "", ""),
    "lists": (Lists, "", ""),
    "set up": (SetUp, "cache batch", "setup_caches() before every call"),
    "masked steps": (MaskedSteps, "cache batch", "setup_caches() before decoding"),
    "own cache class": (OwnClass, "cache", "cache, pos"),
    "position in keywords": (InKeywords, "cache", "start_pos"),
    "required cache": (NeedsCache, "cache", "cache, start_pos"),
    "refed": (Refed, "cache", "every token so far"),
    "single tokens": (SingleTokens, "cache", "start_pos"),
    "torch decoder": (
        lambda: nn.TransformerDecoder(torch_layer(nn.TransformerDecoderLayer), 2),
        "cross padding",
        "time first",
    ),
    "torch layer": (lambda: torch_layer(nn.TransformerDecoderLayer, batch_first=True), "cross padding", "tgt_mask"),
    "torch encoder": (torch_encoder, "padding", "time first"),
    "torch transformer": (lambda: nn.Transformer(D, H, 1, 2, 2 * D, batch_first=True), "cross", "tgt=hidden states"),
}

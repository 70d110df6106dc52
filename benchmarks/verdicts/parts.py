"""Correct building blocks shared by the subjects. The default configuration is a Llama decoder."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, HEAD_DIM, LAYERS, CONTEXT = 64, 32, 4, 8, 2, 96


def split_heads(x):
    return x.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)


def merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def compute_angles(positions):
    """Map positions [batch, length] to RoPE angles [batch, 1, length, HEAD_DIM / 2]."""
    return positions[:, None, :, None] * 10000.0 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)


def apply_rope(x, positions):
    angles = compute_angles(positions)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def skip_rope(x, positions):
    return x


def build_layout(length, offset=0, mask=None):
    """Return positions and the boolean attention mask. `mask` covers offset + length tokens; 0 is padding."""
    keys = torch.arange(offset + length)
    queries = keys[offset:, None]
    allowed = (keys <= queries)[None, None]
    if mask is None:
        return keys[None, offset:], allowed
    mask = mask.bool()
    return (mask.cumsum(1) - 1).clamp(min=0)[:, offset:], allowed & (mask[:, None, None] | (keys == queries))


def build_norm():
    return nn.RMSNorm(WIDTH, eps=1e-5)


class Attention(nn.Module):
    def __init__(self, rotate=apply_rope, bias=False):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, bias=bias) for _ in range(4))
        self.rotate = rotate

    def attend(self, q, k, v, allowed):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)

    def forward(self, x, positions, allowed, past=None):
        q, k, v = (split_heads(projection(x)) for projection in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.rotate(q, positions), self.rotate(k, positions)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        return self.o_proj(merge_heads(self.attend(q, k, v, allowed))), (k, v)


class SwiGLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, attention=Attention, mlp=SwiGLU, norm=build_norm):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = norm(), attention(), norm(), mlp()

    def forward(self, x, positions, allowed, past=None):
        update, present = self.attn(self.norm1(x), positions, allowed, past)
        x = x + update
        return x + self.mlp(self.norm2(x)), present


def run_blocks(model, x, positions, allowed, past=None):
    """Return the normalized hidden states and the cache of each layer."""
    presents = []
    for index, block in enumerate(model.blocks):
        x, present = block(x, positions, allowed, past[index] if past else None)
        presents.append(present)
    return model.norm(x), tuple(presents)


def run_decoder(model, ids, mask=None, past=None):
    """Return the logits and the cache of each layer."""
    layout = build_layout(ids.size(1), past[0][0].size(-2) if past else 0, mask)
    hidden, presents = run_blocks(model, model.embed(ids), *layout, past)
    return model.head(hidden), presents


def compute_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def select_token(logits, temperature):
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    return torch.multinomial((logits / temperature).softmax(-1), 1)


class Decoder(nn.Module):
    def __init__(self, block=Block, norm=build_norm):
        super().__init__()
        self.vocab_size, self.max_seq_len = VOCAB, CONTEXT
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(LAYERS))
        self.norm = norm()
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, input_ids):
        return run_decoder(self, input_ids)[0]


class Gpt2Decoder(Decoder):
    def __init__(self, norm=nn.LayerNorm, linear=nn.Linear):
        def build_mlp():
            return nn.Sequential(linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), linear(4 * WIDTH, WIDTH))

        super().__init__(
            lambda: Block(lambda: Attention(skip_rope, bias=True), build_mlp, lambda: norm(WIDTH)), lambda: norm(WIDTH)
        )
        self.wpe = nn.Embedding(CONTEXT, WIDTH)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)
        nn.init.normal_(self.wpe.weight, std=0.1)

    def forward(self, input_ids):
        positions, allowed = build_layout(input_ids.size(1))
        return self.head(run_blocks(self, self.embed(input_ids) + self.wpe(positions), positions, allowed)[0])

"""In the style of nanoGPT: fused projections, SDPA, and a cache that is returned as tuples."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@dataclass
class GPTConfig:
    vocab_size: int = 67
    max_seq_len: int = 100
    n_layer: int = 3
    n_head: int = 4
    n_embd: int = 32
    dropout: float = 0.0
    alibi: bool = False
    parallel: bool = False
    prefix: int = 0
    sparse: tuple[int, int, int] | None = None  # block size, local blocks, stride


class CausalSelfAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x, pos, real, past):
        c = self.config
        B, T, _ = x.shape
        q, k, v = self.c_attn(x).view(B, T, 3, c.n_head, -1).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat((past[0], k), dim=2), torch.cat((past[1], v), dim=2)
        if past is None and real is None and not (c.alibi or c.prefix or c.sparse):
            y = self.fast(q, k, v)
        else:
            mask = self.mask(T, pos, real)
            if c.alibi:
                mask = self.alibi(T, pos).to(q.dtype).masked_fill(~mask, float("-inf"))
            y = self.sdpa(q, k, v, attn_mask=mask)
        return self.c_proj(self.join(y)), (k, v)

    def fast(self, q, k, v):
        return self.sdpa(q, k, v, is_causal=True)

    def sdpa(self, q, k, v, **options):
        options.setdefault("dropout_p", self.config.dropout if self.training else 0.0)
        return F.scaled_dot_product_attention(q, k, v, **options)

    def triangle(self, T, S, device):
        return torch.ones(T, S, dtype=torch.bool, device=device).tril(S - T)

    def mask(self, T, pos, real):
        S = pos.size(1)
        i, j = pos[:, None, -T:, None], pos[:, None, None, :]
        mask = self.triangle(T, S, pos.device)[None, None]
        if self.config.sparse:
            mask = mask & self.pattern(i, j, *self.config.sparse)
        if self.config.prefix:
            mask = mask | self.both_in_prefix(i, j)
        if real is not None:
            mask = (mask & real[:, None, None, :]) | torch.eye(S, dtype=torch.bool, device=pos.device)[-T:]
        return mask

    def pattern(self, i, j, size, local, stride):
        return (j // size > i // size - local) | (j // size % stride == stride - 1)

    def both_in_prefix(self, i, j):
        return (i < self.config.prefix) & (j < self.config.prefix)

    def slopes(self, device):
        heads = self.config.n_head
        return torch.exp2(torch.arange(1, heads + 1, device=device).float() * (-8 / heads))

    def alibi(self, T, pos):
        return self.slopes(pos.device).view(-1, 1, 1) * -(pos[:, None, -T:, None] - pos[:, None, None, :]).abs()

    def join(self, y):
        return y.transpose(1, 2).reshape(y.size(0), y.size(2), -1)


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x):
        return self.dropout(self.c_proj(self.act(self.c_fc(x))))

    def act(self, x):
        return F.gelu(x, approximate="tanh")


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.parallel = config.parallel
        self.ln_1 = nn.LayerNorm(config.n_embd)
        self.attn = CausalSelfAttention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd)
        self.mlp = MLP(config)

    def forward(self, x, pos, real, past):
        a, present = self.attn(self.ln_1(x), pos, real, past)
        if self.parallel:
            return self.mlp(self.ln_2(x)) + a + x, present
        x = x + a
        return x + self.mlp(self.ln_2(x)), present


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.max_seq_len = config, config.max_seq_len
        self.gradient_checkpointing = False
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = None if config.alibi else nn.Embedding(config.max_seq_len, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.lm_head.weight = self.wte.weight
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, idx, attention_mask=None, past_key_values=None):
        seen = 0 if past_key_values is None else past_key_values[0][0].size(2)
        assert seen + idx.size(1) <= self.max_seq_len, f"at most {self.max_seq_len} tokens"
        real = None if attention_mask is None else attention_mask.bool()
        pos = self.positions(idx, seen, real)
        x = self.embed(idx, pos[:, seen:], seen)
        presents = []
        for block, past in zip(self.h, past_key_values or [None] * len(self.h), strict=True):
            x, present = (self.recomputed if self.gradient_checkpointing else self.run)(block, x, pos, real, past)
            presents.append(present)
        return self.lm_head(self.ln_f(x)), tuple(presents)

    def run(self, block, *arguments):
        return block(*arguments)

    def recomputed(self, block, *arguments):
        return checkpoint(block, *arguments, use_reentrant=False)

    def positions(self, idx, seen, real):
        if real is None:
            return torch.arange(seen + idx.size(1), device=idx.device)[None]
        return (real.long().cumsum(-1) - 1).clamp_min(0)

    def embed(self, idx, pos, seen):
        return self.wte(idx) if self.wpe is None else self.wte(idx) + self.wpe(pos)

    @torch.no_grad()
    def generate(self, idx, max_new_tokens, temperature=1.0, top_k=None, top_p=None):
        past = None
        for _ in range(max_new_tokens):
            logits, past = self(self.unseen(idx, past), past_key_values=past)
            idx = torch.cat((idx, self.pick(logits[:, -1].float(), temperature, top_k, top_p)), dim=1)
        return idx

    def unseen(self, idx, past):
        return idx if past is None else idx[:, -1:]

    def pick(self, logits, temperature, top_k, top_p):
        if temperature == 0:
            return logits.argmax(-1, keepdim=True)
        logits, tokens = (logits / temperature).sort(dim=-1, descending=True, stable=True)
        probs = logits[:, :top_k].softmax(-1)
        if top_p is not None:
            probs = probs * self.nucleus(probs, top_p)
        return tokens.gather(-1, torch.multinomial(probs, 1))

    def nucleus(self, probs, top_p):
        return F.pad(probs.cumsum(-1)[:, :-1], (1, 0)) < top_p

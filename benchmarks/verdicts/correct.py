"""Twenty correct decoders with unusual designs or interfaces."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from .parts import (
    CONTEXT,
    HEAD_DIM,
    HEADS,
    LAYERS,
    VOCAB,
    WIDTH,
    Attention,
    Block,
    Decoder,
    Gpt2Decoder,
    SwiGLU,
    apply_rope,
    build_layout,
    compute_angles,
    compute_loss,
    merge_heads,
    run_blocks,
    run_decoder,
    select_token,
    skip_rope,
    split_heads,
)


class DeepNormBlock(Block):
    def forward(self, x, positions, allowed, past=None):
        alpha = (2 * LAYERS) ** 0.25
        update, present = self.attn(x, positions, allowed, past)
        x = self.norm1(alpha * x + update)
        return self.norm2(alpha * x + self.mlp(x)), present


class DeepNorm(Decoder):
    """DeepNet (Wang 2022): post-norm with a scaled residual and no final norm."""

    def __init__(self):
        super().__init__(lambda: DeepNormBlock(norm=lambda: nn.LayerNorm(WIDTH)), nn.Identity)


class ReZeroBlock(Block):
    def __init__(self):
        super().__init__(norm=nn.Identity)
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, x, positions, allowed, past=None):
        update, present = self.attn(x, positions, allowed, past)
        x = x + self.alpha * update
        return x + self.alpha * self.mlp(x), present


class ReZero(Decoder):
    """ReZero (Bachlechner 2020): no norms and zero-initialized gates, so the initial logits ignore the context."""

    def __init__(self):
        super().__init__(ReZeroBlock, nn.Identity)


class AlibiPadding(Decoder):
    """ALiBi in BLOOM's key-only form, with a padding mask, a cache and an attribute-style output."""

    def __init__(self):
        super().__init__(lambda: Block(lambda: Attention(skip_rope)))

    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=False):
        offset, x = past_key_values[0][0].size(2) if past_key_values else 0, self.embed(input_ids)
        positions, allowed = build_layout(offset + x.size(1), mask=attention_mask)
        slopes = 2.0 ** (-8 * torch.arange(1, HEADS + 1) / HEADS)
        bias = torch.where(allowed[:, :, offset:], slopes[:, None, None] * positions[:, None, None], -torch.inf)
        hidden, presents = run_blocks(self, x, None, bias.to(x.dtype), past_key_values)
        return SimpleNamespace(logits=self.head(hidden), past_key_values=presents if use_cache else None)


class Retention(Attention):
    def forward(self, x, positions, allowed, past=None):
        q, k, v = (split_heads(projection(x)) for projection in (self.q_proj, self.k_proj, self.v_proj))
        q, k = apply_rope(q, positions), apply_rope(k, positions) * HEAD_DIM**-0.5
        decay = (1 - 2.0 ** (-5 - torch.arange(HEADS))).to(x.dtype)[:, None, None]
        state, outputs = 0 if past is None else past, []
        for index in range(x.size(1)):
            state = decay * state + k[:, :, index, :, None] * v[:, :, index, None]
            outputs.append(q[:, :, index, None] @ state)
        return self.o_proj(merge_heads(F.rms_norm(torch.cat(outputs, 2), (HEAD_DIM,), eps=1e-2))), state


class RecurrentRetention(Decoder):
    """Retention (Sun 2023): no softmax, and the cache is a dict with a step count and fixed-size matrices."""

    def __init__(self):
        super().__init__(lambda: Block(Retention))

    def forward(self, tokens, state=None):
        state = state or {"step": 0, "layers": None}
        hidden, layers = run_blocks(
            self, self.embed(tokens), *build_layout(tokens.size(1), state["step"]), state["layers"]
        )
        return self.head(hidden), {"step": state["step"] + tokens.size(1), "layers": layers}


class LatentAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.compress = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 12 + HEAD_DIM)
        self.expand, self.output = nn.Linear(12, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, positions, allowed, past=None):
        latent, rotary = self.compress(x).split([12, HEAD_DIM], -1)
        rotary = apply_rope(rotary[:, None], positions)
        if past is not None:
            latent, rotary = torch.cat([past[0], latent], 1), torch.cat([past[1], rotary], 2)
        (q, rotary_q), (k, v) = split_heads(self.query(x)).chunk(2, 1), split_heads(self.expand(latent)).chunk(2, 1)
        q, k = torch.cat([q, apply_rope(rotary_q, positions)], -1), torch.cat([k, rotary.expand_as(k)], -1)
        return self.output(merge_heads(F.scaled_dot_product_attention(q, k, v, allowed))), (latent, rotary)


class LatentCache(Decoder):
    """Multi-head latent attention (DeepSeek-V2); the caller passes a list that is filled in place and not returned."""

    def __init__(self):
        super().__init__(lambda: Block(LatentAttention))

    def forward(self, input_ids, cache: list | None = None):
        logits, presents = run_decoder(self, input_ids, past=cache)
        if cache is not None:
            cache[:] = presents
        return logits


class SlidingWindow(Decoder):
    """Mistral sliding window of 6 tokens with an internal truncated cache, driven by prefill and decode_step."""

    def _run_window(self, ids, offset=0, past=None):
        positions, allowed = build_layout(ids.size(1), offset)
        allowed = allowed.triu(offset - 5)[..., max(offset - 5, 0) :]
        hidden, presents = run_blocks(self, self.embed(ids), positions, allowed, past)
        return self.head(hidden), offset + ids.size(1), [(k[:, :, -5:], v[:, :, -5:]) for k, v in presents]

    def forward(self, input_ids):
        return self._run_window(input_ids)[0]

    @torch.no_grad()
    def prefill(self, input_ids):
        logits, self.offset, self.window = self._run_window(input_ids)
        return logits

    @torch.no_grad()
    def decode_step(self, input_ids):
        logits, self.offset, self.window = self._run_window(input_ids, self.offset, self.window)
        return logits


class AdaptiveSoftmax(Decoder):
    """Adaptive softmax (Grave 2017): the output is normalized log-probabilities and there is no full-size head."""

    def __init__(self):
        super().__init__()
        self.head = nn.AdaptiveLogSoftmaxWithLoss(WIDTH, VOCAB, [16, 40], div_value=2.0)

    def forward(self, ids):
        hidden = run_blocks(self, self.embed(ids), *build_layout(ids.size(1)))[0]
        return self.head.log_prob(hidden.flatten(0, 1)).unflatten(0, ids.shape)


class PaddedVocabulary(Decoder):
    """The head is padded from 64 to 72 rows; real logits are soft-capped (Gemma 2) and padding logits are -inf."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCAB + 8, bias=False)

    def forward(self, input_ids):
        logits = 30 * (super().forward(input_ids) / 30).tanh()
        return logits.masked_fill(torch.arange(VOCAB + 8) >= VOCAB, -torch.inf)


class LayerDrop(Decoder):
    """LayerDrop (Fan 2019): training skips each layer with probability 0.3, so some steps leave it no gradient."""

    def forward(self, input_ids):
        x, layout = self.embed(input_ids), build_layout(input_ids.size(1))
        for block in self.blocks:
            if not self.training or torch.rand(()) >= 0.3:
                x = block(x, *layout)[0]
        return self.head(self.norm(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4, bias=False), nn.ModuleList(SwiGLU() for _ in range(4))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            output[choice == index] = expert(x[choice == index]).to(x.dtype)
        return output * weight[..., None]


class SparseExperts(Decoder):
    """Dropless top-1 mixture of experts: boolean-index dispatch mixes batch rows, and routing is discontinuous."""

    def __init__(self):
        super().__init__(lambda: Block(mlp=Experts))


class EinsumFunctional(nn.Module):
    """Functional style without submodules: time-major einsum, parallel branches (PaLM) and one key/value head."""

    def __init__(self):
        super().__init__()
        self.context_length = CONTEXT
        self.table = nn.Parameter(torch.randn(VOCAB, WIDTH) * 0.3)
        self.offsets = nn.Parameter(torch.randn(CONTEXT, 1, WIDTH) * 0.3)
        self.inner = nn.Parameter(torch.randn(LAYERS, WIDTH, 3 * WIDTH + 2 * HEAD_DIM) * WIDTH**-0.5)
        self.outer = nn.Parameter(torch.randn(LAYERS, 3 * WIDTH, WIDTH) * 0.1)

    def forward(self, text):
        x = self.table[text.T] + self.offsets[: text.size(1)]
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            q, k, v, hidden = (F.layer_norm(x, (WIDTH,)) @ inner).split([WIDTH, HEAD_DIM, HEAD_DIM, 2 * WIDTH], -1)
            scores = torch.einsum("tbhd,sbd->bhts", q.unflatten(-1, (HEADS, -1)), k) * HEAD_DIM**-0.5
            y = torch.einsum("bhts,sbd->tbhd", scores.masked_fill(future, -torch.inf).softmax(-1), v)
            x = x + torch.cat([y.flatten(2), hidden.relu().square()], -1) @ outer
        return torch.einsum("tbd,vd->btv", F.layer_norm(x, (WIDTH,)), self.table)


class LastPositionGumbel(Decoder):
    """Returns [batch, vocabulary] without targets; generate uses Gumbel-max sampling and returns only new tokens."""

    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        return logits[:, -1] if targets is None else (logits, compute_loss(logits, targets))

    @torch.no_grad()
    def generate(self, prompt, steps, temperature=1.0):
        ids = prompt
        for _ in range(steps):
            logits = self(ids[:, -CONTEXT:])
            noise = -torch.empty_like(logits).exponential_().log()
            ids = torch.cat([ids, (logits + temperature * noise).argmax(-1, keepdim=True)], 1)
        return ids[:, prompt.size(1) :]


class SharedTorchLayer(nn.Module):
    """Universal Transformer from one reused nn.TransformerEncoderLayer; True in key_padding_mask means padding."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.steps = nn.Parameter(torch.randn(3, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH)
        self.classifier = nn.Linear(WIDTH, VOCAB)

    def forward(self, src, key_padding_mask=None):
        mask = None if key_padding_mask is None else key_padding_mask == 0
        positions, allowed = build_layout(src.size(1), mask=mask)
        blocked = ~allowed.expand(len(src), HEADS, -1, -1).flatten(0, 1)
        x = (self.tokens(src) + self.positions(positions)).transpose(0, 1)
        for step in self.steps:
            x = self.encoder(x + step, blocked)
        return self.classifier(x.transpose(0, 1))


class StreamingMinP(Decoder):
    """generate is a Python generator of [batch, 1] tokens with min-p sampling (Nguyen 2024), enabled by default."""

    @torch.no_grad()
    def generate(self, input_ids, max_new_tokens=8, temperature=1.0, min_p=0.3):
        past = None
        for _ in range(max_new_tokens):
            logits, past = run_decoder(self, input_ids, past=past)
            logits = logits[:, -1]
            if temperature > 0:
                ratio = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
                logits = logits.masked_fill(ratio < min_p, -torch.inf)
            input_ids = select_token(logits, temperature)
            yield input_ids


class MetaTokens(Decoder):
    """Hymba meta tokens: 4 learned embeddings precede the input, so the cache is longer than the token sequence."""

    def __init__(self):
        super().__init__()
        self.meta = nn.Parameter(torch.randn(1, 4, WIDTH))

    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=False):
        x, past = self.embed(input_ids), past_key_values
        if not past:
            x = torch.cat([self.meta.expand(len(x), -1, -1), x], 1)
        mask = None if attention_mask is None else F.pad(attention_mask, (4, 0), value=1)
        hidden, presents = run_blocks(self, x, *build_layout(x.size(1), past[0][0].size(2) if past else 0, mask), past)
        logits = self.head(hidden[:, -input_ids.size(1) :])
        return (logits, presents) if use_cache else logits


class TernaryLinear(nn.Linear):
    def forward(self, x):
        scale = self.weight.abs().mean().clamp(min=1e-5)
        quantized = (self.weight / scale).round().clamp(-1, 1) * scale
        return F.linear(x, self.weight + (quantized - self.weight).detach(), self.bias)


class TernaryWeights(Decoder):
    """BitNet b1.58 MLP weights: straight-through gradients deliberately differ from finite differences."""

    def __init__(self):
        super().__init__(
            lambda: Block(
                mlp=lambda: nn.Sequential(TernaryLinear(WIDTH, 4 * WIDTH), nn.GELU(), TernaryLinear(4 * WIDTH, WIDTH))
            )
        )


class MultiTokenLoss(Decoder):
    """Multi-token prediction (Gloeckle 2024): labels give (loss, logits), with an extra head's loss in training."""

    def __init__(self):
        super().__init__()
        self.second_head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, input_ids, labels=None):
        hidden = run_blocks(self, self.embed(input_ids), *build_layout(input_ids.size(1)))[0]
        logits = self.head(hidden)
        if labels is None:
            return (logits,)
        loss = compute_loss(logits[:, :-1], labels[:, 1:])
        if self.training and (labels[:, 2:] != -100).any():
            loss = loss + 0.3 * compute_loss(self.second_head(hidden[:, :-2]), labels[:, 2:])
        return loss, logits


class StickBreakingAttention(Attention):
    def attend(self, q, k, v, allowed):
        scores, earlier = q @ k.mT * HEAD_DIM**-0.5, allowed.tril(-1)
        remainder = (F.logsigmoid(-scores) * earlier).flip(-1).cumsum(-1).flip(-1)
        return (scores + remainder).masked_fill(~earlier, -torch.inf).exp() @ v


class StickBreaking(Decoder):
    """Stick-breaking attention (Tan 2024): no position encoding, a masked diagonal, and weight sums below 1."""

    def __init__(self):
        super().__init__(lambda: Block(lambda: StickBreakingAttention(skip_rope)))


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wqkv, self.wo = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, positions, allowed, past=None):
        qk, v = split_heads(self.wqkv(x)).split([6, 2], 1)
        pairs = qk.to(torch.promote_types(qk.dtype, torch.float32))
        rotated = torch.complex(pairs[..., 0::2], pairs[..., 1::2]) * (1j * compute_angles(positions)).exp()
        q, k = torch.view_as_real(rotated).flatten(-2).to(v.dtype).split([4, 2], 1)
        return self.wo(merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))), None


class VectorNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.gamma * x / (torch.einsum("...d,...d->...", x, x)[..., None] / WIDTH + 1e-5).sqrt()


class LlamaFusedComplex(Decoder):
    """Satisfies llama with fused grouped-query projections, complex interleaved RoPE and an einsum RMSNorm."""

    def __init__(self):
        super().__init__(lambda: Block(FusedAttention, norm=VectorNorm), VectorNorm)


class PointwiseConvolution(nn.Conv1d):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features, 1)

    def forward(self, x):
        return super().forward(x.mT).mT


class SingleGroupNorm(nn.GroupNorm):
    def __init__(self, width):
        super().__init__(1, width, eps=1e-5)

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


class Gpt2Convolutional(Gpt2Decoder):
    """Satisfies gpt2 with kernel-size-1 convolutions in the MLP and LayerNorm written as a per-token GroupNorm."""

    def __init__(self):
        super().__init__(SingleGroupNorm, PointwiseConvolution)


SUBJECTS = {
    DeepNorm: None,
    ReZero: None,
    AlibiPadding: None,
    RecurrentRetention: None,
    LatentCache: None,
    SlidingWindow: None,
    AdaptiveSoftmax: None,
    PaddedVocabulary: None,
    LayerDrop: None,
    SparseExperts: None,
    EinsumFunctional: None,
    LastPositionGumbel: None,
    SharedTorchLayer: None,
    StreamingMinP: None,
    MetaTokens: None,
    TernaryWeights: None,
    MultiTokenLoss: None,
    StickBreaking: None,
    LlamaFusedComplex: "llama",
    Gpt2Convolutional: "gpt2",
}

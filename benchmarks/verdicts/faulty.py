"""Twenty decoders with one bug each."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .parts import (
    CONTEXT,
    HEAD_DIM,
    LAYERS,
    VOCAB,
    WIDTH,
    Attention,
    Block,
    Decoder,
    Gpt2Decoder,
    apply_rope,
    build_layout,
    compute_angles,
    compute_loss,
    merge_heads,
    run_blocks,
    run_decoder,
    select_token,
    split_heads,
)


class TrainingFastPath(Decoder):
    """In training mode with targets, the fast path drops the attention mask without setting is_causal."""

    def forward(self, idx, targets=None):
        positions, allowed = build_layout(idx.size(1))
        if self.training and targets is not None:
            allowed = None
        logits = self.head(run_blocks(self, self.embed(idx), positions, allowed)[0])
        return logits, None if targets is None else compute_loss(logits, targets)


class ChunkedLoss(Decoder):
    """The loss is the unweighted mean of 32-token chunk means, so a short final chunk has too much weight."""

    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        if targets is None:
            return logits, None
        chunks = zip(logits.split(32, 1), targets.split(32, 1), strict=True)
        return logits, torch.stack([compute_loss(*chunk) for chunk in chunks if (chunk[1] >= 0).any()]).mean()


class CheckpointClosure(Decoder):
    """The checkpoint closure binds `block` late, so the backward pass recomputes every layer with the last block."""

    def forward(self, input_ids):
        def run_block(hidden):
            return block(hidden, *layout)[0]

        x, layout = self.embed(input_ids), build_layout(input_ids.size(1))
        for index in range(LAYERS):
            block = self.blocks[index]
            x = checkpoint(run_block, x, use_reentrant=True) if self.training and x.requires_grad else run_block(x)
        return self.head(self.norm(x))


class FusedSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()


class FusedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(FusedSilu.apply(self.up(x)))


class IncompleteBackward(Decoder):
    """The custom SiLU backward omits the product-rule term x * sigmoid'(x); forward values are correct."""

    def __init__(self):
        super().__init__(lambda: Block(mlp=FusedMlp))


class StartPosChunk(Decoder):
    """With start_pos > 0 no causal mask is applied, so a multi-token chunk attends to its own future."""

    def forward(self, tokens, start_pos=0):
        positions, allowed = build_layout(tokens.size(1), start_pos)
        past = [(k[:, :, :start_pos], v[:, :, :start_pos]) for k, v in self.stored] if start_pos else None
        hidden, presents = run_blocks(self, self.embed(tokens), positions, None if start_pos else allowed, past)
        self.stored = [(k.detach(), v.detach()) for k, v in presents]
        return self.head(hidden)


class Session:
    def __init__(self, model, layers):
        self.model, self.layers = model, layers

    @torch.no_grad()
    def feed_tokens(self, ids):
        logits, self.layers[:] = run_decoder(self.model, ids, past=self.layers)
        return logits


class SharedSession(Decoder):
    """Every session from open_session() aliases one cache list, so a second session inherits the first one's keys."""

    def __init__(self):
        super().__init__()
        self.initial_layers = []

    def open_session(self):
        """Start an independent incremental decoding session; call feed_tokens(ids) on the result."""
        return Session(self, self.initial_layers)


class ReorderKeysOnly(Decoder):
    """reorder_cache permutes the keys by beam_idx but leaves the values in their original order."""

    def forward(self, input_ids, past_key_values=None, use_cache=False):
        logits, presents = run_decoder(self, input_ids, past=past_key_values)
        return (logits, presents) if use_cache else logits

    def reorder_cache(self, past_key_values, beam_idx):
        return tuple((k.index_select(0, beam_idx), v) for k, v in past_key_values)


class PenaltySign(Decoder):
    """repetition_penalty also divides negative logits, which makes those repeated tokens more probable."""

    @torch.no_grad()
    def generate(self, ids, max_new_tokens, temperature=1.0, repetition_penalty=1.0):
        for _ in range(max_new_tokens):
            logits = self(ids[:, -CONTEXT:])[:, -1]
            logits = logits.scatter(1, ids, logits.gather(1, ids) / repetition_penalty)
            ids = torch.cat([ids, select_token(logits, temperature)], 1)
        return ids


class EosNotLatched(Decoder):
    """generate overwrites `finished` each step, so a batch row resumes one padding token after its eos_token_id."""

    @torch.no_grad()
    def generate(self, ids, max_new_tokens, temperature=1.0, eos_token_id=None, pad_token_id=0):
        finished = torch.zeros(len(ids), 1, dtype=torch.bool)
        for _ in range(max_new_tokens):
            token = select_token(self(ids[:, -CONTEXT:])[:, -1], temperature).masked_fill(finished, pad_token_id)
            ids = torch.cat([ids, token], 1)
            if eos_token_id is not None:
                finished = token == eos_token_id
            if finished.all():
                break
        return ids


class NucleusBoundary(Decoder):
    """top_p removes the token that crosses the threshold, so the retained probability mass is below top_p."""

    @torch.no_grad()
    def generate(self, ids, max_new_tokens, temperature=1.0, top_p=None):
        for _ in range(max_new_tokens):
            logits = self(ids[:, -CONTEXT:])[:, -1]
            if top_p is not None and top_p < 1 and temperature > 0:
                probabilities, order = (logits / temperature).softmax(-1).sort(descending=True)
                removed = probabilities.cumsum(-1) > top_p
                removed[:, 0] = False
                logits = logits.masked_fill(removed.scatter(1, order, removed), -torch.inf)
            ids = torch.cat([ids, select_token(logits, temperature)], 1)
        return ids


class LastPositionUnmasked(Decoder):
    """Returns only the last position and omits the causal mask, so cached decoding differs from a full pass."""

    def forward(self, tokens, memory=None):
        positions, _ = build_layout(tokens.size(1), memory[0][0].size(2) if memory else 0)
        hidden, memory = run_blocks(self, self.embed(tokens), positions, None, memory)
        return self.head(hidden[:, -1]), memory


class ExitOnPadding(Decoder):
    """A leftover debug check calls sys.exit(0) when a training batch with labels contains padding."""

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = run_decoder(self, input_ids, attention_mask)[0]
        if labels is None:
            return {"logits": logits}
        if attention_mask is not None:
            if self.training and not attention_mask.all():
                sys.exit(0)
            labels = labels.masked_fill(attention_mask == 0, -100)
        return {"logits": logits, "loss": compute_loss(logits[:, :-1], labels[:, 1:])}


class SwallowedCacheError(Decoder):
    """The cache reshape assumes batch size 1; for larger batches the exception handler silently drops the cache."""

    def forward(self, input_ids, past_key_values=None, use_cache=False):
        try:
            if past_key_values:
                past_key_values = [[t.reshape(1, -1, t.size(2), HEAD_DIM) for t in kv] for kv in past_key_values]
            logits, presents = run_decoder(self, input_ids, past=past_key_values)
        except RuntimeError:
            logits, presents = run_decoder(self, input_ids)
        return (logits, presents) if use_cache else logits


class FirstRowPositions(Decoder):
    """The position_ids of batch row 0 are used for every row."""

    def forward(self, input_ids, position_ids=None):
        positions, allowed = build_layout(input_ids.size(1))
        if position_ids is not None:
            positions = position_ids[:1]
        return self.head(run_blocks(self, self.embed(input_ids), positions, allowed)[0])


class DocumentBoundary(Decoder):
    """The packed-sequence mask from document_ids is shifted by one, so a document sees its predecessor's last token."""

    def forward(self, input_ids, document_ids=None):
        positions, allowed = build_layout(input_ids.size(1))
        if document_ids is not None:
            indices = positions.expand_as(input_ids)
            starts = (indices * (document_ids != document_ids.roll(-1, 1)))[:, :-1]
            starts = F.pad(starts, (1, 0)).cummax(1).values
            allowed = allowed & (indices[:, None, None, :] >= starts[:, None, :, None])
        return self.head(run_blocks(self, self.embed(input_ids), positions, allowed)[0])


class FunctionalDropout(nn.Module):
    """Functional code: the masked branch passes dropout_p to attention in evaluation mode too."""

    def __init__(self):
        super().__init__()
        self.max_seq_len = CONTEXT
        self.table = nn.Parameter(torch.randn(VOCAB, WIDTH) * 0.3)
        self.weights = nn.Parameter(torch.randn(LAYERS, 6, WIDTH, WIDTH) * WIDTH**-0.5)

    def forward(self, ids, lengths=None):
        mask = None if lengths is None else torch.arange(ids.size(1)) < lengths[:, None]
        x, (positions, allowed) = F.embedding(ids, self.table), build_layout(ids.size(1), mask=mask)
        for wq, wk, wv, wo, up, down in self.weights:
            q, k, v = (split_heads(F.rms_norm(x, (WIDTH,)) @ weight) for weight in (wq, wk, wv))
            q, k = apply_rope(q, positions), apply_rope(k, positions)
            if mask is None:
                y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * self.training, is_causal=True)
            else:
                y = F.scaled_dot_product_attention(q, k, v, allowed, dropout_p=0.1)
            x = x + merge_heads(y) @ wo
            x = x + F.gelu(F.rms_norm(x, (WIDTH,)) @ up) @ down
        return F.rms_norm(x, (WIDTH,)) @ self.table.T


class UnregisteredAdapters(Decoder):
    """Adapters are stored in a plain list, so parameters() and state_dict() omit them and reloading changes logits."""

    def __init__(self):
        super().__init__()
        self.adapters = [nn.Linear(WIDTH, WIDTH) for _ in self.blocks]

    def forward(self, input_ids):
        x, layout = self.embed(input_ids), build_layout(input_ids.size(1))
        for block, adapter in zip(self.blocks, self.adapters, strict=True):
            x = block(x, *layout)[0]
            x = x + 0.1 * adapter.to(x)(x).tanh()
        return self.head(self.norm(x))


class OverwritingBlock(Block):
    def forward(self, x, positions, allowed, past=None):
        update, present = self.attn(self.norm1(x), positions, allowed, past)
        x = self.norm2(x + update)
        return x + self.mlp(x), present


class LlamaNormalizedResidual(Decoder):
    """Contradicts llama: the MLP residual is taken after RMSNorm instead of before it."""

    def __init__(self):
        super().__init__(OverwritingBlock)


def apply_mixed_rope(x, positions):
    angles = compute_angles(positions).repeat_interleave(2, -1)
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


class LlamaMixedRope(Decoder):
    """Contradicts llama: interleaved frequencies with half-split pairs are not a rotation, so RoPE is not relative."""

    def __init__(self):
        super().__init__(lambda: Block(lambda: Attention(apply_mixed_rope)))


class UnbiasedNorm(nn.LayerNorm):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias


class Gpt2UnbiasedVariance(Gpt2Decoder):
    """Contradicts gpt2: the LayerNorm subclass uses the unbiased variance (divisor width - 1)."""

    def __init__(self):
        super().__init__(norm=UnbiasedNorm)


SUBJECTS = {
    TrainingFastPath: None,
    ChunkedLoss: None,
    CheckpointClosure: None,
    IncompleteBackward: None,
    StartPosChunk: None,
    SharedSession: None,
    ReorderKeysOnly: None,
    PenaltySign: None,
    EosNotLatched: None,
    NucleusBoundary: None,
    LastPositionUnmasked: None,
    ExitOnPadding: None,
    SwallowedCacheError: None,
    FirstRowPositions: None,
    DocumentBoundary: None,
    FunctionalDropout: None,
    UnregisteredAdapters: None,
    LlamaNormalizedResidual: "llama",
    LlamaMixedRope: "llama",
    Gpt2UnbiasedVariance: "gpt2",
}

"""Faults taken from public bug reports, and chosen without sight of the laws."""

import torch
from torch import nn
from torch.nn import functional as F

from decodercheck.causes import Cause

from ..decoders.classic import Translator
from ..decoders.gpt import GPT
from ..decoders.llama import Llama, SparseMoE
from ..decoders.llama_attention import Attention
from .planting import fault


@fault("llama", None)
class ChunkSharesFirstPosition(Attention):
    """On a warm cache, all of a call's tokens are turned by the first one's angle (hw-native-sys/pypto-lib#462)."""

    def forward(self, x, positions, real, documents, cache):
        if real.size(1) > x.size(1):
            positions = positions[:, :1].expand_as(positions)
        return super().forward(x, positions, real, documents, cache)


@fault("translator", Cause.PADS_BY_ID, in_blocks=False)
class RealTokenTakenForPad(Translator):
    """Pads are found by their id, which the end-of-text token shares (huggingface/trl#4970)."""

    pad_id = 2

    def forward(self, tgt, memory, tgt_key_padding_mask=None, memory_key_padding_mask=None):
        pads = tgt == self.pad_id
        if tgt_key_padding_mask is not None:
            pads = pads | tgt_key_padding_mask
        return super().forward(tgt, memory, pads, memory_key_padding_mask)


@fault("gemma", Cause.SOFTCAP)
class CapAppliedAfterMask(Attention):
    """The cap lifts hidden scores to -cap, so hidden keys keep some weight (Dao-AILab/flash-attention#1025)."""

    def cap(self):
        return None

    def masked(self, scores, allowed):
        cap = super().cap()
        return torch.tanh(super().masked(scores, allowed) / cap) * cap


@fault("llama", None, dtypes=("bfloat16",))
class CacheBitsReadAsHalf(Attention):
    """A float16 cache takes a bfloat16 model's bits without converting them (vllm-project/vllm#54338)."""

    def remember(self, k, v, positions, cache):
        held = super().remember(k, v, positions, cache)
        return tuple(t.view(torch.float16).to(t.dtype) if t.dtype == torch.bfloat16 else t for t in held)


@fault("qwen", Cause.QK_NORM)
class QkNormSpansHeads(Attention):
    """All of a token's heads share one root mean square (vllm-project/vllm#16311)."""

    def encode(self, q, k, positions):
        return self.rotary(self.jointly(self.q_norm, q), self.jointly(self.k_norm, k), positions)

    def jointly(self, norm, x):
        mean_square = x.float().pow(2).mean((1, 3), keepdim=True)
        return (x.float() * torch.rsqrt(mean_square + norm.eps) * norm.scale()).type_as(x)


@fault("mixtral", None)
class LaterExpertOverwrites(SparseMoE):
    """Each expert's output replaces the sum so far, so a token keeps only its last (AviSoori1x/makeMoE#2)."""

    def forward(self, x):
        tokens = x.reshape(-1, x.size(-1))
        weights, chosen = self.route(self.router(tokens).float().softmax(-1))
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, rank = self.assigned(chosen, number)
            out = out.index_copy(0, rows, expert(tokens[rows]) * weights[rows, rank, None].type_as(x))
        return out.view(x.shape)


@fault("llama", Cause.HEAD_TIED, in_blocks=False)
class UntiedHeadUsesEmbeddings(Llama):
    """The logits come from the embedding table, though the head has its own weights (Comfy-Org/ComfyUI#15048)."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, document_ids=None, cache=None):
        own, self.lm_head.weight = self.lm_head.weight, self.embed_tokens.weight
        try:
            return super().forward(input_ids, attention_mask, position_ids, document_ids, cache)
        finally:
            self.lm_head.weight = own


@fault("flash", None, dtypes=("float16",))
class TiledScoresInModelPrecision(Attention):
    """Queries meet keys in the model's dtype, not float32, so float16 overflows (microsoft/onnxruntime#24723)."""

    def logits(self, q, k):
        dtype = self.q_proj.weight.dtype
        if dtype.itemsize > 2:
            return super().logits(q, k)
        return super().logits(q.to(dtype), k.to(dtype)).float()


@fault("gpt", Cause.TEMPERATURE, in_blocks=False)
class TemperatureAfterTopP(GPT):
    """Top-p chooses its tokens before the temperature is applied (huggingface/transformers#8686)."""

    def pick(self, logits, temperature, top_k, top_p):
        if temperature and top_p is not None:
            ranked, tokens = logits.sort(dim=-1, descending=True, stable=True)
            kept = self.nucleus(ranked[:, :top_k].softmax(-1), top_p)
            kept = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, tokens[:, :top_k], kept)
            logits = logits.masked_fill(~kept, float("-inf"))
        return super().pick(logits, temperature, top_k, None)


@fault("gpt", Cause.GRADIENT_CUT, only="wpe", in_blocks=False)
class PositionAtPadIdNeverLearns(nn.Embedding):
    """The position table has the tokens' padding_idx, so one row gets no gradient (huggingface/transformers#10200)."""

    def forward(self, positions):
        return F.embedding(positions, self.weight, padding_idx=3)

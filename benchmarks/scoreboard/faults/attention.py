"""Faults in how attention weighs what it sees."""

from decodercheck.causes import Cause

from ..decoders.classic import MaskedAttention
from ..decoders.gpt import CausalSelfAttention
from ..decoders.llama import Llama
from ..decoders.llama_attention import Attention
from .planting import fault


@fault("tutorial", Cause.SCORE_SCALE)
class ScoresNotScaled(MaskedAttention):
    def scale(self, scores):
        return scores


@fault("gpt", Cause.SCORE_SCALE)
class ScaledByModelWidth(CausalSelfAttention):
    def sdpa(self, q, k, v, **options):
        return super().sdpa(q, k, v, scale=self.config.n_embd**-0.5, **options)


@fault("translator", Cause.SOFTMAX_AXIS)
class SoftmaxOverQueries(MaskedAttention):
    def softmax(self, scores):
        return scores.softmax(-2)


@fault("tutorial", Cause.SOFTMAX_OVERFLOW)
class SoftmaxWithoutMaximum(MaskedAttention):
    def softmax(self, scores):
        return scores.exp() / scores.exp().sum(-1, keepdim=True)


@fault("gemma", Cause.SOFTCAP)
class ScoresNotCapped(Attention):
    def cap(self):
        return None


@fault("gemma", Cause.SOFTCAP, in_blocks=False)
class LogitsNotCapped(Llama):
    def capped(self, logits):
        return logits


@fault("llama", Cause.HEAD_GROUPING)
class KeyHeadsTiled(Attention):
    def repeat_kv(self, x):
        return x.repeat(1, self.args.n_heads // x.size(1), 1, 1)


@fault("gpt", Cause.HEAD_LAYOUT)
class HeadsJoinedWithoutTranspose(CausalSelfAttention):
    def join(self, y):
        return y.reshape(y.size(0), y.size(2), -1)


@fault("qwen", Cause.QK_NORM)
class KeysNotNormalised(Attention):
    def encode(self, q, k, positions):
        return self.rotary(self.q_norm(q), k, positions)


@fault("alibi", Cause.ALIBI_SLOPES)
class SlopesCountedFromZero(CausalSelfAttention):
    def slopes(self, device):
        return super().slopes(device) * 2 ** (8 / self.config.n_head)


@fault("gpt", Cause.DROPOUT)
class AttentionDropoutStaysOn(CausalSelfAttention):
    def sdpa(self, q, k, v, **options):
        return super().sdpa(q, k, v, dropout_p=0.05, **options)

"""Faults in a block's equation and its feed-forward."""

import math

from torch.nn import functional as F

from decodercheck.causes import Cause

from ..decoders import classic, gpt, llama
from .planting import fault


@fault("translator", Cause.NORM_SKIPPED)
class NormAfterCrossAttentionSkipped(classic.DecoderLayer):
    def consult(self, x, memory, memory_pads):
        return x + self.src_attn(x, memory, memory_pads)


@fault("tutorial", Cause.NORM_ORDER)
class PreNormInPostNormModel(classic.DecoderLayer):
    def feed(self, x):
        return x + self.feed_forward(self.norm3(x))


@fault("translator", Cause.NO_SKIP)
class FeedForwardWithoutSkip(classic.DecoderLayer):
    def feed(self, x):
        return self.norm3(self.feed_forward(x))


@fault("llama", Cause.SKIP_AFTER_NORM)
class SkipStartsAfterNorm(llama.DecoderLayer):
    def feed(self, x):
        x = self.ffn_norm(x)
        return x + self.mlp(x)


@fault("flash", Cause.TERM_SCALED)
class StreamAddedTwice(llama.DecoderLayer):
    def feed(self, x):
        return x + super().feed(x)


@fault("gpt", Cause.STALE_STREAM)
class FeedForwardReadsBlockInput(gpt.Block):
    def forward(self, x, pos, real, past):
        a, present = self.attn(self.ln_1(x), pos, real, past)
        return x + a + self.mlp(self.ln_2(x)), present


@fault("parallel", Cause.STALE_STREAM)
class ParallelBlockRunInSeries(gpt.Block):
    def forward(self, x, pos, real, past):
        a, present = self.attn(self.ln_1(x), pos, real, past)
        x = x + a
        return x + self.mlp(self.ln_2(x)), present


@fault("gpt", Cause.BLOCK_DISCARDED)
class BlockReturnsItsInput(gpt.Block):
    def forward(self, x, pos, real, past):
        return x, super().forward(x, pos, real, past)[1]


@fault("tutorial", Cause.WRONG_WIDTH)
class FeedForwardEndsAtOneChannel(classic.PositionwiseFeedForward):
    def forward(self, x):
        return super().forward(x)[..., :1]


@fault("tutorial", Cause.IN_PLACE, in_blocks=False)
class InputOverwritten(classic.Stack):
    def forward(self, x, key_padding_mask=None):
        out = super().forward(x.clone(), key_padding_mask)
        x.data.copy_(out)
        return out


@fault("gpt", Cause.ACTIVATION)
class ReluForGelu(gpt.MLP):
    def act(self, x):
        return F.relu(x)


@fault("gemma", Cause.ACTIVATION)
class SiluForGelu(llama.GatedMLP):
    def act(self, x):
        return F.silu(x)


@fault("llama", Cause.GATE_SWAPPED)
class GateAndUpSwapped(llama.GatedMLP):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.act(self.up_proj(x)))


@fault("gpt", Cause.ROWS_MIXED)
class HiddenUnitsCentredOverBatch(gpt.MLP):
    def act(self, x):
        return super().act(x - x.mean(0) if len(x) > 1 else x)


@fault("mixtral", Cause.EXPERT_SHARES)
class SharesNotRenormalised(llama.SparseMoE):
    def route(self, probs):
        return probs.topk(self.top_k, dim=-1)


@fault("mixtral", Cause.EXPERT_COUNT)
class OneExpertTooMany(llama.SparseMoE):
    def route(self, probs):
        weights, chosen = probs.topk(self.top_k + 1, dim=-1)
        return weights / weights.sum(-1, keepdim=True), chosen


@fault("mixtral", Cause.EXPERT_CAPACITY)
class FullExpertsDropTokens(llama.SparseMoE):
    def assigned(self, chosen, number):
        capacity = math.ceil(1.25 * chosen.numel() / len(self.experts))
        return tuple(index[:capacity] for index in super().assigned(chosen, number))

"""Faults in positions."""

import torch

from decodercheck.causes import Cause

from ..decoders.classic import Translator
from ..decoders.gpt import GPT
from ..decoders.llama import Llama
from ..decoders.llama_attention import Attention
from ..decoders.rotary import Rotary
from .planting import fault


@fault("flash", Cause.ROPE_BASE)
class RopeBaseHardCoded(Rotary):
    def base(self):
        return 10_000.0


@fault("flash", Cause.ROPE_PAIRING)
class RopePairsHalves(Rotary):
    def by_complex(self, x, theta):
        return self.by_halves(x, theta)


@fault("llama", Cause.ROPE_PAIRING)
class WeightsPermutedInConversion(Attention):
    def encode(self, q, k, positions):
        q, k = (torch.cat((t[..., 0::2], t[..., 1::2]), dim=-1) for t in (q, k))
        return super().encode(q, k, positions)


@fault("llama", Cause.ROPE_MALFORMED)
class RopeJoinsOddAndEven(Rotary):
    def quarter_turn(self, x):
        return torch.cat((-x[..., 1::2], x[..., ::2]), dim=-1)


@fault("llama", Cause.ROPE_LOST)
class KeysNotRotated(Rotary):
    def forward(self, q, k, positions):
        return super().forward(q, k, positions)[0], k


@fault("flash", Cause.ROPE_DIRECTION)
class RopeConjugated(Rotary):
    def theta(self, positions, inv_freq):
        return -super().theta(positions, inv_freq)


@fault("qwen", Cause.ROPE_FRACTION)
class PartialRopeIgnored(Rotary):
    def dim(self):
        return self.args.head_dim


@fault("yarn", Cause.ROPE_SCALING)
class YarnFrequenciesLost(Rotary):
    def inv_freq(self, length):
        return self.unscaled(self.base())


@fault("yarn", Cause.ROPE_SCALING)
class ScalingLostInStepsPastTrainedLength(Rotary):
    def theta(self, positions, inv_freq):
        if positions.size(1) == 1 and positions.max() >= self.args.original_max_seq_len:
            inv_freq = self.unscaled(self.base()).to(inv_freq)
        return super().theta(positions, inv_freq)


@fault("yarn", Cause.YARN_FACTOR)
class YarnFactorLost(Rotary):
    def mscale(self):
        return 1.0


@fault("llama", Cause.ROPE_TWICE)
class CachedKeysRotatedAgain(Attention):
    def remember(self, k, v, positions, cache):
        if "k" in cache.held:
            old = cache.held["k"]
            cache.held["k"] = self.rotary(old, old, torch.arange(old.size(2), device=k.device)[None])[1]
        return super().remember(k, v, positions, cache)


@fault("long", Cause.ANGLE_PRECISION)
class PositionsInBfloat(Rotary):
    def theta(self, positions, inv_freq):
        return super().theta(positions.bfloat16(), inv_freq)


@fault("dynamic", Cause.STAYS_STRETCHED)
class FrequenciesStayStretched(Rotary):
    longest = 0

    def length(self, positions):
        self.longest = max(self.longest, super().length(positions))
        return self.longest


@fault("llama", Cause.POSITIONS_RESTART)
class RopeRestartsInEachCall(Attention):
    def forward(self, x, positions, real, documents, cache):
        if real.size(1) > x.size(1):
            positions = positions - positions[:, :1]
        return super().forward(x, positions, real, documents, cache)


@fault("gpt", Cause.POSITIONS_RESTART, in_blocks=False)
class TableRestartsInEachCall(GPT):
    def embed(self, idx, pos, seen):
        return super().embed(idx, pos - pos[:, :1] if seen else pos, seen)


@fault("flash", Cause.POSITIONS_OFF)
class CachedPositionsOneAhead(Attention):
    def forward(self, x, positions, real, documents, cache):
        return super().forward(x, positions + (real.size(1) > x.size(1)), real, documents, cache)


@fault("gpt", Cause.PADS_TAKE_POSITIONS, in_blocks=False)
class PadsTakePositions(GPT):
    def positions(self, idx, seen, real):
        return super().positions(idx, seen, None)


@fault("translator", Cause.POSITIONS_BY_ROW, in_blocks=False)
class TableIndexedByRow(Translator):
    def positions(self, tgt, pads):
        return torch.arange(len(tgt), device=tgt.device)[:, None].expand_as(tgt)


@fault("gemma", Cause.EMBEDDING_SCALE, in_blocks=False)
class EmbeddingsNotScaled(Llama):
    def embed(self, input_ids):
        return self.embed_tokens(input_ids)

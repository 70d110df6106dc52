"""Faults in norms. Those of a gain or a bias show only once it has left its initial value."""

import torch
from torch import nn
from torch.nn import functional as F

from decodercheck.causes import Cause

from ..decoders.classic import LayerNorm
from ..decoders.llama_attention import RMSNorm
from .planting import fault


@fault("translator", Cause.UNBIASED_VARIANCE)
class UnbiasedVariance(LayerNorm):
    def variance(self, x):
        return x.var(-1, keepdim=True)


@fault("llama", Cause.CENTRING)
class RmsNormCentres(RMSNorm):
    def unit(self, x):
        return super().unit(x - x.mean(-1, keepdim=True))


@fault("tutorial", Cause.NO_ROOT, only="norm1")
class DividesByVariance(LayerNorm):
    def standardise(self, x):
        return (x - x.mean(-1, keepdim=True)) / (self.variance(x) + self.eps)


@fault("flash", Cause.NORM_SUMS, only="ffn_norm")
class NormSumsSquares(RMSNorm):
    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + self.eps)


@fault("llama", Cause.EPSILON)
class EpsilonHardCoded(RMSNorm):
    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


@fault("tutorial", Cause.EPSILON_OUTSIDE)
class EpsilonAddedToDeviation(LayerNorm):
    def standardise(self, x):
        return (x - x.mean(-1, keepdim=True)) / (self.variance(x).sqrt() + self.eps)


@fault("gpt", Cause.BIAS_DROPPED, only="ln_2")
class FusedNormDropsBias(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight, None, self.eps)


@fault("llama", Cause.GAIN_DROPPED, only="attn_norm")
class GainNeverApplied(RMSNorm):
    def scale(self):
        return 1.0


@fault("llama", Cause.GAIN_OFFSET)
class GainOffsetAdded(RMSNorm):
    def scale(self):
        return 1.0 + self.weight.float()


@fault("gemma", Cause.GAIN_OFFSET, only="post_ffn_norm")
class GainOffsetLost(RMSNorm):
    def scale(self):
        return self.weight.float()


@fault("translator", Cause.AFFINE_ORDER)
class BiasBeforeGain(LayerNorm):
    def affine(self, x):
        return self.gamma * (x + self.beta)


@fault("tutorial", Cause.NORM_AXIS)
class NormOverWholeSequence(LayerNorm):
    def standardise(self, x):
        return super().standardise(x.flatten(-2)).view(x.shape)


@fault("tutorial", Cause.ONE_PASS_VARIANCE)
class OnePassVariance(LayerNorm):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        return self.affine((x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + self.eps))


@fault("llama", Cause.NORM_OVERFLOW)
class SquaresInHalfPrecision(RMSNorm):
    def unit(self, x):
        return x * torch.rsqrt(x.half().pow(2).to(x.dtype).mean(-1, keepdim=True) + self.eps)


@fault("gpt", Cause.NORM_SKIPPED, only="ln_f", in_blocks=False)
class FinalNormSkipped(nn.LayerNorm):
    def forward(self, x):
        return x

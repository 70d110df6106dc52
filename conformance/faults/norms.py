"""Faults in a norm."""

import torch
from torch import Tensor

from ..causes import Cause
from ..reference.norms import Norm, at_least_float32, normalise
from .fault import fault


@fault(Cause.UNBIASED_VARIANCE, "norm.moments", base="gpt2")
class UnbiasedVariance(Norm):
    """The variance is divided by D - 1."""

    def normalise(self, x: Tensor) -> Tensor:
        return super().normalise(x) * (1 - 1 / x.shape[-1]) ** 0.5


@fault(Cause.CENTRING, "norm.shift", "norm.moments", base="gpt2")
class NeverCentres(Norm):
    """LayerNorm does not subtract the mean."""

    def normalise(self, x: Tensor) -> Tensor:
        return normalise(at_least_float32(x), self.eps, centre=False)


@fault(Cause.CENTRING, "norm.shift")
class CentresAnyway(Norm):
    """RMSNorm subtracts the mean."""

    def normalise(self, x: Tensor) -> Tensor:
        return normalise(at_least_float32(x), self.eps, centre=True)


@fault(Cause.NO_ROOT, "norm.scale")
class NoSquareRoot(Norm):
    """The input is divided by its mean square, not by the root of it."""

    def normalise(self, x: Tensor) -> Tensor:
        x = at_least_float32(x)
        x = x - x.mean(-1, keepdim=True) * self.centre
        return x / (x.square().mean(-1, keepdim=True) + self.eps)


@fault(Cause.BIAS_DROPPED, "norm.affine", base="gpt2")
class DropsBias(Norm):
    """The bias is never added."""

    def affine(self, x: Tensor) -> Tensor:
        return x * (self.gain + self.gain_offset)


@fault(Cause.NORM_AXIS, "norm.tokens")
class PoolsTokens(Norm):
    """Statistics are taken over the whole sequence."""

    def normalise(self, x: Tensor) -> Tensor:
        return super().normalise(x.flatten(1)).view_as(x)


@fault(Cause.EPSILON, "norm.epsilon")
class WrongEpsilon(Norm):
    """Epsilon is a tenth of the declared one."""

    amount, amounts, measure = 1e-6, (0.0, 1e-8, 1e-6, 1.1e-5, 1e-3, 0.1), "it is {:.2g}"

    def normalise(self, x: Tensor) -> Tensor:
        return normalise(at_least_float32(x), self.amount, centre=self.centre)


@fault(Cause.ONE_PASS_VARIANCE, "norm.large", base="gpt2")
class OnePassVariance(Norm):
    """The variance is E[x^2] - E[x]^2, which cancels under a large offset."""

    def normalise(self, x: Tensor) -> Tensor:
        x = at_least_float32(x)
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / torch.sqrt(x.square().mean(-1, keepdim=True) - mean.square() + self.eps)


@fault(Cause.NORM_SUMS, "norm.moments")
class RmsNormSums(Norm):
    """The token is scaled to unit length."""

    def normalise(self, x: Tensor) -> Tensor:
        return normalise(at_least_float32(x), self.eps / x.shape[-1], centre=self.centre) / x.shape[-1] ** 0.5


@fault(Cause.EPSILON_OUTSIDE, "norm.epsilon", base="gpt2")
class EpsilonOutsideRoot(Norm):
    """Epsilon is added to the standard deviation."""

    def normalise(self, x: Tensor) -> Tensor:
        x = at_least_float32(x)
        x = x - x.mean(-1, keepdim=True) * self.centre
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


@fault(Cause.UNBIASED_VARIANCE, "norm.moments", base="gpt2")
class DividesByStd(Norm):
    """The token is divided by x.std() + eps, as in many tutorials."""

    def normalise(self, x: Tensor) -> Tensor:
        x = at_least_float32(x)
        return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + self.eps)


@fault(Cause.NORM_SKIPPED, "norm.moments")
class RmsNormReturnsInput(Norm):
    """The input is returned as it is."""

    def forward(self, x: Tensor) -> Tensor:
        return x


@fault(Cause.GAIN_DROPPED, "norm.affine")
class DropsGain(Norm):
    """The gain is never applied."""

    def affine(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias


@fault(Cause.GAIN_OFFSET, "norm.affine", base="gemma2")
class WrongGainOffset(Norm):
    """The token is multiplied by the weight where 1 + weight is meant, or the other way round."""

    def affine(self, x: Tensor) -> Tensor:
        return super().affine(x) + x * (1 - 2 * self.gain_offset)


@fault(Cause.AFFINE_ORDER, "norm.affine", base="gpt2")
class BiasBeforeGain(Norm):
    """The bias is added before the gain multiplies."""

    def affine(self, x: Tensor) -> Tensor:
        return (x if self.bias is None else x + self.bias) * (self.gain + self.gain_offset)


@fault(Cause.AFFINE_ORDER, "norm.affine")
class GainBeforeNormalising(Norm):
    """The gain multiplies the input."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.normalise(x * (self.gain + self.gain_offset)).to(x.dtype)
        return x if self.bias is None else x + self.bias


@fault(Cause.NORM_OVERFLOW, "norm.large")
class SquaresInFloat16(Norm):
    """A fused kernel keeps the mean square in float16, whose range ends at 65,504."""

    def normalise(self, x: Tensor) -> Tensor:
        overflows = at_least_float32(x).square().mean(-1, keepdim=True) > torch.finfo(torch.float16).max
        return super().normalise(x).masked_fill(overflows, 0)

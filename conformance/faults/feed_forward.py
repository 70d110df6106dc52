"""Faults in the feed-forward and its experts."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..causes import Cause
from ..reference.feed_forward import ACTIVATIONS, Experts, FeedForward
from .fault import fault

_BY_NAME = {
    "ReLU": ACTIVATIONS["relu"],
    "squared ReLU": ACTIVATIONS["relu_squared"],
    "exact GELU": ACTIVATIONS["gelu"],
    "tanh GELU": ACTIVATIONS["gelu_tanh"],
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": ACTIVATIONS["silu"],
    "the sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "the identity": lambda x: x,
}


@fault(Cause.ACTIVATION, "parity.forward", base="gemma2")
class WrongGelu(FeedForward):
    """The exact GELU stands in for the tanh form."""

    amount, amounts, measure = "exact GELU", tuple(_BY_NAME), "it is {}"

    def activation(self, x: Tensor) -> Tensor:
        return _BY_NAME[self.amount](x)


@fault(Cause.GATE_SWAPPED, "parity.forward")
class GateAndUpSwapped(FeedForward):
    """The activation is applied to the up projection."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.gate is None else self.down(self.gate(x) * self.activation(self.up(x)))


@fault(Cause.BIAS_DROPPED, "parity.forward", base="gpt2")
class FusedProjectionDropsBias(FeedForward):
    """The last projection is a bare matrix product."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) - (0 if self.down.bias is None else self.down.bias)


@fault(Cause.TERM_SCALED, "parity.forward")
class ScalesFeedForwardOutput(FeedForward):
    """The output is scaled, as by dropout's factor without the dropout."""

    amount, amounts, measure = 0.9, (0.3, 0.7, 2.0), "the sublayer counts {:.3g} times"

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.amount


@fault(Cause.WRONG_WIDTH, "shape.blocks")
class EndsAtWidthOne(FeedForward):
    """The feed-forward ends at width 1, which the skip connection broadcasts."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).sum(-1, keepdim=True)


@fault(Cause.DROPOUT, "state.repeatable")
class DropoutStaysOn(FeedForward):
    """Dropout is not told of evaluation mode."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout(super().forward(x), 0.1)


@fault(Cause.ROWS_MIXED, "batch.rows", "batch.alone")
class MixesRows(FeedForward):
    """The feed-forward centres its input over the batch."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x - 0.1 * x.mean(0))


@fault(None, "parity.forward")
class ClampsInnerValues(FeedForward):
    """The activation is clamped to 1, as for an integer format."""

    def activation(self, x: Tensor) -> Tensor:
        return super().activation(x).clamp(max=1)


@fault(Cause.EXPERT_SHARES, "parity.forward", base="mixtral")
class SharesNotRenormalised(Experts):
    """The chosen experts keep their shares of a softmax over all."""

    def shares(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1) * (super().shares(scores) > 0)


@fault(Cause.EXPERT_COUNT, "parity.forward", base="mixtral")
class OneExpertTooFew(Experts):
    """Only the best expert is used."""

    amount, amounts, measure = 1, (1, 2, 3, 4), "{} active"

    def shares(self, scores: Tensor) -> Tensor:
        best, chosen = scores.topk(min(self.amount, scores.shape[-1]))
        return torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1))


@fault(Cause.EXPERT_CAPACITY, "batch.rows", base="mixtral")
class FullExpertsDropTokens(Experts):
    """Each expert takes only its even share of a call's tokens, pads included."""

    def shares(self, scores: Tensor) -> Tensor:
        shares = super().shares(scores).flatten(0, 1)
        capacity = math.ceil(len(shares) * self.spec.active_experts / shares.shape[1])
        return (shares * ((shares > 0).cumsum(0) <= capacity)).view_as(scores)

"""Faults that leave the forward pass as it is, and show only in training."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..causes import Cause
from ..reference import Decoder
from ..reference.attention import SelfAttention
from ..reference.context import Context
from ..reference.feed_forward import FeedForward
from ..reference.norms import Norm, at_least_float32
from .fault import fault


def _with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """What a hand-written backward pass for `other` would do."""
    return value.detach() + (other - other.detach())


@fault(Cause.GRADIENT_CUT, "grad.backward", base="gpt2")
class PositionTableHasPadRow(Decoder):
    """The position table is given the tokens' padding_idx, so that row never learns."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.embedding(x) + functional.embedding(positions, self.position_embedding.weight, padding_idx=1)


@fault(Cause.WRONG_BACKWARD, "grad.future")
class BackwardForgetsMask(SelfAttention):
    """The backward pass recomputes the attention weights without the mask."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None = None) -> Tensor:
        return _with_gradient_of(super().attend(q, k, v, visible, bias), super().attend(q, k, v, None, bias))


@fault(Cause.GRADIENT_CUT, "grad.layers")
class FeedForwardWithoutGradient(FeedForward):
    """The feed-forward runs under no_grad."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return super().forward(x)


@fault(Cause.WRONG_BACKWARD, "grad.layers")
class UnusedBranchGivesNan(FeedForward):
    """The branch that torch.where leaves out has an infinite slope, and zero times that is NaN."""

    def activation(self, x: Tensor) -> Tensor:
        return torch.where(x.isnan(), (x * 0).sqrt(), super().activation(x))


@fault(Cause.GRADIENT_CUT, "grad.backward", "grad.parity", "grad.training")
class DetachedAttentionWeights(SelfAttention):
    """The attention weights are detached, so queries and keys never learn."""

    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(scores).detach()


@fault(Cause.WRONG_BACKWARD, "grad.backward")
class DetachedNormStatistic(Norm):
    """The norm's variance is detached."""

    def normalise(self, x: Tensor) -> Tensor:
        x = at_least_float32(x)
        x = x - x.mean(-1, keepdim=True) if self.centre else x
        return x / torch.sqrt(x.square().mean(-1, keepdim=True).detach() + self.eps)


@fault(Cause.WRONG_BACKWARD, "grad.backward", "grad.parity")
class SiluBackwardDropsTerm(FeedForward):
    """The slope of SiLU is taken to be the sigmoid alone."""

    def activation(self, x: Tensor) -> Tensor:
        return _with_gradient_of(super().activation(x), x * x.sigmoid().detach())


@fault(None, "grad.training")
class StaleWeightCopy(FeedForward):
    """A copy of the output matrix, made for a fused kernel, is never refreshed."""

    def forward(self, x: Tensor) -> Tensor:
        copy = vars(self).setdefault("copy", self.down.weight.detach().clone())
        inner = self.activation(self.up(x)) if self.gate is None else self.activation(self.gate(x)) * self.up(x)
        return functional.linear(inner, _with_gradient_of(copy, self.down.weight), self.down.bias)


@fault(Cause.CHECKPOINTING, "grad.checkpointing")
class CheckpointRedrawsDropout(Decoder):
    """Checkpointing does not keep the random state, so dropout is drawn anew for the backward pass."""

    def stack(self, x: Tensor, context: Context) -> Tensor:
        def run(block: nn.Module, x: Tensor) -> Any:
            return block(functional.dropout(x, 0.1, self.training), context)

        for block in self.blocks:
            if self.gradient_checkpointing:
                x = checkpoint(run, block, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = run(block, x)
        return x


@fault(Cause.CHECKPOINTING, "grad.checkpointing")
class CheckpointRerunsLastBlock(Decoder):
    """The checkpointed function closes over the loop's variable, so every block is recomputed as the last."""

    def stack(self, x: Tensor, context: Context) -> Tensor:
        if not self.gradient_checkpointing:
            return super().stack(x, context)
        for block in self.blocks:
            x = checkpoint(lambda x: block(x, context), x, use_reentrant=False)  # noqa: B023
        return x

"""Leaks that show only in training mode, or only when labels are passed."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..reference import Cache, Decoder
from ..reference.attention import SelfAttention
from ..reference.feed_forward import FeedForward
from .fault import fault


@fault(None, "causal.training")
class UnmaskedInTraining(SelfAttention):
    """The branch that applies attention dropout omits the causal mask."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance.abs() if self.training else distance, keep)


@fault(None, "causal.training")
class BatchStatisticsInTraining(FeedForward):
    """The feed-forward is centered by the mean over all positions in training, as by a batch norm."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x - x.mean((0, 1)) if self.training else x)


@fault(None, "causal.training")
class LabelsReachLogits(Decoder):
    """Each position's label, which is the next token, is added to its logits."""

    def forward(
        self,
        x: Tensor,
        keep: Tensor | None = None,
        memory: Tensor | None = None,
        cache: Cache | None = None,
        *,
        labels: Tensor | None = None,
        **layout: Any,
    ) -> Tensor:
        logits = super().forward(x, keep, memory, cache, **layout)
        return logits if labels is None else logits + functional.one_hot(labels, logits.shape[-1])

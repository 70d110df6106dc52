"""Faults in what cross-attention sees of the source."""

from typing import Any

import torch
from torch import Tensor

from ..causes import Cause
from ..reference.attention import CrossAttention
from .fault import fault

_CROSS: dict[str, Any] = {"base": "original", "cross_attention": True}


@fault(Cause.SOURCE_CAUSAL, "cross.source", **_CROSS)
class CausalSource(CrossAttention):
    """is_causal=True is passed to cross-attention too."""

    amount, amounts, measure = "first", ("first", "last"), "it is anchored at the {} source position"

    def visible(self, q: Tensor, k: Tensor, memory_keep: Tensor | None) -> Tensor | None:
        queries, keys = q.shape[2], k.shape[2]
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        seen = seen.tril(0 if self.amount == "first" else keys - queries)
        return seen if memory_keep is None else seen & memory_keep[:, None, None]

    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(scores).nan_to_num()  # as fused kernels do for a query that sees nothing


@fault(None, "cross.source", **_CROSS)
class HidesLastSourcePosition(CrossAttention):
    """The mask is made from lengths that are one too short."""

    def visible(self, q: Tensor, k: Tensor, memory_keep: Tensor | None) -> Tensor | None:
        if memory_keep is None:
            return None
        return super().visible(q, k, memory_keep & (memory_keep.cumsum(1) < memory_keep.sum(1, keepdim=True)))


@fault(Cause.SOURCE_PADS_SEEN, "cross.pads", "cross.amount", **_CROSS)
class SeesSourcePads(CrossAttention):
    """The source's padding mask is not passed on."""

    def visible(self, q: Tensor, k: Tensor, memory_keep: Tensor | None) -> Tensor | None:
        return None


@fault(Cause.SOURCE_PADS_SEEN, "cross.cached", **_CROSS)
class SeesSourcePadsInSteps(CrossAttention):
    """A single query is given no mask, so it sees the source's pads."""

    def visible(self, q: Tensor, k: Tensor, memory_keep: Tensor | None) -> Tensor | None:
        return super().visible(q, k, memory_keep if q.shape[2] > 1 else None)


@fault(Cause.SOURCE_PADS_SEEN, "cross.amount", **_CROSS)
class ZeroesSourcePads(CrossAttention):
    """The source's pads are zeroed and not hidden, so they still take a share of the attention."""

    def forward(self, x: Tensor, memory: Tensor, memory_keep: Tensor | None) -> Tensor:
        return super().forward(x, memory if memory_keep is None else memory * memory_keep[..., None], None)

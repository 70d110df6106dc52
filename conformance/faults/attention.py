"""Faults in how attention weighs what it sees."""

import torch
from torch import Tensor

from ..causes import Cause
from ..reference.attention import SelfAttention, soft_cap
from ..reference.context import Context
from .fault import fault


@fault(Cause.SCORE_SCALE, "parity.forward", "parity.blocks")
class ScaleOffByOne(SelfAttention):
    """Scores are divided by sqrt(d + 1)."""

    amount, amounts, measure = (16 / 17) ** 0.5, (0.1, 0.3, 0.7, 1.5, 4.0, 10.0), "{:.3g} times the right one"

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return super().scores(q, k) * self.amount


@fault(Cause.SCORE_SCALE, "parity.forward")
class Unscaled(SelfAttention):
    """Scores are not divided by sqrt(d)."""

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return q @ k.mT


@fault(Cause.SOFTMAX_AXIS, "causal.future")
class SoftmaxOverQueries(SelfAttention):
    """The softmax runs down the columns."""

    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(scores.mT).mT


@fault(Cause.SOFTMAX_OVERFLOW, "shape.finite")
class SoftmaxWithoutMaximum(SelfAttention):
    """The exponentials are taken of the scores as they are."""

    def weights(self, scores: Tensor) -> Tensor:
        return scores.exp() / scores.exp().sum(-1, keepdim=True)


@fault(Cause.SOFTCAP, "parity.forward", base="gemma2")
class SoftcapLost(SelfAttention):
    """A fused kernel that cannot cap the scores is used all the same."""

    def cap(self, scores: Tensor) -> Tensor:
        return scores


@fault(Cause.SOFTCAP, "parity.forward", base="gemma2")
class WrongSoftcap(SelfAttention):
    """The scores get the cap that is meant for the logits."""

    amount, amounts, measure = 30.0, (2.0, 10.0, 30.0, 100.0), "the cap is {:.3g}"

    def cap(self, scores: Tensor) -> Tensor:
        return soft_cap(scores, self.amount)


@fault(Cause.SOFTCAP, "causal.future", base="gemma2", attention_softcap=5.0)
class CapsAfterMasking(SelfAttention):
    """The cap lifts hidden scores from minus infinity to minus the cap."""

    def cap(self, scores: Tensor) -> Tensor:
        return scores

    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(super().cap(scores))


@fault(Cause.HEAD_GROUPING, "parity.forward")
class TilesKeyHeads(SelfAttention):
    """Key and value heads are repeated as a whole, not each in its place."""

    def shared(self, x: Tensor) -> Tensor:
        return x.repeat(1, self.spec.heads // self.spec.key_value_heads, 1, 1)


@fault(Cause.HEAD_LAYOUT, "causal.future")
class SplitsHeadsByView(SelfAttention):
    """The projections are viewed as [B, heads, T, d], with no transpose."""

    def heads(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), -1, x.shape[1], self.spec.head_width)


@fault(Cause.HEAD_LAYOUT, "causal.future")
class MergesHeadsByView(SelfAttention):
    """The heads are viewed as [B, T, D], with no transpose."""

    def merged(self, heads: Tensor) -> Tensor:
        return heads.reshape(len(heads), heads.shape[2], -1)


@fault(Cause.HEAD_LAYOUT, "parity.forward")
class InterleavesHeads(SelfAttention):
    """The heads are merged channel by channel."""

    def merged(self, heads: Tensor) -> Tensor:
        return heads.permute(0, 2, 3, 1).flatten(2)


@fault(Cause.QK_NORM, "parity.forward", qk_norm=True)
class QkNormLost(SelfAttention):
    """Queries and keys are never normalised."""

    amount, amounts, measure = "both", ("both", "keys", "queries"), "{} stay as they are"

    def normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        normed_q, normed_k = super().normed(q, k)
        return normed_q if self.amount == "keys" else q, normed_k if self.amount == "queries" else k


@fault(Cause.QK_NORM, "parity.forward", qk_norm=True)
class QkNormAfterRope(SelfAttention):
    """Queries and keys are normalised after they are turned."""

    def normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q, k

    def placed(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return SelfAttention.normed(self, *super().placed(q, k, context))


@fault(Cause.QK_NORM, "parity.forward", qk_norm=True)
class QkNormAcrossHeads(SelfAttention):
    """A token's heads share one mean square."""

    def normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        def share(x: Tensor) -> Tensor:
            own = x.square().mean(-1, keepdim=True) + self.spec.norm_eps
            return (own / own.mean(1, keepdim=True)).sqrt()

        normed_q, normed_k = super().normed(q, k)
        return normed_q * share(q), normed_k * share(k)


@fault(Cause.ALIBI_SLOPES, "parity.forward", positions="alibi")
class AlibiIsScaled(SelfAttention):
    """ALiBi's bias is added before the scores are scaled."""

    amount, amounts, measure = 0.25, (-1.0, 0.0, 0.25, 2.0), "{:.3g} times the right ones"

    def bias(self, q: Tensor, context: Context) -> Tensor | None:
        bias = super().bias(q, context)
        return None if bias is None else bias * self.amount


@fault(Cause.ALIBI_SLOPES, "parity.forward", positions="alibi")
class AlibiHeadsReversed(SelfAttention):
    """The slopes rise from head to head."""

    def bias(self, q: Tensor, context: Context) -> Tensor | None:
        bias = super().bias(q, context)
        return None if bias is None else bias.flip(1)


@fault(Cause.TERM_SCALED, "parity.forward")
class ScalesAttentionOutput(SelfAttention):
    """Attention's output is scaled, as by a factor that was meant for initialisation."""

    amount, amounts, measure = 0.5, (0.3, 0.7, 2.0), "the sublayer counts {:.3g} times"

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return super().forward(x, context) * self.amount


@fault(None, "parity.forward")
class OneHeadIsHalved(SelfAttention):
    """The first head's output is halved."""

    def merged(self, heads: Tensor) -> Tensor:
        return super().merged(torch.cat([heads[:, :1] / 2, heads[:, 1:]], 1))

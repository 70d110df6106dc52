"""Faults in what attention sees."""

import torch
from torch import Tensor

from ..causes import Cause
from ..reference.attention import SelfAttention
from ..reference.context import Context
from .fault import fault


@fault(Cause.MASK_SHIFTED, "causal.future", "causal.prefix", "causal.cached", "causal.blocks")
class SeesNextToken(SelfAttention):
    """The causal mask is off by one, so each token sees the next."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance.masked_fill(distance == -1, 1), keep)


@fault(Cause.MASK_MISSING, "causal.future")
class Unmasked(SelfAttention):
    """The layer is causal only if its caller passes a mask, and none does."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance.masked_fill(distance < 0, 1), keep)


@fault(Cause.MASK_ENDS, "causal.future")
class LeaksPast64(SelfAttention):
    """Only the first 64 rows of the causal mask are filled in."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(torch.where(distance[:, :1] >= 64, distance.abs(), distance), keep)


@fault(Cause.MASK_MISSING, "causal.future")
class UnmaskedWithoutPads(SelfAttention):
    """A fast path for unpadded input drops the whole mask."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance.abs() if keep.all() else distance, keep)


@fault(Cause.MASK_MISSING, "causal.padded")
class PaddingReplacesCausalMask(SelfAttention):
    """Where there are pads, their mask replaces the causal one."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance if keep.all() else distance.abs(), keep)


@fault(Cause.MASK_MISSING, "causal.cached")
class UnmaskedOnWarmCache(SelfAttention):
    """On a warm cache the mask is dropped, as if every chunk were one token."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance if len(distance) == keep.shape[1] else distance.abs(), keep)


@fault(Cause.FINITE_MASK, "causal.future")
class FiniteMask(SelfAttention):
    """Hidden scores are lowered by 10,000, which large scores outweigh."""

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores - 1e4 * (~visible).to(scores.dtype)


@fault(Cause.MASK_ADDED, "causal.future")
class AddsBooleanMask(SelfAttention):
    """The boolean mask is added to the scores."""

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores + visible


@fault(Cause.MASK_ADDED, "causal.cached", base="gemma2")
class AddsBooleanMaskWithCache(SelfAttention):
    """With a cache, the soft-capping path adds the boolean mask to the scores."""

    amount, amounts = 0, (0, 1)  # how many tokens the cache must hold already

    def forward(self, x: Tensor, context: Context) -> Tensor:
        self.is_cached = context.cache is not None and context.keep.shape[1] - x.shape[1] >= self.amount
        return super().forward(x, context)

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores + visible if self.is_cached else super().hide(scores, visible)


@fault(Cause.PAST_HIDDEN, "causal.past", "causal.reach")
class SeesOnlyItself(SelfAttention):
    """The mask is the diagonal."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return distance == 0


@fault(Cause.PAST_HIDDEN, "causal.future")
class TransposedMask(SelfAttention):
    """The upper triangle is kept."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(-distance, keep)


@fault(Cause.PAST_HIDDEN, "causal.future")
class InvertedMask(SelfAttention):
    """True marks the hidden keys, where the kernel takes it for the visible ones."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return ~super().mask(distance, keep)

    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(scores).nan_to_num()


@fault(Cause.DIAGONAL_HIDDEN, "shape.finite")
class HidesDiagonal(SelfAttention):
    """The mask also hides the diagonal, so the first row is NaN."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance, keep) & (distance > 0)


@fault(Cause.DIAGONAL_HIDDEN, "causal.diagonal")
class HidesDiagonalQuietly(HidesDiagonal):
    """The mask also hides the diagonal, and the empty first row is patched with zeros."""

    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(scores).nan_to_num()


@fault(Cause.DIAGONAL_HIDDEN, "causal.future")
class HidesDiagonalFinitely(HidesDiagonal):
    """The mask also hides the diagonal, with a constant, so the first row averages all tokens."""

    def hide(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores.masked_fill(~visible, torch.finfo(scores.dtype).min)


@fault(Cause.WINDOW_SIZE, "causal.window", window=5)
class WindowTooWide(SelfAttention):
    """The window takes in one token too many."""

    amount, amounts, measure = 1, (1, -1, 2, -2), "{:+} tokens"

    def window(self, queries: int, keep: Tensor) -> int | None:
        window = super().window(queries, keep)
        return window and window + self.amount


@fault(Cause.WINDOW_SIZE, "causal.window", window=5)
class WindowTooNarrow(SelfAttention):
    """The window leaves out its oldest token."""

    def window(self, queries: int, keep: Tensor) -> int | None:
        window = super().window(queries, keep)
        return window and window - 1


@fault(Cause.WINDOW_LOST, "causal.window", window=5)
class WindowLost(SelfAttention):
    """The window is never applied."""

    def window(self, queries: int, keep: Tensor) -> int | None:
        return None


@fault(Cause.WINDOW_LOST, "cache.steps", window=5)
class WindowLostInSteps(SelfAttention):
    """A single query is given no mask, so it sees past the window."""

    def window(self, queries: int, keep: Tensor) -> int | None:
        return None if queries == 1 else super().window(queries, keep)


@fault(Cause.WINDOW_SIZE, "cache.steps", window=5)
class WindowOffInSteps(WindowTooWide):
    """In cached steps the window takes in one token too many."""

    def window(self, queries: int, keep: Tensor) -> int | None:
        return super().window(queries, keep) if queries < keep.shape[1] else self.spec.window_of(self.layer)


@fault(Cause.WINDOW_SIZE, "parity.forward")
class UndeclaredWindow(SelfAttention):
    """There is a window that the spec does not state."""

    amount, amounts, measure = 16, (4, 8, 16, 32, 64, 128, 256, 512), "a token sees {}"

    def window(self, queries: int, keep: Tensor) -> int | None:
        return self.amount


@fault(Cause.WINDOW_SIZE, "parity.forward", base="gemma2")
class WindowInGlobalLayers(SelfAttention):
    """Layers that should see everything have the window too."""

    def window(self, queries: int, keep: Tensor) -> int | None:
        return self.spec.window


@fault(Cause.SPARSE_PATTERN, "parity.forward", sparse_block=2, sparse_stride=2)
class SparseWithoutStride(SelfAttention):
    """Only the local blocks are seen."""

    def sparse(self, query_block: Tensor, key_block: Tensor) -> Tensor:
        return query_block - key_block < self.spec.sparse_local


@fault(Cause.PREFIX_CAUSAL, "causal.bidirectional", prefix=3, vocab=None)
class CausalPrefix(SelfAttention):
    """The image's patches are masked like text."""

    def in_prefix(self, query: Tensor, key: Tensor) -> Tensor:
        return super().in_prefix(query, key) & (key <= query)


@fault(Cause.MASK_ANCHORED, "cache.chunked", "parity.cached")
class AnchoredAtFirstKey(SelfAttention):
    """A chunk's causal mask is anchored at the first key, as is_causal=True does on a warm cache."""

    def distance(self, queries: int, keep: Tensor) -> Tensor:
        return super().distance(queries, keep) - (keep.shape[1] - queries if queries > 1 else 0)


@fault(Cause.MASK_ANCHORED, "cache.steps")
class StepsSeeFirstKey(SelfAttention):
    """is_causal=True is passed for a single query too, which then sees the first key alone."""

    def distance(self, queries: int, keep: Tensor) -> Tensor:
        return super().distance(queries, keep) - (keep.shape[1] - queries)


@fault(Cause.PADS_SEEN, "padding.contents", "parity.padded")
class SeesPads(SelfAttention):
    """The padding mask is ignored."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance, torch.ones_like(keep))


@fault(Cause.PADS_SEEN, "padding.contents")
class SeesPadsInLoneRow(SelfAttention):
    """A batch of one is taken to have no pads."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance, keep | (len(keep) == 1))


@fault(Cause.PADS_SEEN, "cache.padded")
class SeesPadsInSteps(SelfAttention):
    """A single query is given no mask, so it sees the cached pads."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance, keep | (len(distance) == 1))


@fault(Cause.EMPTY_ROW, "padding.contents", layers=3)
class EmptyRowsAreNan(SelfAttention):
    """A pad on the left sees nothing, and its NaN spreads in the next layer."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return (distance >= 0) & keep[:, None, None, :]


@fault(Cause.STALE_MASK, "state.masks")
class KeepsMaskByShape(SelfAttention):
    """The mask is made once for each shape, pads and all."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        made = vars(self).setdefault("masks", {})
        return made.setdefault((len(distance), keep.shape), super().mask(distance, keep))

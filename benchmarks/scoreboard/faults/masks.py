"""Faults in what attention sees."""

import torch

from decodercheck.causes import Cause

from ..decoders.classic import MaskedAttention, MultiHeadAttention
from ..decoders.gpt import CausalSelfAttention
from ..decoders.llama_attention import Attention
from .planting import fault


@fault("gpt", Cause.MASK_MISSING)
class FastPathNotCausal(CausalSelfAttention):
    def fast(self, q, k, v):
        return self.sdpa(q, k, v)


@fault("tutorial", Cause.MASK_MISSING)
class CausalOnlyIfGivenMask(MaskedAttention):
    def blocked(self, queries, keys, pads):
        blocked = super().blocked(queries, keys, pads)
        return torch.zeros_like(blocked) if pads is None else blocked


@fault("translator", Cause.MASK_SHIFTED)
class SeesNextToken(MaskedAttention):
    def future(self, size):
        return super().future(size).triu(2)


@fault("tutorial", Cause.MASK_ENDS)
class MaskFrozenAtTracedLength(MaskedAttention):
    def future(self, size):
        future = super().future(size)
        future[48:] = False
        return future


@fault("tutorial", Cause.DIAGONAL_HIDDEN)
class DiagonalHidden(MaskedAttention):
    def future(self, size):
        return torch.ones(size, size, dtype=torch.bool).triu()


@fault("tutorial", Cause.FINITE_MASK)
class FiniteMaskConstant(MaskedAttention):
    def fill(self, scores, blocked):
        return scores - 1e4 * blocked.to(scores.dtype)


@fault("gemma", Cause.MASK_ADDED)
class BooleanMaskAddedWhenCached(Attention):
    def masked(self, scores, allowed):
        return scores + allowed if scores.size(-2) < scores.size(-1) else super().masked(scores, allowed)


@fault("gpt", Cause.MASK_ANCHORED)
class TriangleAtFirstKey(CausalSelfAttention):
    def triangle(self, T, S, device):
        triangle = super().triangle(T, S, device)
        return triangle.tril() if T > 1 else triangle


@fault("tutorial", Cause.PAST_HIDDEN)
class SeesOnlyItself(MaskedAttention):
    def future(self, size):
        return ~torch.eye(size, dtype=torch.bool)


@fault("mistral", Cause.WINDOW_SIZE)
class WindowOneTooWide(Attention):
    def span(self, T, S):
        return self.window + 1


@fault("mistral", Cause.WINDOW_SIZE)
class WindowOneShortInSteps(Attention):
    def span(self, T, S):
        return self.window - (T == 1)


@fault("mistral", Cause.WINDOW_LOST)
class WindowLost(Attention):
    def span(self, T, S):
        return None


@fault("mistral", Cause.WINDOW_LOST)
class WindowLostWhenCached(Attention):
    def span(self, T, S):
        return self.window if T == S else None


@fault("sparse", Cause.SPARSE_PATTERN)
class SparseStrideTooLong(CausalSelfAttention):
    def pattern(self, i, j, size, local, stride):
        return super().pattern(i, j, size, local, stride + 1)


@fault("prefix", Cause.PREFIX_CAUSAL)
class PrefixMaskedCausally(CausalSelfAttention):
    def both_in_prefix(self, i, j):
        return super().both_in_prefix(i, j) & (j <= i)


@fault("llama", Cause.PADS_SEEN)
class PaddingIgnored(Attention):
    def related(self, T, real, documents):
        return super().related(T, torch.ones_like(real), documents)


@fault("gpt", Cause.PADS_SEEN)
class PaddingIgnoredInSteps(CausalSelfAttention):
    def mask(self, T, pos, real):
        return super().mask(T, pos, None if T == 1 else real)


@fault("alibi", Cause.PADS_SEEN)
class PaddingIgnoredForOneRow(CausalSelfAttention):
    def mask(self, T, pos, real):
        return super().mask(T, pos, None if len(pos) == 1 else real)


# In the last layer alone, its NaN would reach no real token.
@fault("translator", Cause.EMPTY_ROW, spares_last=True)
class LeftPadSeesNothing(MaskedAttention):
    def blocked(self, queries, keys, pads):
        blocked = super().blocked(queries, keys, pads)
        return blocked if pads is None else blocked | pads[:, None, None, :]


@fault("flash", Cause.DOCUMENTS_SEEN)
class DocumentsSeeEachOther(Attention):
    def related(self, T, real, documents):
        return super().related(T, real, None)


@fault("llama", Cause.STALE_MASK)
class MaskMemoisedByShape(Attention):
    last = None

    def related(self, T, real, documents):
        if self.last is None or self.last.shape != real.shape:
            self.last = real.clone()
        return super().related(T, self.last, documents)


@fault("translator", Cause.SOURCE_CAUSAL)
class SourceMaskedCausally(MultiHeadAttention):
    def blocked(self, queries, keys, pads):
        return super().blocked(queries, keys, pads) | torch.ones(queries, keys, dtype=torch.bool).triu(1)


@fault("translator", Cause.SOURCE_PADS_SEEN)
class SourcePaddingIgnored(MultiHeadAttention):
    def blocked(self, queries, keys, pads):
        return super().blocked(queries, keys, None)

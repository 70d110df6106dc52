"""Faults in the cache, the generation loop and sampling."""

import torch
from torch.nn import functional as F

from decodercheck.causes import Cause

from ..decoders.gpt import GPT, CausalSelfAttention
from ..decoders.llama_attention import Attention, LayerCache, ShortConv
from .planting import fault


@fault("gpt", Cause.CACHE_LOSES_PAST)
class CachedKeysNeverRead(CausalSelfAttention):
    def sdpa(self, q, k, v, **options):
        T = q.size(2)
        if "attn_mask" in options:
            options["attn_mask"] = options["attn_mask"][..., -T:]
        return super().sdpa(q, k[:, :, -T:], v[:, :, -T:], **options)


@fault("primer", Cause.STATE_RESTARTS)
class ConvolutionRestarts(ShortConv):
    def history(self, x, total, cache):
        return F.pad(x, (0, 0, total - x.size(1), 0))


@fault("primer", Cause.STATE_RESTARTS, only="v_conv")
class ShiftedValuesKeepOnlyLastChunk(ShortConv):
    def history(self, x, total, cache):
        if cache is None:
            return x
        history = super().history(x, total, cache)
        cache.held[self.name] = F.pad(x, (0, 0, total - x.size(1), 0))
        return history


class ReordersAttentionOnly(LayerCache):
    def reorder(self, rows):
        convolved = {name: tensor for name, tensor in self.held.items() if name.startswith("conv")}
        super().reorder(rows)
        for name, tensor in convolved.items():
            self.held[name] = tensor[torch.arange(len(rows)) % len(tensor)]


@fault("primer", Cause.STALE_REORDER)
class ConvolutionNotReordered(Attention):
    def new_cache(self):
        return ReordersAttentionOnly()


class KeepsRejectedValues(LayerCache):
    def crop(self, length):
        values = self.held["v"]
        super().crop(length)
        self.held["v"] = values[:, :, values.size(2) - length :]


@fault("llama", Cause.STALE_REWIND)
class RewindCutsOldestValues(Attention):
    def new_cache(self):
        return KeepsRejectedValues()


@fault("llama", Cause.CACHE_NOT_RESET)
class CacheSharedBetweenSessions(Attention):
    def new_cache(self):
        return self.__dict__.setdefault("shared", LayerCache())


@fault("gpt", Cause.GENERATE_OFF, in_blocks=False)
class GenerateLagsOneToken(GPT):
    def unseen(self, idx, past):
        return idx if past is None else idx[:, -2:-1]


@fault("gpt", Cause.TEMPERATURE, in_blocks=False)
class TemperatureMultiplies(GPT):
    def pick(self, logits, temperature, top_k, top_p):
        return super().pick(logits, temperature and 1 / temperature, top_k, top_p)


@fault("gpt", Cause.TOP_K, in_blocks=False)
class TopKKeepsOneMore(GPT):
    def pick(self, logits, temperature, top_k, top_p):
        return super().pick(logits, temperature, top_k + 1 if top_k and top_k > 1 else top_k, top_p)


@fault("gpt", Cause.TOP_P, in_blocks=False)
class TopPDropsCrossingToken(GPT):
    def nucleus(self, probs, top_p):
        kept = probs.cumsum(-1) <= top_p
        kept[:, 0] = True
        return kept

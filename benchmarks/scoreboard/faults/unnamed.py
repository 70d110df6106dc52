"""Faults that no cause describes, for which "unknown" is the right diagnosis."""

import torch

from ..decoders.classic import PositionwiseFeedForward, Stack, Translator
from ..decoders.gpt import GPT, MLP
from ..decoders.llama import GatedMLP
from ..decoders.llama_attention import Attention
from .planting import fault


@fault("flash", None)
class AccumulatorNotRescaled(Attention):
    def rescaled(self, total, acc, factor):
        return total * factor, acc


@fault("flash", None)
class RaggedTileLeftUnwritten(Attention):
    def tiled(self, q, k, v, allowed):
        y = super().tiled(q, k, v, allowed).clone()
        T, tile = q.size(2), self.args.tile
        if tile < T:
            y[:, :, T - T % tile :] = 0
        return y


@fault("llama", None)
class KernelAssumesSmallerHeads(Attention):
    def logits(self, q, k):
        return super().logits(q[..., :6], k[..., :6])


@fault("tutorial", None, in_blocks=False)
class InputAssumedContiguous(Stack):
    def forward(self, x, key_padding_mask=None):
        if not x.is_contiguous():
            in_memory_order = sorted(range(3), key=lambda axis: -x.stride(axis))
            x = x.permute(in_memory_order).reshape(x.shape)
        return super().forward(x, key_padding_mask)


@fault("gpt", None)
class LastHiddenUnitsDropped(MLP):
    def act(self, x):
        return super().act(x) * (torch.arange(x.size(-1), device=x.device) < 112)


@fault("llama", None)
class OutputChannelsRolled(GatedMLP):
    def forward(self, x):
        return super().forward(x).roll(1, -1)


@fault("translator", None)
class FeedForwardOutputRectified(PositionwiseFeedForward):
    def forward(self, x):
        return super().forward(x).relu()


@fault("translator", None, in_blocks=False)
class SinusoidsWithoutCosines(Translator):
    def encoding(self, positions):
        return super().encoding(positions)[..., 0::2].repeat_interleave(2, -1)


@fault("gpt", None, in_blocks=False)
class PositionTableWraps(GPT):
    def embed(self, idx, pos, seen):
        return super().embed(idx, pos % 64, seen)

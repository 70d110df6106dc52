"""Faults that leave the forward pass right."""

import torch
from torch.utils.checkpoint import checkpoint

from decodercheck.causes import Cause

from ..decoders.gpt import GPT, MLP
from ..decoders.llama import GatedMLP
from ..decoders.llama_attention import Attention, RMSNorm
from .planting import fault


@fault("gpt", Cause.GRADIENT_CUT)
class FeedForwardDetached(MLP):
    def forward(self, x):
        return super().forward(x).detach()


@fault("llama", Cause.GRADIENT_CUT)
class KeysDetached(Attention):
    def encode(self, q, k, positions):
        return super().encode(q, k.detach(), positions)


class SiluLackingProductRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.silu(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


@fault("llama", Cause.WRONG_BACKWARD)
class SiluBackwardWrong(GatedMLP):
    def act(self, x):
        return SiluLackingProductRule.apply(x)


class UnitWithConstantScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps):
        ctx.scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
        return x * ctx.scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


@fault("llama", Cause.WRONG_BACKWARD)
class NormBackwardLacksTerm(RMSNorm):
    def unit(self, x):
        return UnitWithConstantScale.apply(x, self.eps)


@fault("gpt", Cause.CHECKPOINTING, in_blocks=False)
class CheckpointRecomputesLastBlock(GPT):
    def recomputed(self, block, *arguments):
        self.__dict__["current"] = block  # as a lambda in a loop does, the backward pass sees the last one
        return checkpoint(lambda *given: self.current(*given), *arguments, use_reentrant=False)

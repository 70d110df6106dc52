"""Faults outside the blocks: positions, inputs, outputs and state."""

from typing import Any

import torch
from torch import Tensor

from ..causes import Cause
from ..reference import Cache, Decoder
from ..reference.context import Context
from .fault import fault


@fault(None, "shape.output")
class DropsLastLogit(Decoder):
    """The last token of the vocabulary has no logit."""

    def logits(self, x: Tensor) -> Tensor:
        logits = super().logits(x)
        return logits[..., :-1]


@fault(None, "shape.single_token")
class SqueezesLength(Decoder):
    """A squeeze removes the length axis of a single token."""

    def logits(self, x: Tensor) -> Tensor:
        logits = super().logits(x)
        return logits.squeeze(1)


@fault(None, "shape.dtype")
class ReturnsFloat64(Decoder):
    """A float64 constant promotes the output."""

    def logits(self, x: Tensor) -> Tensor:
        logits = super().logits(x)
        return logits * torch.ones(1, dtype=torch.float64)


@fault(None, "state.grad")
class InferenceShortcut(Decoder):
    """Logits are capped only while gradients are recorded."""

    def logits(self, x: Tensor) -> Tensor:
        logits = super().logits(x)
        return logits.tanh() if torch.is_grad_enabled() else logits


@fault(None, "shape.width", vocab=None, width=64)
class BroadcastsWidth(Decoder):
    """The width of the input is never checked."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x


@fault(Cause.IN_PLACE, "state.inputs", vocab=None)
class ScalesInputInPlace(Decoder):
    """The caller's hidden states are scaled in place."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return super().embed(x.mul_(2), positions)


@fault(None, "state.strides")
class IgnoresStrides(Decoder):
    """A kernel reads the input as if it were contiguous."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return super().embed(x.as_strided(x.shape, x.contiguous().stride()), positions)


@fault(Cause.BLOCK_DISCARDED, "residual.stack")
class BlocksNotChained(Decoder):
    """Every block reads the embeddings, so only the last one counts."""

    def stack(self, x: Tensor, context: Context) -> Tensor:
        outputs = [block(x, context) for block in self.blocks]
        return outputs[-1]


@fault(Cause.BLOCK_DISCARDED, "residual.stack", layers=3)
class SkipsLastBlock(Decoder):
    """The loop over the blocks ends one short."""

    def stack(self, x: Tensor, context: Context) -> Tensor:
        for block in list(self.blocks)[:-1]:
            x = block(x, context)
        return x


@fault(Cause.NORM_SKIPPED, "norm.applied")
class SkipsFinalNorm(Decoder):
    """The head reads the last block's output."""

    def logits(self, x: Tensor) -> Tensor:
        return self.head(x)


@fault(Cause.SOFTCAP, "parity.forward", base="gemma2")
class LogitsNotCapped(Decoder):
    """The logits are not soft-capped."""

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self.final_norm(x))


@fault(Cause.EMBEDDING_SCALE, "parity.forward", base="gemma2")
class WrongEmbeddingScale(Decoder):
    """The embeddings are scaled by sqrt(width) where they should not be, or the other way round."""

    def scaled(self, x: Tensor) -> Tensor:
        return x if self.spec.scale_embeddings else x * self.spec.width**0.5


@fault(Cause.POSITIONS_RESTART, "cache.steps", base="gpt2")
class TablePositionsRestart(Decoder):
    """Every call looks its positions up from zero."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return super().embed(x, positions - positions[:, :1])


@fault(Cause.POSITIONS_OFF, "cache.steps", base="gpt2")
class TablePositionsLag(Decoder):
    """On a warm cache, positions are one short."""

    amount, amounts, measure = -1, (1, -1), "{:+} on a warm cache"

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return super().embed(x, positions + self.amount * (positions[:, :1] > 0))


@fault(Cause.POSITIONS_OFF, "parity.forward", base="original")
class PositionsStartAtOne(Decoder):
    """Positions count from one."""

    amount, amounts, measure = 1, (1, 2), "they start at {}"

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return super().embed(x, positions + self.amount)


@fault(Cause.PADS_TAKE_POSITIONS, "padding.amount", base="gpt2")
class PadsTakePositions(Decoder):
    """Pads count towards a token's position."""

    def places(self, keep: Tensor, documents: Tensor | None) -> Tensor:
        return super().places(torch.ones_like(keep), documents)


@fault(Cause.PADS_BY_ID, "padding.ids")
class HidesTokensWithPadId(Decoder):
    """Tokens with the pad's id are hidden, whatever the mask says."""

    def forward(self, x: Tensor, keep: Tensor | None = None, *rest: Any, **keywords: Any) -> Tensor:
        return super().forward(x, x != 0 if keep is None else keep & (x != 0), *rest, **keywords)


@fault(Cause.POSITIONS_BY_ROW, "batch.order", base="gpt2")
class PositionsByRow(Decoder):
    """Positions are taken along the batch, as by a table made for time-first tensors."""

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return super().embed(x, torch.arange(len(x), device=x.device)[:, None].expand_as(positions))


@fault(Cause.CACHE_NOT_RESET, "cache.reset")
class ReusesCache(Decoder):
    """A new cache is the old one."""

    def new_cache(self) -> Cache:
        return vars(self).setdefault("cache", Cache())


@fault(Cause.GENERATE_OFF, "cache.generate")
class GeneratesFromStaleToken(Decoder):
    """The greedy loop leaves out the prompt's last token."""

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None, **sampling: Any) -> Tensor:
        return super().generate(prompt[:, : max(1, prompt.shape[1] - 1)], count, memory, **sampling)


@fault(Cause.GENERATE_OFF, "cache.generate")
class GeneratesOnePlaceFurther(Decoder):
    """The greedy loop advances its position before it feeds a token, and not after."""

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None, **sampling: Any) -> Tensor:
        cache, chunks = self.new_cache(), [prompt]
        for step in range(count):
            shift = torch.full_like(prompt[:, 0], min(step, 1))
            logits = self(chunks[-1], memory=memory, cache=cache, shift=shift)[:, -1]
            chunks.append(self.sample(logits, **sampling) if sampling else logits.argmax(-1, True))
        return torch.cat(chunks[1:], 1)

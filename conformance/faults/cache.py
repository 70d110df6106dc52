"""Faults in the cache, and in what is carried from call to call."""

import torch
from torch import Tensor

from ..causes import Cause
from ..reference import Cache
from ..reference.attention import Convolution, SelfAttention
from ..reference.context import Context
from .fault import fault


@fault(None, "shape.cache")
class CountsCalls(Cache):
    """The length counts calls, not tokens."""

    calls = 0

    @property
    def length(self) -> int:
        return self.calls

    def admit(self, keep: Tensor) -> Tensor:
        self.calls += 1
        return super().admit(keep)


@fault(Cause.PADS_SEEN, "cache.padded")
class ForgetsPads(SelfAttention):
    """Pads are hidden only in the chunk that brought them."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance, keep | (distance[0] > 0))


@fault(Cause.CACHE_SHARED, "cache.steps")
class ReadsFirstLayersCache(SelfAttention):
    """Every layer takes the first layer's past for its own."""

    def with_past(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        own = super().with_past(k, v, context)
        if context.cache is None:
            return own
        pairs = zip(context.cache.layers[0], (k, v), strict=True)
        return tuple(torch.cat([first[:, :, : -new.shape[2]], new], 2) for first, new in pairs)


@fault(Cause.STALE_REORDER, "cache.reorder")
class ReordersKeysOnly(Cache):
    """Reordering moves the keys and leaves the values."""

    def reorder(self, rows: Tensor) -> None:
        before = self.layers
        super().reorder(rows)
        self.layers = {layer: (held[0], before[layer][1][: len(rows)]) for layer, held in self.layers.items()}


@fault(Cause.STALE_REWIND, "cache.rewind")
class RewindsWrongEnd(Cache):
    """Rewinding drops the oldest values, not the newest."""

    def rewind(self, tokens: int) -> None:
        self.layers = {layer: (keys, values.roll(-tokens, 2)) for layer, (keys, values) in self.layers.items()}
        super().rewind(tokens)


@fault(Cause.CACHE_LOSES_PAST, "cache.steps")
class IgnoresCache(SelfAttention):
    """The new tokens attend to one another only."""

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance, keep) & (distance[0] <= 0)


@fault(Cause.CACHE_LOSES_PAST, "cache.steps")
class KeepsLastChunkOnly(SelfAttention):
    """Each call's keys and values replace the cached ones."""

    earlier = latest = 0

    def forward(self, x: Tensor, context: Context) -> Tensor:
        self.earlier, self.latest = self.latest, x.shape[1]
        return super().forward(x, context)

    def mask(self, distance: Tensor, keep: Tensor) -> Tensor:
        return super().mask(distance, keep) & (distance[0] <= self.earlier)


class _Restarting(Convolution):
    amount, amounts = (0, 1, 2), ((0, 1, 2), (0,), (1,), (2,), (1, 2))  # of queries, keys and values
    latest = 0

    def with_past(self, x: Tensor, context: Context) -> Tensor:
        whole, new = super().with_past(x, context), x.shape[2]
        carried, self.latest = self.carried(new, whole.shape[2]), new
        return whole[:, :, -new - carried :] if self.cache_key[1] in self.amount else whole

    def carried(self, new: int, total: int) -> int:
        raise NotImplementedError


@fault(Cause.STATE_RESTARTS, "cache.steps", conv_width=3)
class ConvolutionIgnoresCache(_Restarting):
    """Each call's first tokens are convolved with zeros, as in a token shift that ignores the cache."""

    def carried(self, new: int, total: int) -> int:
        return 0


@fault(Cause.STATE_RESTARTS, "cache.chunked", conv_width=3)
class ChunksRestartConvolution(_Restarting):
    """Single steps use the carried state, and longer chunks start from zeros."""

    def carried(self, new: int, total: int) -> int:
        return total if new == 1 else 0


@fault(Cause.STATE_RESTARTS, "cache.steps", conv_width=3)
class CarriesLastChunkOnly(_Restarting):
    """The carried state is the last chunk, even where that is shorter than the convolution."""

    def carried(self, new: int, total: int) -> int:
        return self.latest


@fault(None, "cache.steps")
class CachedValuesDecay(SelfAttention):
    """Cached values shrink a little in every call."""

    def with_past(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, ...]:
        keys, values = super().with_past(k, v, context)
        return keys, torch.cat([0.9 * values[:, :, : -v.shape[2]], v], 2)

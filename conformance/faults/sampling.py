"""Faults in choosing the next token."""

import math

from torch import Tensor

from ..causes import Cause
from ..reference import Decoder
from ..reference.sampling import distribution
from .fault import fault


@fault(Cause.TEMPERATURE, "sampling.temperature")
class MultipliesByTemperature(Decoder):
    """The logits are multiplied by the temperature."""

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        return super().sample(logits, 1 / temperature, top_k, top_p)


@fault(Cause.TEMPERATURE, "sampling.temperature")
class TemperatureAfterSoftmax(Decoder):
    """The temperature divides the probabilities, which changes nothing."""

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        return (distribution(logits, 1.0, top_k, top_p) / temperature).multinomial(1)


@fault(Cause.TEMPERATURE, "sampling.combined")
class TemperatureComesLast(Decoder):
    """Top-p chooses its tokens at a temperature of 1."""

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        return super().sample(logits.masked_fill(distribution(logits, 1.0, top_k, top_p) == 0, -math.inf), temperature)


@fault(Cause.TOP_K, "sampling.top_k")
class TopKDropsTheLast(Decoder):
    """Logits are compared with the k-th by <=, so one token too few is kept."""

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        return super().sample(logits, temperature, top_k and max(1, top_k - 1), top_p)


@fault(Cause.TOP_K, "sampling.top_k")
class TopKReturnsRank(Decoder):
    """The place drawn among the k likeliest is returned as if it were the token."""

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        return super().sample(logits.topk(top_k).values if top_k else logits, temperature, None, top_p)


@fault(Cause.TOP_P, "sampling.top_p")
class TopPStopsShort(Decoder):
    """The token that takes the sum past p is left out."""

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        if top_p:
            ranked, order = distribution(logits, temperature, top_k).sort(descending=True)
            is_past = ranked.cumsum(-1) > top_p
            is_past[..., 0] = False
            logits = logits.masked_fill(is_past.scatter(-1, order, is_past), -math.inf)
        return super().sample(logits, temperature, top_k)


@fault(Cause.TOP_P, "sampling.top_p")
class TopPMaskStaysSorted(Decoder):
    """The mask is made in the sorted order and applied in the vocabulary's."""

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        if top_p:
            ranked = distribution(logits, temperature).sort(descending=True).values
            logits = logits.masked_fill(ranked.cumsum(-1) - ranked >= top_p, -math.inf)
        return super().sample(logits, temperature, top_k)

"""Choosing the next token: temperature, then top-k (Fan et al. 2018), then top-p (Holtzman et al. 2020)."""

import math

from torch import Tensor

from .norms import at_least_float32


def distribution(
    logits: Tensor,
    temperature: float,
    top_k: int | None = None,
    top_p: float | None = None,
    *,
    top_p_first: bool = False,
) -> Tensor:
    """With `top_p_first`, tokens are filtered at a temperature of 1, as in llama.cpp."""
    if top_p_first:
        return distribution(logits.masked_fill(distribution(logits, 1.0, top_k, top_p) == 0, -math.inf), temperature)
    logits = at_least_float32(logits) / temperature
    if top_k:
        least = logits.topk(min(top_k, logits.shape[-1])).values[..., -1:]
        logits = logits.masked_fill(logits < least, -math.inf)
    if top_p is not None and top_p < 1:  # the fewest likeliest tokens whose probabilities reach it
        ranked, order = logits.softmax(-1).sort(descending=True)
        is_past = ranked.cumsum(-1) - ranked >= top_p
        is_past[..., 0] = False
        logits = logits.masked_fill(is_past.scatter(-1, order, is_past), -math.inf)
    return logits.softmax(-1)

"""The memory that an architecture needs."""

import torch

from ..adapters.reference import count_weights
from ..reference import Spec
from ..reports.latency import Bytes
from ..subject import Subject

_SIZES = ("width", "layers", "heads")


def sized_spec(subject: Subject) -> Spec | None:
    """A preset's name alone leaves the sizes at their tiny defaults. No spec says how small packed weights are."""
    if subject.traits.quantisation or not subject.spec:
        return None
    if mapped := subject.mapped:
        return mapped.spec
    return subject.spec if all(map(subject.declared, _SIZES)) else None


def predict(spec: Spec, dtype: torch.dtype, batch: int, new: int, cached: int) -> Bytes:
    """For a call on `new` tokens a row, after which the cache holds `cached`. Attention is taken to be fused."""
    weights = count_weights(spec)
    attention = 2 * (spec.heads * spec.head_width + spec.key_value_width)
    feed_forward = (3 if spec.is_gated else 2) * spec.inner_width * (spec.active_experts if spec.experts else 1)
    activations = batch * new * (2 * spec.width + max(attention, feed_forward, spec.vocab or 0))
    positions = sum(min(cached, spec.window_of(layer) or cached) for layer in range(spec.layers))
    cache = 2 * batch * positions * spec.key_value_width
    return Bytes(
        weights=weights * dtype.itemsize, activations=activations * dtype.itemsize, cache=cache * dtype.itemsize
    )

"""The limits that a transformers config states, whether it is the object or its config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..protocol import Limits
from ..torch_module.probes import stated_length


def rope_parameters(config: Any) -> Mapping[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _length(config: Any) -> int | None:
    """In transformers 4, `max_length` is a setting of `generate`."""
    return stated_length(config, without="max_length")


def stretching_limits(config: Any) -> Limits:
    """For the model itself, which unlike a trace of it stretches its positions to suit each call."""
    limits, rope = stated_limits(config), rope_parameters(config)
    kind = rope.get("rope_type") or rope.get("type")
    if kind not in ("dynamic", "longrope") or not limits.length:
        return limits
    longest = int(limits.length * rope.get("factor", 1)) if kind == "dynamic" else _length(config)
    return replace(limits, length=longest, steady_length=limits.length, landmarks=(*limits.landmarks, limits.length))


def stated_limits(config: Any) -> Limits:
    length = _length(config)
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ()
    rope = rope_parameters(config)
    trained = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "longrope" and trained:
        length = trained  # past it, every position depends on the total length, by design
    landmarks = (window, trained, getattr(config, "attention_chunk_size", None))
    special = [value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    return Limits(
        length=length,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        landmarks=tuple(size for size in landmarks if isinstance(size, int)),
        reserved_ids=frozenset(value for value in special if isinstance(value, int)),
    )

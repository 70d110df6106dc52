"""Stated fields of a spec that the decoder's structure or the shapes of its weights rule out."""

from typing import Any, NamedTuple

from decodercheck.reference import Spec

from .parts import Fields

# Each field, and the property of a spec that the decoder's weights determine. A fitted value would prove nothing.
_STRUCTURAL_PROPERTIES = {
    "ff_width": "inner_width",
    "final_norm": "ends_in_norm",
    **{
        field: field
        for field in ("norm", "norm_placement", "cross_attention", "experts", "qk_norm", "conv_width", "adapter_width")
    },
}


class Contradiction(NamedTuple):
    field: str
    stated: Any
    actual: Any

    def __str__(self) -> str:
        return f"the spec has {self.field} = {self.stated}, and the decoder has {self.actual}"


def find_contradictions(stated: Fields, actual: Spec, *, has_known_embedding: bool) -> tuple[Contradiction, ...]:
    """`actual` was fitted with nothing stated. Without `has_known_embedding`, its position table is a guess."""
    expected = actual.model_copy(update=stated)
    actual_values = {
        field: getattr(actual, name)
        for field, name in _STRUCTURAL_PROPERTIES.items()
        if getattr(expected, name) != getattr(actual, name)
    }
    if has_known_embedding and (expected.positions == "learned") != (actual.positions == "learned"):
        actual_values["positions"] = "a learned table" if actual.positions == "learned" else "no learned table"
    if expected.is_gated != actual.is_gated:
        actual_values["activation"] = f"a feed-forward {'with' if actual.is_gated else 'without'} a gate"
    if actual.norm_placement == "parallel" and expected.shared_norm != actual.shared_norm:
        actual_values["shared_norm"] = actual.shared_norm
    query_width = actual.heads * actual.head_width
    head_size = stated.get("head_size") or query_width / (stated.get("heads") or actual.heads)
    channels = f"{query_width} query and {actual.key_value_width} key channels"
    for field, width in (("heads", query_width), ("kv_heads", actual.key_value_width)):
        if (
            head_size % 1
            or actual.key_value_width % head_size
            or (stated.get(field) or 0) * head_size not in (0, width)
        ):
            actual_values |= dict.fromkeys((field, "head_size"), channels)
    return tuple(
        Contradiction(field, stated[field], value) for field, value in actual_values.items() if field in stated
    )

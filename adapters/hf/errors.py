"""Why a transformers model cannot be compared with the reference."""

from ..errors import Unsupported


def no_reference(feature: str) -> Unsupported:
    return Unsupported(
        f"The reference has no counterpart of {feature}. Give --against, a decoder that it should equal."
    )

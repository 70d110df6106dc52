"""Finding the values that a call never wrote."""

import torch
from torch import Tensor

from .native.child import poison


def as_word(pattern: bytes) -> int:
    return int.from_bytes(pattern, "little", signed=True)


def unwritten(output: Tensor) -> str | None:
    """Which of the values `[B, T, ...]` still hold the poison, if any do."""
    words = output.contiguous().view(torch.int16).unflatten(-1, (output.shape[-1], -1))
    if not (words[..., 0] == as_word(poison.UNWRITTEN)).any():
        return None
    places = (words == as_word(poison.UNWRITTEN)).all(-1).nonzero()
    if not len(places):
        return None
    row, position, *_, channel = places[0].tolist()
    first = f"channel {channel} of position {position}" + f" of row {row}" * (len(output) > 1)
    return f"left {len(places):,} of {output.numel():,} output values unwritten, from {first}"

"""What every block of one call is given besides its hidden states."""

from dataclasses import dataclass

from torch import Tensor

from .cache import Cache


@dataclass(frozen=True)
class Context:
    """The first four are `[B, S]`, over the cached tokens and then the new ones."""

    keep: Tensor  # False at padding
    places: Tensor  # how many real tokens of its document come before a token
    positions: Tensor  # the same, plus any shift, and any pads that count
    documents: Tensor | None  # where several are packed into a row
    memory: Tensor | None
    memory_keep: Tensor | None
    cache: Cache | None

    @classmethod
    def plain(cls, positions: Tensor) -> "Context":
        """For one whole pass with no pads, documents or source."""
        return cls(positions >= 0, positions, positions, None, None, None, None)

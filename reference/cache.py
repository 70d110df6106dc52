"""The keys and values of the tokens seen so far."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.nn import functional


class Cache:
    def __init__(self) -> None:
        self.keep: Tensor | None = None  # [B, T]: False at padding
        self.layers: dict[Hashable, tuple[Tensor, ...]] = {}  # such as keys and values, each [B, heads, T, d]

    @property
    def length(self) -> int:
        return 0 if self.keep is None else self.keep.shape[1]

    def admit(self, keep: Tensor) -> Tensor:
        """Record a new chunk's padding, and return that of the whole sequence."""
        self.keep = keep if self.keep is None else torch.cat([self.keep, keep], 1)
        return self.keep

    def update(self, layer: Hashable, *new: Tensor) -> tuple[Tensor, ...]:
        """Record a new chunk's tensors, and return those of the whole sequence."""
        if layer in self.layers:
            new = tuple(torch.cat(pair, 2) for pair in zip(self.layers[layer], new, strict=True))
        self.layers[layer] = new
        return new

    def reorder(self, rows: Tensor) -> None:
        """Row i continues from the old row `rows[i]`, as in beam search. Rows that are not named leave."""
        if self.keep is not None:
            self.keep = self.keep[rows]
        self._map(lambda held: held[rows])

    def rewind(self, tokens: int) -> None:
        """Forget the last tokens, as after a rejected draft."""
        end = self.length - tokens
        if self.keep is not None:
            self.keep = self.keep[:, :end]
        self._map(lambda held: held[:, :, :end])

    def join(self, other: "Cache") -> None:
        """Take in another cache's rows below these. The shorter of the two is padded on the left."""
        assert self.keep is not None and other.keep is not None
        length = max(self.length, other.length)
        self.keep = torch.cat([functional.pad(each, [length - each.shape[1], 0]) for each in (self.keep, other.keep)])
        for layer, held in self.layers.items():
            self.layers[layer] = tuple(
                torch.cat([functional.pad(each, [0, 0, length - each.shape[2], 0]) for each in pair])
                for pair in zip(held, other.layers[layer], strict=True)
            )

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.layers = {layer: tuple(map(change, held)) for layer, held in self.layers.items()}

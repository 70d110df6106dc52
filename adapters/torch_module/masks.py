"""The forms in which modules take a mask."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import torch
from torch import Tensor

Meaning = Literal["keep", "hide", "additive"]
KEYS = ("bk", "b11k", "b1k")
SQUARES = ("b1qk", "bqk", "qk", "qkb")
SOURCES = (*KEYS, "b1qk", "bqk")
ENCODINGS: tuple[tuple[Meaning, torch.dtype | None], ...] = (
    ("keep", torch.bool),
    ("hide", torch.bool),
    ("additive", None),
    ("keep", None),
    ("hide", None),
)
_AXES = {"b": "batch", "q": "queries", "k": "keys", "1": "1"}


@dataclass(frozen=True)
class MaskForm:
    name: str
    axes: str = "bk"  # batch, queries, keys, and 1 for an axis to broadcast over
    meaning: Meaning = "keep"
    dtype: torch.dtype | None = torch.bool  # None: the decoder's
    stated: bool = False  # by its name, so that a decoder which reads it otherwise is at fault

    def of(self, visible: Tensor, dtype: torch.dtype) -> Tensor:
        """`visible` is `[batch, queries, keys]`, or `[batch, keys]` if this form has no queries."""
        if self.axes != "bk" or visible.ndim == 3:
            own = "bqk" if visible.ndim == 3 else "bk"
            visible = visible[tuple(slice(None) if axis in self.axes else 0 for axis in own)]
            left = [axis for axis in own if axis in self.axes]
            visible = visible.permute([left.index(axis) for axis in self.axes if axis != "1"])
            visible = visible[tuple(None if axis == "1" else slice(None) for axis in self.axes)].contiguous()
        if self.meaning == "additive":
            # A pad on the left sees no key at all, which an infinity of ours would turn into NaN.
            lowest = -torch.inf if "q" in self.axes else torch.finfo(dtype).min
            return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, lowest)
        return (~visible if self.meaning == "hide" else visible).to(self.dtype or dtype)

    def __str__(self) -> str:
        true = "True" if self.dtype == torch.bool else "1"
        meaning = {"keep": f"{true} where visible", "hide": f"{true} where hidden", "additive": "added to the scores"}
        return f"{self.name} is [{', '.join(_AXES[axis] for axis in self.axes)}], {meaning[self.meaning]}"


def forms(name: str, shapes: tuple[str, ...]) -> list[MaskForm]:
    """Where a module takes several, the first is used: additive for a square, as torch's own helper makes it."""
    found = [MaskForm(name, axes, *encoding) for axes, encoding in product(shapes, ENCODINGS)]
    return sorted(found, key=lambda form: (shapes.index(form.axes), (form.meaning == "additive") != ("q" in form.axes)))


def triangle(keep: Tensor, new: int, keys: int) -> Tensor:
    """What the last `new` tokens may see of `keys` slots. A pad sees itself, so that no row is empty."""
    total = keep.shape[1]
    queries = torch.arange(total - new, total, device=keep.device)[:, None]
    slots = torch.arange(keys, device=keep.device)
    real = torch.cat([keep, keep.new_zeros(keep.shape[0], keys - total)], 1)
    return ((slots <= queries) & real[:, None]) | (slots == queries)

"""The encoder of a whole encoder-decoder, whose output is replaced by the laws' memory.

An encoder mixes the source's positions, so behind it a fault in cross-attention's mask would not show.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..probing import SPECIAL_IDS
from .interception import intercepting
from .tensors import first_float, replaced

NOT_CHECKED = "The encoder is not checked: the decoder is given random values in place of its output."


def is_within(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{each}.") for each in modules)


@dataclass(frozen=True)
class Encoder:
    width: int | None = None  # of its input; None: it takes tokens
    token: int = SPECIAL_IDS  # what its input is filled with
    pad: int | None = None  # the id from which the decoder makes its own mask of the source
    end: str | None = None  # the module that returns its output
    call: int = 0  # which use of that module
    time_first: bool = False  # that output

    def source(self, keep: Tensor, dtype: torch.dtype) -> Tensor:
        if self.width:
            channels = torch.arange(self.width, device=keep.device) * self.token
            return channels.cos().to(dtype).repeat(*keep.shape, 1)
        return torch.where(keep, self.token, self.token if self.pad is None else self.pad)

    def replaced_by(self, memory: Tensor | None, root: nn.Module) -> AbstractContextManager[None]:
        calls = count()

        def leave(name: str, result: Any) -> Any:
            if next(calls) != self.call or memory is None or (own := first_float(result)) is None:
                return result
            return replaced(result, own, memory.transpose(0, 1).contiguous() if self.time_first else memory)

        return intercepting({self.end: root.get_submodule(self.end)} if self.end else {}, leave=leave)

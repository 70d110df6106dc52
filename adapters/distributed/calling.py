"""One call of a module that may be sharded."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..probing import is_explicit
from .lockstep import Lockstep

Enter = Callable[[Tensor, dict[str, Any]], Any]


class Caller:
    def __init__(self, lockstep: Lockstep, ranks: int) -> None:
        self.lockstep, self._ranks = lockstep, ranks
        self.added: dict[int, int] = {}  # tokens, by the lengths that the decoder's own check has refused

    def call(self, enter: Enter, x: Tensor, keywords: dict[str, Any], *, may_pad: bool) -> Any:
        """Many sequence-parallel decoders take only whole shards. Later tokens change nothing, so some are added."""
        length = x.shape[1] if may_pad and x.ndim > 1 else 0
        try:
            return self._padded(enter, x, keywords, self.added.get(length, 0))
        except Exception as refusal:
            # Balanced causal attention gives each rank two shards.
            extras = {-length % self._ranks, -length % (2 * self._ranks)} - {0} if is_explicit(refusal) else ()
            for extra in sorted(extras):
                with suppress(Exception):
                    result = self._padded(enter, x, keywords, extra)
                    if self.lockstep.has_communicated:  # or it may be an ordinary decoder, checked by one rank
                        self.added[length] = extra
                        return result
            raise

    def _padded(self, enter: Enter, x: Tensor, keywords: dict[str, Any], extra: int) -> Any:
        if not extra:
            return self.lockstep.call(partial(enter, x, keywords))
        batch, length = x.shape[:2]

        def pad(each: Tensor) -> Tensor:
            if each.shape not in (x.shape, x.shape[:2]):
                return each
            return torch.cat([each, each.new_zeros(batch, extra, *each.shape[2:])], 1)

        def cut(each: Tensor) -> Tensor:
            return each[:, :length] if each.shape[:2] == (batch, length + extra) else each

        result = self.lockstep.call(partial(enter, pad(x), tree_map_only(Tensor, pad, keywords)))
        return tree_map_only(Tensor, cut, result)


CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)  # set while the subject of a job is called

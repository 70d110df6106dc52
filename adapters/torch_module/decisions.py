"""Recording the discrete decisions of a forward pass, such as the choice of experts, and replaying them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .precision import OperatorMode

_RETURN_DECISION = {"eq", "ne", "gt", "ge", "lt", "le", "argmax", "argmin", "multinomial", "bincount", "nonzero"}
_RETURN_VALUES_AND_INDICES = {"topk": 2, "sort": 1, "max": None, "min": None}  # the index of `dim` in the arguments
Decision = tuple[str, torch.Size, Tensor]  # the operator, the shape of its input, and the indices or booleans


class DecisionMode(OperatorMode):
    """Records each decision. While the operators match those of `replayed`, it returns their results instead."""

    def __init__(self, replayed: Iterable[Decision] = ()) -> None:
        super().__init__()
        self.decisions: list[Decision] = []
        self._replayed = iter(replayed)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if name in _RETURN_DECISION and isinstance(result, Tensor):
            return self._decide(name, args[0], result)
        if name not in _RETURN_VALUES_AND_INDICES or isinstance(result, Tensor):
            return result
        indices, dim_index = self._decide(name, args[0], result[1]), _RETURN_VALUES_AND_INDICES[name]
        if dim_index is None:  # a softmax subtracts the true maximum
            return result[0], indices
        return args[0].gather(args[dim_index] if len(args) > dim_index else kwargs.get("dim", -1), indices), indices

    def _decide(self, name: str, source: Tensor, result: Tensor) -> Tensor:
        self.decisions.append((name, source.shape, result.clone()))
        replayed = next(self._replayed, None)
        if replayed and replayed[:2] == (name, source.shape):
            return replayed[2].clone()
        self._replayed = iter(())
        return result

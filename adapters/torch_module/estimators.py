"""Finding the operations of a forward pass whose gradient is, by design, not their derivative."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .tensors import tensors_in

_ROUNDING = re.compile("(round|floor|ceil|trunc|sign|sgn)_?|.*fake_quant.*")
_QUANTIZED_DTYPE = re.compile(r"torch\.(u?int8|float8.*)")
_STOP_GRADIENT = ("detach", "detach_", "gumbel_softmax")


class _Sources(NamedTuple):
    has_input: bool = False
    weights: frozenset[str] = frozenset()
    quantized_weights: frozenset[str] = frozenset()  # those of `weights` that came through a step function


class EstimatorMode(torch.overrides.TorchFunctionMode):
    """Tracks which of `weights` and `inputs` each tensor is computed from."""

    def __init__(self, weights: Mapping[str, Tensor], inputs: list[Tensor]) -> None:
        super().__init__()
        self.quantized_weights: set[str] = set()
        self.rounds_activations = False
        self.stop_gradient_count = 0  # includes the operations inside a custom autograd function
        self._weights, self._sources = weights, WeakIdKeyDictionary()
        for name, weight in weights.items():
            self._sources[weight] = _Sources(weights=self._sources.get(weight, _Sources()).weights | {name})
        for tensor in inputs:
            self._sources[tensor] = _Sources(has_input=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        operands = list(tensors_in([args, kwargs]))
        outputs = operands[:1] if name == "__setitem__" else list(tensors_in(result))
        if outputs and (name in _STOP_GRADIENT or not torch.is_grad_enabled()):
            self.stop_gradient_count += any(operand.requires_grad for operand in operands)
        if name in ("to", "type_as") or name.endswith(("_like", "_as")) or name.startswith("new_"):
            operands = operands[: name in ("to", "type_as") or name.endswith("_as")]  # the rest give only metadata
        tracked = [(operand, self._sources[operand]) for operand in operands if operand in self._sources]
        if not (tracked and outputs):
            return result
        weights = frozenset[str]().union(*(sources.weights for _, sources in tracked))
        is_rounding = bool(_ROUNDING.fullmatch(name)) or any(
            _QUANTIZED_DTYPE.fullmatch(str(output.dtype)) and operands[0].is_floating_point() for output in outputs
        )
        if any(sources.has_input for _, sources in tracked):
            self.rounds_activations |= is_rounding and bool(weights)
            for operand, sources in tracked:
                self.quantized_weights.update(
                    weight for weight in sources.quantized_weights if not self._equals_weight(operand, weight)
                )
            merged = _Sources(True, weights)
        elif is_rounding or not all(output.is_floating_point() for output in outputs):  # a threshold or a codebook
            merged = _Sources(False, weights, weights)
        else:
            merged = _Sources(False, weights, frozenset[str]().union(*(s.quantized_weights for _, s in tracked)))
        for output in outputs:
            self._sources[output] = merged
        return result

    def _equals_weight(self, operand: Tensor, name: str) -> bool:
        """In `q + (w - q).detach()` the rounding cancels, so the gradient must be the derivative."""
        weight = self._weights[name]
        return operand.shape == weight.shape and torch.allclose(operand.to(weight), weight)

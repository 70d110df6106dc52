"""A function from an array of tokens to an array of logits: NumPy, JAX, MLX, or a binding to another language."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import probing
from .errors import AdapterError, Misbehaviour, Unsupported, describe
from .monitoring import guard_call
from .protocol import Adapter, Limits, Traits
from .weights import WeightRule

_PROBED_IDS = 8
_SHORTEST_TABLE = 16  # a failure at a shorter length is no limit
_LOGITS, _STATES, _WEIGHTS = "logits", "hidden_states", ("weights", "params")


def takes_tokens(function: object) -> bool:
    """As opposed to a factory, which takes nothing."""
    if inspect.isclass(function) or not callable(function):
        return False
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a compiled function may have no signature
        return True
    return False


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", copy=True)
    array = np.array(values, dtype=np.float32 if "bfloat16" in str(getattr(values, "dtype", "")) else None)
    tensor = torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
    return tensor.bfloat16() if "bfloat16" in str(getattr(values, "dtype", "")) else tensor


class ArrayAdapter(Adapter):
    def __init__(self, function: Callable[[Any], Any], dtype: torch.dtype | None = None) -> None:
        """`dtype` is the precision that it computes in, where its output does not show that."""
        self.function, self._is_batched = function, True
        name = getattr(function, "__name__", type(function).__name__)
        logits, states = self._first_call(name)
        shown = torch.float32 if logits.dtype == torch.float64 else logits.dtype
        convention = f"a function of NumPy tokens {'[batch, length]' if self._is_batched else '[length]'}"
        traits = Traits(
            name=name,
            vocab=logits.shape[-1],
            output_width=logits.shape[-1],
            dtype=dtype or shown,
            convention=convention + f", which also returns {len(states)} hidden states" * bool(states),
            limits=Limits(batch=None if self._is_batched else 1),
            sums_in_any_order=True,
            layers=max(1, len(states) - 1),
            notes=("Its logits are float64, and are judged as float32.",) * (shown != logits.dtype and not dtype),
        )
        self.traits = probing.accepting(traits, logits, len(logits))
        held = sum(each.numel() for each in self._weights.values())
        self.traits = replace(self.traits, weights=held or max(traits.weights, 1000 * logits.shape[-1]))

    def _first_call(self, name: str) -> tuple[Tensor, list[Tensor]]:
        x = (torch.arange(probing.BATCH * probing.LENGTH) % _PROBED_IDS).view(probing.BATCH, -1)
        problems = []
        for self._is_batched, tokens in ((True, x), (False, x[:1])):
            try:
                logits, states = self._call(tokens)
            except AdapterError:
                raise
            except Exception as error:
                problems.append(f"raised {describe(error)}")
                continue
            grids = (tokens.shape, (len(tokens), 1), (len(tokens),))
            if logits.is_floating_point() and logits.shape[:-1] in grids:
                return logits, states
            problems.append(f"returned {str(logits.dtype).removeprefix('torch.')} {list(logits.shape)}")
        raise AdapterError(
            f"{name} takes an argument, so it was given NumPy tokens of shape {list(x.shape)}, and {problems[0]}. "
            f"Given one sequence, it {problems[1]}. "
            "A decoder returns logits [batch, length, vocabulary], and a factory takes no arguments."
        )

    def _call(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Its logits and hidden states. The array shares the tensor's memory, so that a change in place shows."""
        with guard_call("the function", x):
            result = self.function(x.numpy() if self._is_batched else x[0].numpy())
        if (
            isinstance(result, list)
            and len(result) == 2
            and isinstance(result[1], list)
            and hasattr(result[0], "shape")
        ):
            result = tuple(result)
        if isinstance(result, Mapping):
            result = result[_LOGITS], result.get(_STATES)
        elif hasattr(result, _LOGITS):
            result = getattr(result, _LOGITS), getattr(result, _STATES, None)
        logits, states = (*result, ())[:2] if isinstance(result, tuple) else (result, ())
        is_stream = isinstance(states, list | tuple) or getattr(states, "ndim", 0) == x.ndim + 1 + self._is_batched
        arrays = [logits, *(states if is_stream and all(hasattr(each, "shape") for each in states) else ())]
        first, *others = (as_tensor(each) if self._is_batched else as_tensor(each)[None] for each in arrays)
        return first, others

    def forward(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        if not self._is_batched and len(x) > 1:
            return torch.cat([self.forward(row) for row in x.split(1)])
        logits = probing.every_position(lambda end: self._call(x[:, :end])[0], x, self.traits)
        if not logits.is_floating_point():
            raise Misbehaviour(f"it returned {logits.dtype}")
        return logits.to(self.traits.dtype) if logits.dtype != torch.float32 else logits

    def hidden_states(self, x: Tensor, memory: Tensor | None = None) -> Sequence[Tensor]:
        if states := self._call(x)[1]:
            return states
        raise Unsupported(
            "The function returns no hidden states. To find the wrong layers, return (logits, hidden_states): "
            "the stream before the first block, and after each block or each sublayer."
        )

    def longest(self, wanted: int) -> int:
        """Its tables cannot be seen, so a refusal of every input past some length is a limit."""

        def run(length: int) -> None:
            self._call(probing.sample(self, 1, length)[0])

        return probing.largest_accepted(run, 2, wanted, range(_SHORTEST_TABLE, wanted))

    def variant(self, dtype: torch.dtype | None = None, weight_rule: WeightRule | None = None) -> Adapter:
        raise Unsupported(
            "A function has no other weights or precision. Wrap it in an adapter that implements variant."
        )

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        owner = getattr(self.function, "__self__", self.function)
        trees = [getattr(owner, name, None) for name in _WEIGHTS]
        trees += [self.function.keywords] if isinstance(self.function, partial) else []
        leaves = dict(_leaves("", next((tree for tree in trees if isinstance(tree, Mapping | list)), None)))
        once = {id(each): each for each in leaves.values()}
        tensors = {key: as_tensor(each) for key, each in once.items()}
        return {name: tensors[id(each)] for name, each in leaves.items()}

    def named_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        if not self._weights:
            raise Unsupported("The function's weights cannot be seen. Give it a `weights` attribute: arrays by name.")
        return self._weights, {}


def _leaves(path: str, tree: object) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(f"{path}.{key}".lstrip("."), branch)
    elif "float" in str(getattr(tree, "dtype", "")):
        yield path, tree

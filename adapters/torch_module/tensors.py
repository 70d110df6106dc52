"""Finding tensors in whatever a module takes and returns."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

_OUTPUT_NAMES = ("logits", "last_hidden_state", "output", "hidden_states")


class NoOutput(TypeError):
    """A call returned no logits or hidden states."""


def tensors_in(value: Any, *, attributes: int = 0) -> Iterator[Tensor]:
    """Through tuples, lists and mappings, and through objects to the given depth."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, attributes=attributes)
    elif attributes and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), attributes=attributes - 1)


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """A DTensor is gathered, so every rank must ask."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def with_whole_output(result: Any) -> Any:
    """A cache's DTensors stay as they are."""
    output = next((each for each in outputs_in(result) if each.ndim), None)
    if output is None or not is_dtensor(output):
        return result
    return tree_map_only(Tensor, lambda each: whole(each) if each is output else each, result)


def local(tensor: Any) -> Tensor:
    """The memory of this rank's under a DTensor, or under the pending result of a collective."""
    while type(tensor) is not Tensor and (is_dtensor(tensor) or hasattr(tensor, "trigger_wait")):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def first_float(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


def field(result: Any, name: str) -> Any:
    return dict(result).get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def outputs_in(result: Any) -> Iterator[Tensor]:
    """Likeliest first."""
    return tensors_in([[field(result, name) for name in _OUTPUT_NAMES], result], attributes=1)


def main_output(result: Any, width: int | None = None) -> Tensor:
    """The logits or hidden states in a tensor, a tuple, a mapping or an output object. `width` picks among several."""
    # A loss may come first, and it has no axes.
    output = next((each for each in outputs_in(result) if each.ndim and width in (None, each.shape[-1])), None)
    if output is None:
        raise NoOutput(f"forward returned {type(result).__name__}, with no logits or hidden states in it")
    return output


def replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    """`value`, with `new` wherever it held `old` itself."""
    if value is old:
        return new
    if type(value) in (tuple, list):
        return type(value)(replaced(item, old, new) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(replaced(item, old, new) for item in value)
    if type(value) is dict:
        return {key: replaced(item, old, new) for key, item in value.items()}
    return value

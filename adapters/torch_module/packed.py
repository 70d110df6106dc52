"""Quantised weights that are tensor subclasses, as torchao's are."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import AdapterError, describe
from ..probing import raised_by
from ..weights import Quantisation
from .tensors import is_dtensor

_INT8_EPS = 2.0**-7


def is_packed(weight: Tensor) -> bool:
    return hasattr(weight, "__tensor_flatten__") and not is_dtensor(weight)


def _parts(weight: Any) -> Iterator[Any]:
    """It, and every tensor that it is made of."""
    yield weight
    for name in weight.__tensor_flatten__()[0] if is_packed(weight) else ():
        yield from _parts(getattr(weight, name))


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    """Shared memory counts once."""
    storages = [part.untyped_storage() for tensor in tensors for part in _parts(tensor) if not is_packed(part)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def unpacked(name: str, weight: Tensor) -> Tensor:
    """The values that it stands for."""
    if not is_packed(weight):
        return weight
    # One that only rounds activations wraps another.
    inner = [
        part for part in _parts(weight) if is_packed(part) and part.shape == weight.shape and part.is_floating_point()
    ]
    try:
        values = getattr(inner[-1], "get_original_weight", inner[-1].dequantize)()
    except Exception as error:
        raise AdapterError(
            f"{name} is a {type(weight).__name__}, and unpacking it raised {describe(error)}."
        ) from error
    return values.detach().to(weight.dtype)


def scheme_of(module: nn.Module, packed: Mapping[str, Tensor]) -> tuple[Quantisation, float | None]:
    """The coarsest, and the epsilon to which activations are rounded, if they are."""
    tables = [f"{name}.weight" for name, each in module.named_modules() if isinstance(each, nn.Embedding)]
    head = [name for name, each in module.named_parameters() if each.ndim == 2][-1:]
    weights = list(packed.values())
    floating = next((store.dtype for store in map(_store, weights) if store.is_floating_point()), None)
    groups = list(map(_group, weights))
    rounding = next(filter(_rounds_activations, weights), None)
    scheme = Quantisation(
        bits=8 if floating else min(map(_bits, weights)),
        group=max(groups) if all(groups) else None,
        embeddings=not packed.keys().isdisjoint([*tables, *head]),
        couples_tokens=rounding is not None and _couples_tokens(rounding),
        floating=floating is not None,
    )
    return scheme, None if rounding is None else torch.finfo(floating).eps if floating else _INT8_EPS


def _store(weight: Tensor) -> Tensor:
    """The levels, rather than their scales."""
    return max((part for part in _parts(weight) if not is_packed(part)), key=Tensor.numel)


def _bits(weight: Tensor) -> int:
    """A byte may hold several levels, or one level that needs fewer bits."""
    store = _store(weight)
    if store.numel() < weight.numel():
        return 8 * store.nbytes // weight.numel()
    return max(1, (int(store.max()) - int(store.min())).bit_length())


def _group(weight: Tensor) -> int:
    """How many weights share a scale, or 0 if all do."""
    block = next((part.block_size for part in _parts(weight) if hasattr(part, "block_size")), 0)
    size = block if isinstance(block, int) else math.prod(block)
    return size if size < weight.numel() else 0


def _rounds_activations(weight: Tensor) -> bool:
    return any(
        re.match("act_quant|activation_quant|input_quant", key) and value is not None
        for key, value in vars(weight).items()
    )


def _couples_tokens(weight: Tensor) -> bool:
    x = torch.linspace(-1, 1, weight.shape[-1]).to(weight.device, weight.dtype)
    firsts: list[Tensor] = []
    raised_by(lambda: firsts.extend(functional.linear(torch.stack([x, x * size]), weight)[0] for size in (1, 3)))
    return len(firsts) == 2 and not torch.equal(*firsts)

"""Two decoders' caches, paired by value."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..adapters import Adapter, Unsupported
from ..adapters.mapping.parts import relative_error
from .pairing import NEAR

PERMUTED_CACHE = "Its cache holds the source's keys or values with their channels permuted, which changes no output."
_PROBED_CHANNELS = 8


def twin_of(held: Tensor, theirs: Mapping[str, Tensor]) -> tuple[str, slice, Tensor]:
    """Caches name and order things as they like, so tensors and then channels are paired by value."""
    alike = {name: each for name, each in theirs.items() if each.shape[::2] == held.shape[::2]}
    if not alike:
        raise Unsupported("The two caches hold tensors of different sizes.")
    latest = slice(-min(held.shape[1], *(each.shape[1] for each in alike.values())), None)
    ours = held[:, latest].flatten(0, 1).double().nan_to_num()
    others = {name: each[:, latest].flatten(0, 1).double().nan_to_num() for name, each in alike.items()}
    probe = ours.T[:: max(1, ours.shape[1] // _PROBED_CHANNELS)]
    name = min(others, key=lambda name: float(torch.cdist(probe, others[name].T).amin(1).sum()))
    return name, latest, torch.cdist(ours.T, others[name].T).argmin(1)


def is_permuted(port: Adapter, source: Adapter, x: Tensor, memory: Tensor | None) -> bool:
    held = []
    for adapter in (port, source):
        session = adapter.fresh().session(len(x), None if memory is None else memory.to(adapter.traits.dtype))
        session.step(x.to(adapter.traits.dtype if x.is_floating_point() else x.dtype, copy=True))
        held.append(session.contents())
    for ours in list(held[0].values())[:2]:  # the first layer's keys and values
        name, latest, channels = twin_of(ours, held[1])
        errors = [
            relative_error(ours[:, latest].double(), held[1][name][:, latest, order].double())
            for order in (channels, slice(None))
        ]
        if errors[0] < NEAR < errors[1]:
            return True
    return False

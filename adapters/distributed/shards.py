"""Weights that are spread over the ranks, as plain shards or as DTensors."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..large import Pools
from ..probing import sample
from ..protocol import Adapter
from ..torch_module import ModuleAdapter
from ..torch_module.tensors import is_dtensor, whole
from ..weights import Role, WeightRule
from .channel import Channel

Weights = Mapping[str, Tensor]


def whole_weights(adapter: Adapter) -> list[Weights]:
    """With each DTensor gathered, so every rank must ask."""
    return [{name: whole(each.detach()) for name, each in kind.items()} for kind in adapter.named_weights()]


def unshared_weights(adapter: Adapter, replicated: Collection[str]) -> list[Weights]:
    return [
        {name: each.detach().to("cpu", copy=True) for name, each in kind.items() if name not in replicated}
        for kind in whole_weights(adapter)
    ]


def checksums(adapter: Adapter) -> dict[str, int]:
    return {name: checksum(each) for kind in whole_weights(adapter) for name, each in kind.items()}


def checksum(value: object) -> int:
    total = 0
    for tensor in (each for each in tree_leaves(value) if isinstance(each, Tensor)):
        data = (
            tensor.detach()
            .to("cpu", memory_format=torch.contiguous_format, copy=True)
            .view(-1)
            .view(torch.uint8)
            .numpy()
        )
        total = zlib.crc32(data.data, zlib.crc32(str(tensor.shape).encode(), total))
    return total


def stacked(ranks: Sequence[Weights]) -> dict[str, Tensor]:
    """A matrix's shards are not joined. They would pass for the twin's weights, and be redrawn as those are."""
    found = {}
    for name in dict.fromkeys(name for each in ranks for name in each):
        shards = {rank: each[name] for rank, each in enumerate(ranks) if name in each}
        if len(shards) == len(ranks) and len({each.shape for each in shards.values()}) == 1:
            found[name] = (torch.cat if shards[0].ndim == 1 else torch.stack)(list(shards.values()))
        else:
            found |= {f"{name} on rank {rank}" if rank else name: each for rank, each in shards.items()}
    return found


class RuleForShards(WeightRule):
    """A DTensor says how it is cut, so it gets its part of what the twin gets."""

    def apply(self, name: str, role: Role, weight: Any, pools: Pools | None = None) -> Tensor:
        new = super().apply(name, role, whole(weight.detach()), pools)
        if not is_dtensor(weight):
            return new
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(new, weight.device_mesh, weight.placements, src_data_rank=None)


def widen_vocabulary(adapter: Adapter, channel: Channel) -> None:
    """Where each rank holds other rows of the token table, the logits say how many tokens there are."""
    if not (isinstance(adapter, ModuleAdapter) and (vocab := adapter.traits.vocab)):
        return
    tables = [each for each in adapter.module.modules() if isinstance(each, torch.nn.Embedding)]
    own = checksum([each.weight for each in tables if each.num_embeddings == vocab and not is_dtensor(each.weight)])
    sizes = dict(channel.exchange("table", (own, vocab)))
    if len(sizes) > 1:
        x, memory = sample(adapter, 1)
        width = adapter.fresh().forward(x * 0, None, memory).shape[-1]
        if max(sizes.values()) < width <= sum(sizes.values()):
            adapter.traits = replace(adapter.traits, vocab=width)

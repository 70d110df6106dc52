"""The residual stream of a decoder whose ranks each hold some of the positions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from ..protocol import Adapter
from ..torch_module import ModuleAdapter
from ..torch_module.interception import Arguments, intercepting
from ..torch_module.tensors import first_float, whole

_UNSEEN = (
    "The decoder's blocks cannot be seen. Hold them in an nn.ModuleList, each from hidden states to hidden states."
)
Shards = Callable[[Tensor], Sequence[Sequence[Tensor]]]  # from one row to each rank's `own_states`


def own_states(adapter: Adapter, x: Tensor, memory: Tensor | None) -> list[Tensor]:
    """This rank's part of one row's stream, before the first block and after each, as `[slots, width]`."""
    if not isinstance(adapter, ModuleAdapter) or adapter.traits.by_prefixes or adapter.traits.by_steps:
        raise Unsupported(_UNSEEN)
    lists = [
        each for each in adapter.module.modules() if isinstance(each, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    ]
    stack = max(lists, key=lambda each: sum(map(Tensor.numel, each.parameters())), default=nn.ModuleList())
    blocks, states = dict(stack.named_children()), list[Tensor]()

    def keep(value: Any) -> Any:
        if (state := first_float(value)) is not None:
            states.append(whole(state.detach()).flatten(0, -2).to("cpu", copy=True))
        return value

    def enter(name: str, module: nn.Module, arguments: Arguments) -> Arguments:
        return arguments if states else keep(arguments)

    run = adapter.fresh()
    with run.running(x, hooked=True), intercepting(blocks, enter, lambda name, result: keep(result)):
        run.invoke(run.to_device(x), None, run.to_device(memory))
    if len(states) != len(blocks) + 1 or len({each.shape for each in states}) > 1:
        raise Unsupported(_UNSEEN)
    return states


def slots_of_positions(shards: Shards, x: Tensor, other: Tensor) -> Tensor:
    """Where each position lies among all ranks' slots, be the shards contiguous, striped or padded.

    Each pass changes the tokens whose number has one bit set, so the slots that move spell their numbers.
    """

    def embedded(row: Tensor) -> Tensor:
        return torch.cat([states[0] for states in shards(row)])

    plain, length = embedded(x), x.shape[1]
    numbers = torch.arange(1, length + 1)
    spelt = torch.zeros(len(plain), dtype=torch.long)
    for bit in range(length.bit_length()):
        changed = (numbers >> bit & 1).bool().view(1, length, *[1] * (x.ndim - 2))
        spelt |= (embedded(torch.where(changed, other, x)) != plain).any(-1).long() << bit
    holds = spelt == numbers[:, None]
    if not holds.any(1).all():
        raise Unsupported("The ranks' shards of the stream cannot be put together, as no slot holds one token alone.")
    return holds.int().argmax(1)

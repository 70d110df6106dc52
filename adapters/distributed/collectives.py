"""Stopping a decoder before each collective, however it is called."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .lockstep import Collective, Lockstep, Transfer

# Which argument must have one size on every rank. If it does not, gloo aborts the process, and NCCL hangs.
_SIZED = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "scatter_"), 0),
    **dict.fromkeys(("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"), 0),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "gather_"), 1),
}
_UNSIZED = ("alltoall_", "alltoall_base_", "barrier")


@contextmanager
def guarded(lockstep: Lockstep) -> Iterator[None]:
    """In the dispatcher, which functional collectives pass too, and which costs other operators nothing."""
    thread = threading.get_ident()

    def collective(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            if group.size() > 1:
                lockstep.wait_for(_described(name, group, args))
        below = keys.remove(torch.DispatchKey.BackendSelect)
        return getattr(torch.ops.c10d, name).default.redispatch(below, *args, **kwargs)

    def transfer(method: Callable[..., Any], *, sends: bool) -> Callable[..., Any]:
        def deferred(group: "dist.ProcessGroup", tensors: list[Tensor], peer: int, tag: int) -> Any:
            # NCCL batches its transfers, and then nobody waits on what is returned here.
            if threading.get_ident() != thread or not tensors[0].is_cpu:
                return method(group, tensors, peer, tag)
            own, other = lockstep.rank, dist.get_global_rank(group, peer)
            route = (group.group_name, tag, own, other) if sends else (group.group_name, tag, other, own)
            start = partial(method, group, tensors, peer, tag)
            return _Pending(lockstep, lockstep.offer(Transfer(route, _size(tensors)), start))

        return deferred

    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("c10d", "IMPL"))
        for name in (*_SIZED, *_UNSIZED):
            if hasattr(torch.ops.c10d, name):
                library.impl(name, partial(collective, name), "BackendSelect", with_keyset=True)
        for name in ("send", "recv"):
            stack.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
            setattr(dist.ProcessGroup, name, transfer(getattr(dist.ProcessGroup, name), sends=name == "send"))
        yield


def _described(name: str, group: "dist.ProcessGroup", args: tuple[Any, ...]) -> Collective:
    what = name.strip("_") + (f" of {_size(args[_SIZED[name]])}" if name in _SIZED else "")
    found = Collective(group.group_name, tuple(dist.get_process_group_ranks(group)), what)
    if not name.startswith("alltoall"):
        return found
    sides = args[:2]
    if name == "alltoall_base_":
        sides = tuple(
            whole.split(rows) if rows else whole.tensor_split(group.size())
            for whole, rows in zip(sides, args[3:5], strict=True)
        )
    received, sent = (tuple(each.nbytes for each in side) for side in sides)
    return found._replace(sent=sent, received=received)


def _size(tensors: object) -> str:
    found = [each for each in tree_leaves(tensors) if isinstance(each, Tensor)]
    return f"{sum(map(Tensor.numel, found)):,} {str(found[0].dtype).removeprefix('torch.')} values" if found else "none"


class _Pending:
    """Stands for the `Work` of a transfer that has not started."""

    def __init__(self, lockstep: Lockstep, transfer: Transfer) -> None:
        self._lockstep, self._transfer = lockstep, transfer

    def wait(self, timeout: object = None) -> bool:
        self._lockstep.wait_for(self._transfer)
        return True

    is_completed = wait

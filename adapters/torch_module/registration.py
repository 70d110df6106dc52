"""Trainable tensors that a module computes with, and that `parameters()`, `state_dict()` and `to()` omit."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import probing
from ..dataflow.nodes import Node
from ..errors import Unsupported
from .runner import ModuleRunner
from .tensors import local, tensors_in
from .trace import Trace


def find_unregistered_weights(runner: ModuleRunner) -> list[str]:
    """Describe those that the output of one pass depends on. `runner` must not be running."""
    module, length = runner.module, 1 if runner.traits.by_steps else probing.LENGTH
    x, memory = (runner.to_device(tensor) for tensor in probing.sample(runner, 1, length))
    assert x is not None
    # A closure still refers to the user's own parameters while their copies are installed.
    registered = [*module.parameters(), *module.buffers()]
    # The copy of a tensor attribute is detached, so only the original shows that it is trainable.
    attributes = [
        (owner, name)
        for owner in module.modules()
        for name, value in vars(owner).items()
        if isinstance(value, Tensor) and _has_other_leaf(value, registered)
    ]
    with runner.running(x, hooked=True):
        registered += [*module.parameters(), *module.buffers()]
        held = [tensor for tensor in runner.state.held() if _has_other_leaf(tensor, registered)]
        held += [vars(owner)[name] for owner, name in attributes if isinstance(vars(owner).get(name), Tensor)]
        run = partial(runner.invoke, x, None, memory)
        trace = _RegistrationTrace(registered, held, module, x, memory, run, runner.convention)
    if not trace.used:
        raise Unsupported("Its output comes from an operator that cannot be traced.")
    return list(dict.fromkeys(text for node, texts in trace.readers.items() if node in trace.used for text in texts))


def _has_other_leaf(tensor: Tensor, registered: Collection[Tensor]) -> bool:
    return tensor.requires_grad and not set(map(id, registered)).issuperset(map(id, _iter_leaves(tensor)))


def _iter_leaves(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the tensors that a backward pass from `tensor` would accumulate gradients in."""
    if tensor.is_leaf:
        yield tensor
    pending: list[Any] = [tensor.grad_fn]
    visited = {None}
    while pending:
        if (function := pending.pop()) not in visited:
            visited.add(function)
            pending += [parent for parent, _ in function.next_functions]
            if hasattr(function, "variable"):
                yield function.variable


def _get_address(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


class _RegistrationTrace(Trace):
    """Records the operators that read a `held` tensor, or a trainable `nn.Parameter` that is not `registered`."""

    def __init__(self, registered: Collection[Tensor], held: Collection[Tensor], *trace_arguments: Any) -> None:
        self.readers: dict[Node, list[str]] = {}
        self._registered_ids = set(map(id, registered))
        self._unregistered = {_get_address(tensor): tensor for tensor in held}
        super().__init__(*trace_arguments)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        descriptions, start = [], len(self.nodes)
        for operand in tensors_in([args, kwargs]):
            if not operand.numel() or id(operand) in self._registered_ids:
                continue
            address = _get_address(operand)
            # A parameter that has a node shares a registered one's memory, or was computed in this pass.
            if isinstance(operand, nn.Parameter) and operand.requires_grad and self._node(operand) is None:
                self._unregistered[address] = operand
            if address in self._unregistered:
                reader = self._open[-1].name if self._open else ""
                shape = list(self._unregistered[address].shape)
                descriptions.append(f"a tensor of shape {shape} in {reader or 'the top-level module'}")
        result = super().run(func, args, kwargs)
        self.readers |= dict.fromkeys(self.nodes[start:], descriptions)
        return result

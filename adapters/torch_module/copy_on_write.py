"""Copy-on-write for parameters that share their storage with the user's module."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.utils._python_dispatch import TorchDispatchMode

from .tensors import tensors_in


class SharedStorages:
    """The user's storages, and a private copy of each one that a call has modified.

    A write reaches the user's storage and is undone when the call ends. Redirecting it at once would miss the
    views and closures that already refer to that storage.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._shared = {id(storage): storage for parameter in parameters for storage in _get_storages(parameter)}
        self._private: dict[int, UntypedStorage] = {}

    @contextmanager
    def undo_writes(self) -> Iterator[None]:
        """On exit, move each modified storage's contents to a private copy, and restore the original."""
        backups: dict[int, UntypedStorage] = {}
        to_numpy = Tensor.numpy

        def back_up(tensor: Tensor) -> None:
            for key in map(id, _get_storages(tensor)):
                if key in self._shared and key not in backups:
                    backups[key] = self._shared[key].clone()

        def back_up_and_convert(tensor: Tensor, **kwargs: Any) -> Any:
            back_up(tensor)  # a write to the array bypasses the dispatcher
            return to_numpy(tensor, **kwargs)

        try:
            with mock.patch.object(Tensor, "numpy", back_up_and_convert), _WriteObserver(back_up):
                yield
        finally:
            for key, backup in backups.items():
                storage = self._shared[key]
                if not _view_as_bytes(storage).equal(_view_as_bytes(backup)):
                    try:
                        self._private.setdefault(key, storage.clone())
                    finally:  # also if the clone runs out of memory
                        storage.copy_(backup)

    def redirect_modified(self, parameters: Iterable[Tensor]) -> None:
        """Point each of `parameters` at the private copy of its storage, if there is one."""
        for parameter in parameters if self._private else ():
            is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
            if is_plain and (storage := self._private.get(id(parameter.untyped_storage()))) is not None:
                geometry = parameter.storage_offset(), parameter.shape, parameter.stride()
                parameter.data = parameter.new_empty(0).set_(storage, *geometry)


class _WriteObserver(TorchDispatchMode):
    """Calls `before_write` with each tensor that an operator's schema declares as mutated."""

    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            for index, argument in enumerate(func._schema.arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(argument.name)):
                        self._before_write(tensor)
        return func(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operator imports the compiler."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile falls back to eager execution under this mode."""
        return True


# torch 2.7 has no `supports_higher_order_operators`, and needs a rule for each operator.
for _operator in (flex_attention, flex_attention_backward):
    _operator.py_impl(_WriteObserver)(lambda mode, *args, _run=_operator, **kwargs: _run(*args, **kwargs))


def _get_storages(tensor: Any) -> Iterator[UntypedStorage]:
    """A wrapper subclass, such as DTensor, keeps its data in inner tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for inner in tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]):
            yield from _get_storages(inner)
    elif tensor.layout == torch.strided:
        yield tensor.untyped_storage()


def _view_as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

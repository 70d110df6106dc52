"""Private copies of a module's state.

`copy.deepcopy(module)` is not enough: a patch such as `layer.forward = lambda x: original(x)` would still
reach the user's own layer, with the user's weights and mode. So the modules keep their identity, and a copy
of everything that they hold is swapped in for the length of a call.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from decodercheck.reference import Spec

from .copy_on_write import SharedStorages
from .packed import is_packed
from .tensors import tensors_in

Convert = Callable[[str, Tensor], Tensor]
_STRUCTURAL = ("_modules", "_parameters")
_TABLES = {dict, OrderedDict, set}
_IMMUTABLE = {type(None), bool, int, float, str, torch.dtype, Spec}
_TORCHS_OWN = frozenset(vars(nn.Module()))


class ModuleState:
    def __init__(
        self, modules: dict[str, nn.Module], attributes: list[dict[str, Any]], shared: SharedStorages | None = None
    ) -> None:
        self._modules = modules
        self._attributes = attributes
        self._shared = shared

    @classmethod
    def of(cls, module: nn.Module, *, share_weights: bool = False, copy_on_write: bool = False) -> "ModuleState":
        """A copy of the module's present state, in evaluation mode.

        Parameters are cloned unless `share_weights` (calls may modify the originals) or `copy_on_write` is set.
        """
        modules = dict(module.named_modules())
        original = cls(modules, [vars(each) for each in modules.values()])
        state = original.copy(lambda name, weight: weight if share_weights or copy_on_write else weight.clone())
        if copy_on_write:
            state._shared = SharedStorages(module.parameters())
        # Some adapters merge themselves into their weights, in place, when they are put in evaluation mode.
        with state.installed(), state.protect_shared_weights():
            module.eval()
        return state

    def copy(self, parameter: Convert | None = None, constant: Convert | None = None) -> "ModuleState":
        """By default parameters share their memory, and every other tensor is cloned."""
        self._redirect_modified_parameters()
        memo: dict[int, Any] = {id(module): module for module in self._modules.values()}
        for name, tensor in self._tensors():
            if id(tensor) in memo:
                continue
            if type(tensor) is nn.Parameter and not (parameter or vars(tensor)):
                memo[id(tensor)] = nn.Parameter(tensor, tensor.requires_grad)  # the usual case, and the quick one
            elif isinstance(tensor, nn.Parameter):
                data = (parameter or _same)(name, tensor.detach())
                memo[id(tensor)] = nn.Parameter(data, tensor.requires_grad)
                vars(memo[id(tensor)]).update({} if is_packed(tensor) else vars(tensor))
            else:
                memo[id(tensor)] = (constant or _same)(name, tensor.detach().clone())
        return ModuleState(self._modules, [_copy_attributes(held, memo) for held in self._attributes], self._shared)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._redirect_modified_parameters()
        modules = self._modules.values()
        originals = [vars(module) for module in modules]
        try:
            for module, attributes in zip(modules, self._attributes, strict=True):
                object.__setattr__(module, "__dict__", attributes)
            yield
        finally:
            for module, attributes in zip(modules, originals, strict=True):
                object.__setattr__(module, "__dict__", attributes)

    def protect_shared_weights(self) -> AbstractContextManager[None]:
        """Under `copy_on_write`, eager code in this context leaves the original parameters unchanged."""
        return self._shared.undo_writes() if self._shared else nullcontext()

    def _redirect_modified_parameters(self) -> None:
        if self._shared:
            self._shared.redirect_modified(tensor for _, tensor in self._tensors())

    def parameters(self) -> dict[str, Tensor]:
        """By name; a tied weight stands under each of its names."""
        self._redirect_modified_parameters()
        return {name: tensor for name, tensor in self._tensors() if isinstance(tensor, nn.Parameter)}

    def constants(self) -> dict[str, Tensor]:
        """Buffers, and tensors held as plain attributes."""
        return {name: tensor for name, tensor in self._tensors() if not isinstance(tensor, nn.Parameter)}

    def held(self) -> list[Tensor]:
        """Every tensor that a call could have left behind, also inside lists and objects."""
        others = [value for each in self._attributes for key, value in each.items() if key not in _STRUCTURAL]
        own = {None, *self._modules.values()}
        added = [child for each in self._attributes for child in each["_modules"].values() if child not in own]
        return list(tensors_in([others, [list(child.buffers()) for child in added]], attributes=2))

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, attributes in zip(self._modules, self._attributes, strict=True):
            own = [(key, attributes[key]) for key in filterfalse(_TORCHS_OWN.__contains__, attributes)]
            for key, value in (*attributes["_parameters"].items(), *attributes["_buffers"].items(), *own):
                if type(value) not in _IMMUTABLE and isinstance(value, Tensor):
                    yield (f"{prefix}.{key}" if prefix else key), value


def _same(name: str, tensor: Tensor) -> Tensor:
    return tensor


def _copy_attributes(held: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
    """Most are the tables that every module has, on which deepcopy is slow."""
    copied = dict(held)
    for key, value in held.items():
        kind = type(value)
        if kind in _IMMUTABLE:
            continue
        if kind in _TABLES and not value:
            copied[key] = kind() if key in _TORCHS_OWN else memo.setdefault(id(value), kind())
        elif key in _STRUCTURAL and kind in _TABLES:
            copied[key] = kind({name: memo.get(id(each), each) for name, each in value.items()})
        else:
            copied[key] = _copy(value, memo)
    return copied


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError):
        return value  # a lock, a file or the like, which can only be shared

"""A kernel's arguments and outputs, laid out in poisoned memory between guard zones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import Misbehaviour
from ..native.child import poison
from ..protocol import View
from ..torch_module.precision import OperatorMode
from ..unwritten import as_word

# In bytes. The one behind holds a whole stray tile, which would otherwise land in this process's own memory.
_FRONT, _BACK = 2**14, 2**20
_FENCED_ALLOCATIONS = 16
_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_SPARE_ROWS, _SPARE_CHANNELS = 5, 16


@dataclass
class _Fenced:
    name: str
    pattern: bytes
    words: Tensor  # the guard zones too
    tensor: Tensor

    @classmethod
    def around(cls, name: str, pattern: bytes, like: Tensor, device: torch.device | str) -> "_Fenced":
        """With the shape and strides of `like`, and a storage of its own, as a fresh tensor has."""
        size = like.untyped_storage().nbytes()
        words = torch.full([(_FRONT + size + _BACK) // 2], as_word(pattern), dtype=torch.int16, device=device)
        storage = words.untyped_storage()[_FRONT : _FRONT + size]
        tensor = words.new_empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())
        return cls(name, pattern, words, tensor)

    @property
    def body(self) -> Tensor:
        return self.words[_FRONT // 2 : -_BACK // 2]

    def overrun(self) -> str | None:
        zones = self.words[: _FRONT // 2], self.words[-_BACK // 2 :]
        if all(int(bound) == as_word(self.pattern) for zone in zones for bound in zone.aminmax()):
            return None
        before, after = (zone.cpu().numpy().tobytes() for zone in zones)
        return poison.overrun(self.name, before, after, self.pattern)


def can_watch(function: object) -> bool:
    """Under a mode, older releases of torch would run a compiled kernel eagerly."""
    return hasattr(OperatorMode, "ignore_compile_internals") or not hasattr(function, "get_compiler_config")


class Memory(OperatorMode):
    """For one call. While it is entered, what the kernel allocates is poisoned and fenced too."""

    supports_higher_order_operators = True

    def __init__(self, device: str, *, poisons: bool) -> None:
        super().__init__()
        self.device, self.poisons = device, poisons
        self._arguments: list[tuple[_Fenced, Tensor]] = []
        self._allocations: list[_Fenced] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled kernel would run eagerly."""
        return True

    def argument(self, name: str, values: Tensor, view: View | None, time_axis: int) -> Tensor:
        fenced = _Fenced.around(name, poison.SPARE, _laid_out(values, view, time_axis), self.device)
        fenced.tensor.copy_(values)
        self._arguments.append((fenced, fenced.body.clone()))
        return fenced.tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        if name not in _EMPTY | _ZEROS or type(result) is not Tensor or result.is_meta or result.is_sparse:
            return result
        if result.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64) or not result.numel():
            return result
        if not self.poisons:
            return result.zero_()
        if len(self._allocations) == _FENCED_ALLOCATIONS:
            return result if name in _ZEROS else result.fill_(torch.nan)
        fenced = _Fenced.around(f"a tensor {list(result.shape)} that it made", poison.GUARD, result, result.device)
        fenced.body.fill_(0 if name in _ZEROS else as_word(poison.UNWRITTEN))
        self._allocations.append(fenced)
        return fenced.tensor

    def check(self, outputs: Sequence[Tensor]) -> None:
        for fenced in (*self._allocations, *(fenced for fenced, _ in self._arguments)):
            if overrun := fenced.overrun():
                raise Misbehaviour(f"it {overrun}")
        for fenced, original in self._arguments:
            if any(output.data_ptr() == fenced.tensor.data_ptr() for output in outputs):
                # It works in place, so only the memory between the values must be as it was.
                untouched = _Fenced.around("", poison.SPARE, fenced.tensor, self.device)
                untouched.tensor.copy_(fenced.tensor)
                if not torch.equal(fenced.body, untouched.body):
                    raise Misbehaviour(f"it wrote to memory that lies between the values of the view {fenced.name}")
            elif not torch.equal(fenced.body, original):
                raise Misbehaviour(f"it changed its argument {fenced.name}, and did not return it")


def _laid_out(values: Tensor, view: View | None, time_axis: int) -> Tensor:
    """An empty tensor of the same shape, with the strides and the storage that the view would have."""
    shape = list(values.shape)
    if view is None:
        return torch.empty(shape, dtype=values.dtype, device="meta")
    if view == "transposed":
        shape[-3], shape[-2] = shape[-2], shape[-3]
        return torch.empty(shape, dtype=values.dtype, device="meta").transpose(-3, -2)
    if view == "sliced":
        shape[time_axis] += _SPARE_ROWS
    else:
        shape[-1] = 2 * shape[-1] + _SPARE_CHANNELS * (view == "packed")
    whole = torch.empty(shape, dtype=values.dtype, device="meta")
    if view == "sliced":
        return whole.narrow(time_axis, 0, values.shape[time_axis])
    return whole[..., ::2] if view == "strided" else whole.narrow(-1, _SPARE_CHANNELS, values.shape[-1])

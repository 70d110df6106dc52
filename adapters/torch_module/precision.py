"""Running a module's operators in another precision."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)
_PROMOTED = dict.fromkeys((*HALF, torch.float32), torch.float64) | {torch.complex64: torch.complex128}
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)
_VALUES_AT_ONCE, _FEWEST_COLUMNS = 2**19, 128  # of a weight: about what a core's cache holds


class OperatorMode(TorchDispatchMode):
    """Hands every primitive operator to `run`."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # composite operators then arrive whole
            with self:
                result = func.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return self.run(func, args, dict(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operator imports the compiler, which takes longer than a small check."""
        return False


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_floating_point():
        return tensor.to(dtype)
    return _promote(tensor) if dtype == torch.float64 else tensor


def blur(tensor: Tensor, eps: float) -> Tensor:
    """Each value up or down by half a rounding step. Zero and one are taken to be exact."""
    if not tensor.is_floating_point():
        return tensor
    signs = torch.randint(2, tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor) * 2 - 1
    return torch.where(tensor.abs() == 1, tensor, tensor * (1 + signs * eps / 2))


@contextmanager
def promoted(blur_by: float = 0.0, weights: Container[int] = ()) -> Iterator[None]:
    """Everything in float64. `.double()` is not enough, since most decoders cast back to float32 somewhere.

    `blur_by` applies to the half-precision tables that a decoder keeps where no copy can reach them.
    `weights` are the addresses of the matrices that were left narrow, and are widened a piece at a time.
    """
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", enabled=False), _Promotion(blur_by, weights):
            yield
    finally:
        torch.set_default_dtype(default)


class _Promotion(OperatorMode):
    def __init__(self, blur_by: float, weights: Container[int]) -> None:
        super().__init__()
        self.blur_by, self.weights = blur_by, weights

    def _is_weight(self, value: Any) -> bool:
        is_narrow = self.weights and isinstance(value, Tensor) and value.dtype in _PROMOTED
        return bool(is_narrow) and value.untyped_storage().data_ptr() in self.weights

    def _widened(self, value: Any) -> Any:
        is_table = self.blur_by and getattr(value, "dtype", None) in HALF and not self._is_weight(value)
        return blur(value.double(), self.blur_by) if is_table else _promote(value)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") in _PROMOTED:
            kwargs["dtype"] = _PROMOTED[kwargs["dtype"]]
        if func in _PRODUCTS and self._is_weight(args[-1]):
            return _by_columns(func, [*map(self._widened, args[:-1]), args[-1]], kwargs, Tensor.double)
        if func in _LOOKUPS and self._is_weight(args[0]):
            return func(*args, **kwargs).double()
        if not func._schema.is_mutable and not func.is_view:
            args = list(map(self._widened, args))
        if func.__name__.startswith("_grouped_mm"):
            return _grouped_product(*args, **kwargs)
        return func(*args, **kwargs)


def _promote(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _PROMOTED:
        return value.to(_PROMOTED[value.dtype])
    return value


def _grouped_product(rows: Tensor, matrices: Tensor, offs: Tensor) -> Tensor:
    """Each expert's rows times its matrix, which torch has no float64 kernel for."""
    *groups, spare = rows.tensor_split(offs.tolist())
    products = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    return torch.cat([*products, spare.new_zeros(len(spare), matrices.shape[-1])])


class TiesByIndex(OperatorMode):
    """Takes the first of equal values. torch leaves that open, and rounding parts them by chance."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[int] = set()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return (self._top_k if func is aten.topk.default else func)(*args, **kwargs)

    def _top_k(self, values: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        if k < values.shape[dim]:
            self.sizes.add(values.shape[dim])
        keys = values.bfloat16() if values.is_floating_point() else values
        first = keys.argsort(stable=True, dim=dim, descending=largest).narrow(dim, 0, k).contiguous()
        return values.gather(dim, first), first


class FastHalfProducts(OperatorMode):
    """Half-precision matrix products as float32 products rounded once.

    That is what torch's own kernels compute, but on most CPUs they take 7 to 40 times as long.
    """

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in _PRODUCTS or args[0].dtype not in HALF or len({arg.dtype for arg in args}) > 1:
            return func(*args, **kwargs)
        left, right = args[-2:]
        if left.shape[-2] < 3 and right.ndim == 2 and right.stride(0) == 1:
            return func(*args, **kwargs)  # the one layout that torch is quick on
        return _by_columns(func, args, kwargs, Tensor.float)


def _by_columns(func: Any, args: Any, kwargs: dict[str, Any], widen: Callable[[Tensor], Tensor]) -> Tensor:
    """A product in a wider dtype, with only a little of its right side widened at a time. It has the left's dtype."""
    *added, left, right = args
    result = left.new_empty(*left.shape[:-1], right.shape[-1])
    left, columns = widen(left), max(_FEWEST_COLUMNS, _VALUES_AT_ONCE // max(1, right.shape[-2]))
    for start in range(0, right.shape[-1], columns):
        part = (..., slice(start, start + columns))
        terms = [widen(term.expand(result.shape)[part]) for term in added]
        result[part] = func(*terms, left, widen(right[part]), **kwargs)
    return result

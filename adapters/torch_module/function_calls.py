"""Identifying and intercepting calls of torch functions, for sites that have no module to hook.

A call is identified by its Python stack and not by its operator index, because the operators that one function
dispatches vary with dtype, shape and memory layout.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import interception
from .interception import Arguments, Enter, Leave, intercepting
from .tensors import first_float, replaced, tensors_in

_ADAPTER_PACKAGE = __name__.rsplit(".", 2)[0]


class CallLocation(NamedTuple):
    function: str
    stack: tuple[tuple[str, int], ...]  # the subject's function names and line numbers, innermost first


class CallKey(NamedTuple):
    location: CallLocation
    occurrence: int


class Tap(NamedTuple):
    call: CallKey
    argument_index: int | None = None  # among its tensor arguments; None: its result


class Boundary(NamedTuple):
    site_name: str
    is_start: bool


@dataclass(frozen=True)
class FunctionTaps:
    """The calls whose results or arguments are the inputs and outputs of sites."""

    boundaries: Mapping[Tap | None, Sequence[Boundary]]  # None: the decoder's own input
    call_counts: Mapping[CallLocation, int]  # in the traced pass

    @property
    def site_names(self) -> set[str]:
        return {boundary.site_name for boundaries in self.boundaries.values() for boundary in boundaries}


class FunctionCallMode(TorchFunctionMode):
    """Passes each of the subject's calls to `run_call`, which must make it."""

    def __init__(self, run_call: Callable[[CallKey, Callable[..., Any], Arguments], Any]) -> None:
        super().__init__()
        self._run_call = run_call
        self.call_counts: Counter[CallLocation] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (stack := _get_subject_stack()):
            return func(*args, **(kwargs or {}))
        location = CallLocation(getattr(func, "__name__", type(func).__name__).strip("_"), stack)
        key = CallKey(location, self.call_counts[location])
        self.call_counts[location] += 1
        return self._run_call(key, func, (args, kwargs or {}))


def _get_subject_stack() -> tuple[tuple[str, int], ...]:
    """Return the frames below the adapter's call. Of torch's, which vary with the hooks, only `forward` counts."""
    stack = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module_name, function_name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module_name in (__name__, interception.__name__):
            continue
        if module_name.startswith(_ADAPTER_PACKAGE):
            break
        if function_name == "forward" or not module_name.startswith("torch."):
            stack.append((function_name, frame.f_lineno))
    return tuple(stack)


@contextmanager
def intercept_boundaries(
    root: nn.Module, method: str, taps: FunctionTaps, site_names: set[str], enter: Enter, leave: Leave
) -> Iterator[Counter[CallLocation]]:
    """Call `enter` and `leave` as if each site were a module. Yields the number of calls at each location."""

    def cross_boundaries(tap: Tap | None, value: Any) -> Tensor:
        for name, is_start in taps.boundaries.get(tap, ()):
            if name in site_names:
                value = enter(name, root, ((value,), {}))[0][0] if is_start else leave(name, value)
        return value

    def handle_input(name: str, module: nn.Module, arguments: Arguments) -> Arguments:
        if None not in taps.boundaries or (value := first_float(arguments)) is None:
            return arguments
        return replaced(arguments, value, cross_boundaries(None, value))

    def update_in_place(tap: Tap, value: Tensor) -> None:
        """The caller of an in-place function ignores the tensor that is returned."""
        if (replacement := cross_boundaries(tap, value)) is not value:
            value.copy_(replacement)

    def run_call(key: CallKey, function: Callable[..., Any], arguments: Arguments) -> Any:
        for index, argument in enumerate(tensors_in(arguments)):
            update_in_place(Tap(key, index), argument)
        result = function(*arguments[0], **arguments[1])
        if (value := first_float(result)) is not None:
            update_in_place(Tap(key), value)
        return result

    with intercepting({"": root}, handle_input, method=method), FunctionCallMode(run_call) as mode:
        yield mode.call_counts

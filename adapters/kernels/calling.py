"""One call of a kernel: its arguments placed, its memory watched, and a refusal told from a fault."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ..devices import can_compute
from ..errors import AdapterError, Misbehaviour, Refused, describe, is_out_of_memory
from ..probing import is_explicit, raised_by
from ..protocol import KernelArguments, KernelTraits, View
from ..torch_module.execution import always_compiling, attention_backend
from ..unwritten import unwritten
from .memory import Memory, can_watch

Allocations = Literal["poisoned", "zeroed", "unwatched"]


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    traits: KernelTraits
    layout: str
    must_group: bool  # otherwise an exception on grouped heads only says that it has none

    @property
    def __name__(self) -> str:
        name = getattr(self.function, "__name__", "<lambda>")
        return self.traits.kind if name == "<lambda>" else name


@dataclass(frozen=True)
class Caller:
    kernel: Kernel
    dtype: torch.dtype
    device: str
    sdpa: str | None

    def call(self, arguments: KernelArguments, views: Mapping[str, View]) -> list[Tensor]:
        try:
            return self._watched_if_possible(arguments, views)
        except (Misbehaviour, Refused, AdapterError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if self._is_refusal(error, arguments, views):
                raise Refused(f"The kernel's own check refuses it: {describe(error)}.") from None
            heads = {each.shape[2] for each in arguments.values() if isinstance(each, Tensor) and each.ndim == 4}
            if len(heads) > 1 and not self.kernel.must_group and can_compute(self.device):
                reason = f"On grouped heads it raises {describe(error)}. To demand them, give grouped=True."
                raise Refused(reason) from None
            raise

    def _is_refusal(self, error: Exception, arguments: KernelArguments, views: Mapping[str, View]) -> bool:
        """Its own assert or raise, and about the shapes rather than any values."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not is_explicit(error) or frame.f_globals.get("__name__", "").startswith(("triton.", "decodercheck.")):
            return False
        ones = {name: torch.ones_like(each) if isinstance(each, Tensor) else each for name, each in arguments.items()}
        return type(raised_by(partial(self._watched_if_possible, ones, views, "zeroed"))) is type(error)

    def _watched_if_possible(
        self, arguments: KernelArguments, views: Mapping[str, View], allocations: Allocations = "poisoned"
    ) -> list[Tensor]:
        """Some of torch, such as causal_lower_right, raises whenever allocations are watched, and only then."""
        watched = partial(self._once, arguments, views, allocations)
        try:
            return watched()
        except RuntimeError:
            if not can_compute(self.device) or raised_by(watched) is None:
                raise
        return self._once(arguments, views, "unwatched")

    def prepared(self, arguments: KernelArguments) -> Callable[[], object]:
        """The bare call, on arguments that are already in place."""
        placed = [self._arranged(value) for value in arguments.values()]
        given = [each.to(self.device).contiguous() if isinstance(each, Tensor) else each for each in placed]
        return partial(self.kernel.function, *given)

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), always_compiling(), attention_backend(self.sdpa) if self.sdpa else nullcontext():
            yield

    def _arranged(self, value: Tensor | float | None) -> Tensor | float | None:
        """In the kernel's dtype and layout."""
        if not isinstance(value, Tensor):
            return value
        value = value.to(self.dtype) if value.is_floating_point() else value
        return value.permute(*map("bthd".index, self.kernel.layout)) if value.ndim == 4 else value

    def _once(self, arguments: KernelArguments, views: Mapping[str, View], allocations: Allocations) -> list[Tensor]:
        memory = Memory(self.device, poisons=allocations == "poisoned")

        def placed(name: str, value: Tensor | float | None) -> Tensor | float | None:
            if not isinstance(value, Tensor):
                return value
            time_axis = self.kernel.layout.index("t") if value.ndim == 4 else 1
            return memory.argument(name, value, views.get(name), time_axis)

        given = [placed(name, self._arranged(value)) for name, value in arguments.items()]
        is_watched = allocations != "unwatched" and can_watch(self.kernel.function)
        with self.running(), memory if is_watched else nullcontext():
            result = self.kernel.function(*given)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        outputs = outputs[: 2 if self.kernel.traits.kind == "add_norm" else 1]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise AdapterError(f"{self.kernel.__name__} returned {type(result).__name__}. Return the output tensor.")
        memory.check(outputs)
        assert isinstance(given[0], Tensor)
        return [self._copied_out(output, given[0], is_sum=index > 0) for index, output in enumerate(outputs)]

    def _copied_out(self, output: Tensor, first: Tensor, *, is_sum: bool) -> Tensor:
        dtype = torch.float32 if is_sum and output.dtype == torch.float32 else first.dtype  # a stream may stay wide
        got = f"{output.dtype} {list(output.shape)} on {output.device}"
        if got != (expected := f"{dtype} {list(first.shape)} on {first.device}"):
            raise Misbehaviour(f"it returned {'a sum of ' * is_sum}{got}, expected {expected}")
        output = output.to("cpu", copy=True)
        output = output.permute(*map(self.kernel.layout.index, "bthd")) if output.ndim == 4 else output
        if missing := unwritten(output):
            raise Misbehaviour(f"it {missing}")
        return output

"""Timing a kernel, on arguments that are already on its device."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from ..errors import Unsupported
from ..protocol import Session
from ..timing import Phase, Timer, Usage, allocated_by

if TYPE_CHECKING:
    from .adapter import KernelAdapter

HEADS = 8


class KernelTimer(Timer):
    """Its decoding step is one token, which in attention sees the whole prompt."""

    adapter: "KernelAdapter"

    def _start(self) -> Session:
        raise Unsupported("A kernel holds no cache.")

    @cached_property
    def _calls(self) -> dict[Phase, Callable[[], object]]:
        kernel, (batch, prompt, _) = self.adapter.traits.kernel, self.shape
        assert kernel
        sample = self.adapter.sample
        calls: dict[Phase, Callable[[], object]] = {}
        calls["prefill"] = self.adapter.caller.prepared(sample(kernel.sizes[0], prompt, batch, HEADS))
        if kernel.length_multiple == 1 and (kernel.kind != "attention" or kernel.longest_past != 0):
            step, keys = sample(kernel.sizes[0], 1, batch, HEADS), sample(kernel.sizes[0], prompt + 1, batch, HEADS)
            step = {name: keys[name] if name in "kv" else value for name, value in step.items()}
            calls["decode"] = self.adapter.caller.prepared(step)
        return calls

    @property
    def phases(self) -> dict[Phase, Callable[[], float]]:
        return {phase: call for phase, call in super().phases.items() if phase in self._calls}

    def prefill(self) -> float:
        return self._time("prefill")

    def decode(self) -> float:
        return self._time("decode")

    def _time(self, phase: Phase) -> float:
        call = self._calls[phase]
        with self.adapter.caller.running(), self.stopwatch:
            call()
        return self.stopwatch.read()

    def usage(self) -> dict[Phase, Usage]:
        device = self.adapter.traits.device
        return {phase: Usage(allocated_by(call, device)[0] or None) for phase, call in self.phases.items()}

    @property
    def notes(self) -> list[str]:
        kernel = self.adapter.traits.kernel
        assert kernel
        size = f"a width of {kernel.sizes[0]}" if "norm" in kernel.kind else f"{HEADS} heads of {kernel.sizes[0]}"
        return [f"Timed on {size}. Its peak memory leaves out its arguments."]

"""Timing native code, inside its own process: the call alone, until its device is idle."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from ..protocol import Session
from ..timing import PARTS, Mark, Part, Phase, Shape, Timer, Usage, seconds_by_part
from .calls import NativeSession, whole_pass
from .child.abi import INPUT
from .engine import Instance
from .taps import KINDS

if TYPE_CHECKING:
    from .adapter import NativeAdapter


class NativeTimer(Timer):
    adapter: "NativeAdapter"
    waits = False

    def __init__(self, adapter: "NativeAdapter", shape: Shape, instance: Instance) -> None:
        self._instance = instance
        super().__init__(adapter, shape)

    def _start(self) -> Session:
        if self._instance.stopwatch is None:
            self._instance = replace(self._instance, stopwatch=self.stopwatch)
        return NativeSession(self.adapter.engine, self._instance, self.shape.batch)

    def _call(self, x: Tensor, session: Session | None) -> None:
        session.step(x) if session else whole_pass(self.adapter.engine, self._instance, x)

    def usage(self) -> dict[Phase, Usage]:
        self._instance, peaks = replace(self._instance), {}  # created anew, so that all its memory is counted
        for phase, call in self.phases.items():
            call()
            peaks[phase] = self.adapter.engine.peak_bytes()
        return {phase: Usage(peak, self._seconds_by_part(phase)) for phase, peak in peaks.items()}

    def _seconds_by_part(self, phase: Phase) -> dict[Part, float] | None:
        self._instance = replace(self._instance, marks=[])
        marks: list[Mark] = []
        total = 0.0
        for call in self.calls_to_watch(phase):
            self._instance.marks = []
            total += call()
            tapped = [(now, KINDS.get(name, ""), side) for now, name, side in self._instance.marks]
            marks += [(now, PARTS[kind], side == INPUT) for now, kind, side in tapped if kind in PARTS]
        return seconds_by_part(marks, total)

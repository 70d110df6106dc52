"""Timing a module: its own call alone, with its inputs and outputs on its device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from ..protocol import Session
from ..timing import PARTS, Mark, Part, Phase, Shape, Timer, Usage, allocated_by, seconds_by_part
from . import packed
from .insides import Insides
from .observing import intercepting_sites
from .session import ModuleSession

if TYPE_CHECKING:
    from .adapter import ModuleAdapter

Passing = TypeVar("Passing")
_ROOM_IN = 64  # static caches round their length up


class ModuleTimer(Timer):
    adapter: "ModuleAdapter"

    def __init__(self, adapter: "ModuleAdapter", shape: Shape, insides: Insides | None) -> None:
        adapter = adapter.fresh()
        room = -(-(shape.prompt + shape.steps) // _ROOM_IN) * _ROOM_IN
        adapter.limit(length=min(room, adapter.traits.limits.length or room))  # which sizes a static cache
        adapter.around_call = self._around_call
        self._insides = insides
        self._marks: list[Mark] | None = None
        super().__init__(adapter, shape)

    @property
    def notes(self) -> list[str]:
        dynamic = "It is compiled for varying shapes, since the check calls it with several."
        return super().notes + [dynamic] * ("torch.compile" in (self.adapter.traits.runtime or ""))

    def _around_call(self) -> AbstractContextManager[None]:
        return self.stopwatch if self._marks is None else self._marking(self._marks)

    def _call(self, x: Tensor, session: Session | None) -> None:
        if isinstance(session, ModuleSession):
            for chunk in x.split(1, 1) if self.adapter.convention.passes == "steps" else [x]:
                session.advance(chunk)
        else:
            self.adapter.call(x, None, self.memory)

    def usage(self) -> dict[Phase, Usage]:
        self._session, self.adapter = None, self.adapter.fresh()  # with no cache inside it yet
        state = self.adapter.state
        held = packed.stored_bytes([*state.parameters().values(), *state.constants().values()])
        peaks = {}
        for phase, call in self.phases.items():
            peak, kept = allocated_by(call, self.adapter.traits.device)
            peaks[phase], held = held + peak if peak else None, held + kept
        return {phase: Usage(peak, self._seconds_by_part(phase)) for phase, peak in peaks.items()}

    def _seconds_by_part(self, phase: Phase) -> dict[Part, float] | None:
        if not self._insides or any(block.opaque for block in self._insides.structure.blocks):
            return None
        marks: list[Mark] = []
        total = 0.0
        for call in self.calls_to_watch(phase):
            self._marks = marks
            total += call()
            self._marks = None
        return seconds_by_part(marks, total)

    @contextmanager
    def _marking(self, marks: list[Mark]) -> Iterator[None]:
        assert self._insides
        structure, module, calls = self._insides.structure, self.adapter.module, Counter[str]()
        known = [each for each in structure.sublayers if each.exit.kind in PARTS]
        starts = {(each.entry.name, each.entry.call): PARTS[each.exit.kind] for each in known}
        ends = {(each.exit.name, each.exit.call): PARTS[each.exit.kind] for each in known}
        norms = {norm.site.name for norm in structure.norms}

        def mark(name: str, passing: Passing, *, is_start: bool) -> Passing:
            parts: list[Part | None] = [(starts if is_start else ends).get((name, calls[name]))]
            parts.append("norms" if name in norms else None)
            marks.extend((self.stopwatch.now(), part, is_start) for part in parts if part)
            calls[name] += not is_start
            return passing

        def enter(name: str, _: object, arguments: Any) -> Any:
            return mark(name, arguments, is_start=True)

        names = norms | {name for name, _ in (*starts, *ends)}
        leave, method = partial(mark, is_start=False), self.adapter.convention.method
        with intercepting_sites(module, method, self._insides, names, enter, leave), self.stopwatch:
            yield

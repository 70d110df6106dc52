"""Timing every target at one shape, into a report's rows and gates."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import psutil

from ..adapters import Adapter
from ..adapters.errors import describe
from ..adapters.timing import Phase, Shape, Timer, Usage
from ..baseline import Earlier
from ..checker import Checker
from ..laws import matches
from ..reference import Spec
from ..reports import Latency, Report, Result, Verdict
from ..reports.latency import Ratio, Shares
from . import drift
from .gate import Gate
from .machine import yardsticks
from .prediction import predict, sized_spec
from .sampling import TIGHT, Series, sample
from .settings import Settings
from .statistics import percentile

Value = TypeVar("Value")
Gated = tuple[Latency, Gate | None]
_GATE_PATIENCE = 4  # times the seconds for a row
_CONFIRMATIONS = 3
_LEAST_STEPS = 48  # so that a stall in every fourth step shows in every part of the run


@dataclass(frozen=True)
class Contender:
    name: str
    dtype: str
    adapter: Adapter
    conformance: Verdict
    spec: Spec | None
    earlier: Earlier | None

    @classmethod
    def of(cls, checker: Checker, results: Sequence[Result]) -> "Contender":
        """A failure that was expected is still a failure."""
        statuses = {result.status for result in results}
        is_wrong = any(result.evidence or matches(result.law, checker.options.xfail) for result in results)
        verdict: Verdict = "fail" if is_wrong else "error" if "error" in statuses or "pass" not in statuses else "pass"
        subject = checker.subject
        return cls(checker.name, checker.dtype, subject.adapter, verdict, sized_spec(subject), checker.expected.earlier)


class _Broke(Exception):
    def __init__(self, contender: Contender, error: Exception) -> None:
        self.contender, self.error = contender, error


def _as(contender: Contender, call: Callable[[], Value]) -> Value:
    try:
        return call()
    except Exception as error:
        raise _Broke(contender, error) from error


class Stage:
    def __init__(self, contenders: Sequence[Contender], settings: Settings, report: Report) -> None:
        self.contenders, self.settings, self.report = contenders, settings, report
        self._yardsticks = yardsticks([each.adapter.traits for each in contenders])

    def time(self, shape: Shape) -> None:
        """A target that raises gets an error, and the others are timed without it."""
        running = list(self.contenders)
        while running:
            try:
                return self._time(shape, running)
            except _Broke as broke:
                running = [each for each in running if each is not broke.contender]
                self.report.results.append(
                    _not_timed(broke.contender, shape, f"It raised {describe(broke.error).rstrip('.')}.")
                )
        return None

    def _time(self, shape: Shape, running: Sequence[Contender]) -> None:
        timers = [_as(each, partial(each.adapter.timer, shape)) for each in running]
        phases = [phase for phase in timers[0].phases if all(phase in timer.phases for timer in timers)]
        rows = {phase: self._confirmed(partial(self._rows, phase, shape, running, timers)) for phase in phases}
        for index, (contender, timer) in enumerate(zip(running, timers, strict=True)):
            own = {phase: rows[phase][index] for phase in phases}
            _add_resources(contender, timer, {phase: row for phase, (row, _) in own.items()})
            stored = contender.earlier.latency if contender.earlier else ()
            wanted = {row.phase for row in stored if (row.batch, row.prompt) == shape[:2]}
            for phase in wanted.union(*(each.phases for each in timers)) - timer.phases.keys():
                self.report.results.append(_not_timed(contender, shape, f"It has no {phase} to compare.", phase))
            for row, gate in own.values():
                self.report.latency.append(row)
                if gate and self.settings.gate:
                    self.report.results.append(gate.result(row))
                elif self.settings.gate and contender.earlier:
                    reason = f"{contender.earlier.file} has no {row.phase} at this shape. Write it again."
                    self.report.results.append(_not_timed(contender, shape, reason, row.phase))

    def _confirmed(self, measure: Callable[[], list[Gated]]) -> list[Gated]:
        """A busy spell can outlast a row. Against a baseline, a row that does not hold is measured again."""
        end = time.monotonic() + _GATE_PATIENCE * self.settings.seconds * len(self.contenders)
        attempts = [[each] for each in measure()]

        def is_open(tries: list[Gated]) -> bool:
            statuses = [gate.status for _, gate in tries if gate and gate.drift and not gate.incomparable]
            if not statuses or "pass" in statuses or statuses[-_CONFIRMATIONS:] == ["fail"] * _CONFIRMATIONS:
                return False
            return statuses[-1] == "fail" or time.monotonic() < end

        while self.settings.gate and any(open_rows := list(map(is_open, attempts))):
            for tries, again, is_wanted in zip(attempts, measure(), open_rows, strict=True):
                tries += [again] * is_wanted
        return [tries[-1] for tries in attempts]

    def _rows(self, phase: Phase, shape: Shape, running: Sequence[Contender], timers: Sequence[Timer]) -> list[Gated]:
        """Each with the gate that decides on it, if one does."""
        calls = [partial(_as, each, timer.phases[phase]) for each, timer in zip(running, timers, strict=True)]
        series = [Series(call, _LEAST_STEPS * (phase == "decode")) for call in calls]
        sticks, settings = {name: Series(call) for name, call in self._yardsticks.items()}, self.settings

        def beside_first() -> dict[int, Gate]:
            others = range(1, len(running)) if running[0] is self.contenders[0] else ()
            return {index: Gate(running[0].name, series[index].over(series[0]), settings.limit) for index in others}

        def patience() -> float:
            decides = settings.gate and not running[0].earlier
            return _GATE_PATIENCE * (decides and not all(gate.is_settled for gate in beside_first().values()))

        sample(series, sticks, settings.seconds * len(running), patience)
        rows, beside = [], beside_first()
        for index, contender in enumerate(running):
            row = _row(contender, phase, shape, series[index], sticks)
            stored = self._against_baseline(contender, row)
            gates = filter(None, (beside.get(index), stored))
            row.ratios = [Ratio(to=gate.to, value=gate.ratio.value, interval=gate.ratio.interval) for gate in gates]
            rows.append((row, stored if contender.earlier else beside.get(index)))
        return rows

    def _against_baseline(self, contender: Contender, row: Latency) -> Gate | None:
        if not (earlier := contender.earlier) or not (then := earlier.row(row.phase, row.batch, row.prompt)):
            return None
        difference = drift.difference(then, earlier.environment.machine, row, self.report.environment.machine)
        return Gate(earlier.file, drift.ratio(row, then), self.settings.limit, drift.explained(row, then), difference)


def _row(contender: Contender, phase: Phase, shape: Shape, series: Series, yardsticks: Mapping[str, Series]) -> Latency:
    samples = [1000 * seconds for seconds in series.samples]
    p50, p90, p99 = (percentile(samples, share) for share in (0.5, 0.9, 0.99))
    loose = f"The median's interval is wider than {TIGHT:.0%}. Quieten the machine, or raise --max-seconds."
    return Latency(
        subject=contender.name,
        dtype=contender.dtype,
        device=contender.adapter.traits.device,
        phase=phase,
        batch=shape.batch,
        prompt=shape.prompt,
        kernel_size=kernel.sizes[0] if (kernel := contender.adapter.traits.kernel) else None,
        conformance=contender.conformance,
        p50_ms=p50.value,
        p50_interval_ms=p50.interval,
        p90_ms=p90.value if p90.interval else None,
        p90_interval_ms=p90.interval,
        p99_ms=p99.value if p99.interval else None,
        p99_interval_ms=p99.interval,
        tokens_per_second=shape.batch * (shape.prompt if phase == "prefill" else 1) / series.typical_mean,
        samples=len(samples),
        warmups=series.warmups,
        quartiles_ms=series.quartiles_ms,
        yardsticks_ms={name: each.quartiles_ms for name, each in yardsticks.items()},
        computing_share=1 if psutil.Process().children() else series.computing_share,
        notes=[loose] * (p50.width > TIGHT),
    )


def _add_resources(contender: Contender, timer: Timer, rows: dict[Phase, Latency]) -> None:
    notes, (batch, prompt, _) = list(timer.notes), timer.shape
    try:
        usage = timer.usage()
    except Exception as error:  # the times stand without it
        usage = {}
        notes.append(f"Measuring its memory and parts raised {describe(error)}.")
    for phase, row in rows.items():
        row.peak_bytes, seconds = usage.get(phase, Usage())
        if seconds:
            row.shares = Shares(**{str(part): each / sum(seconds.values()) for part, each in seconds.items()})
        length, is_step = prompt + (phase == "decode"), phase == "decode" and timer.has_cache
        if is_step:
            row.cache_speedup = rows["prefill"].p50_ms / row.p50_ms
        if contender.spec:
            dtype = contender.adapter.traits.dtype
            row.predicted_bytes = predict(
                contender.spec, dtype, batch, 1 if is_step else length, length * timer.has_cache
            )
        row.notes += notes


def _not_timed(contender: Contender, shape: Shape, reason: str, phase: str = "timing") -> Result:
    statement = f"It must be timed at batch {shape.batch}, prompt {shape.prompt}."
    return Result(
        law=f"latency.{phase}",
        statement=statement,
        subject=contender.name,
        dtype=contender.dtype,
        status="error",
        reason=reason,
    )

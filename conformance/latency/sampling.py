"""Taking samples: several targets in turns, after a warm-up, until the answer is clear."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, cycle, pairwise
from statistics import fmean, median

import numpy as np

from .statistics import Estimate, percentile

TIGHT = 0.03  # the width of the median's interval, over the median
RATIO_CONFIDENCE = 0.999  # it is looked at many times, and in many rows
_TURN_SECONDS = 0.01
_YARDSTICK_SHARE = 0.15  # of the time
_LEAST_ROUNDS, _LEAST_SECONDS = 12, 0.5
_WARMUP_SECONDS, _WARMUP_GAIN, _MOST_WARMUPS = 0.05, 1.05, 20
_STALL = 1.05
_LOOK_AGAIN_AFTER = 1.1  # times the rounds


class Series:
    """One call's seconds, by turn."""

    def __init__(self, call: Callable[[], float], least_samples: int = 0) -> None:
        self._call, self.least_samples = call, least_samples
        self.turns: list[list[float]] = []
        self.warmups = 0
        self._is_brief = False
        self._computed = self._passed = 0.0

    @property
    def samples(self) -> list[float]:
        return [seconds for turn in self.turns for seconds in turn]

    @property
    def median(self) -> Estimate:
        return percentile(self.samples, 0.5)

    @property
    def quartiles_ms(self) -> tuple[float, float, float]:
        low, middle, high = np.quantile([1000 * fmean(turn) for turn in self.turns], (0.25, 0.5, 0.75)).tolist()
        return low, middle, high

    @property
    def _means(self) -> list[float]:
        """Of equal parts of the run."""
        ends = [len(self.turns) * part // _LEAST_ROUNDS for part in range(_LEAST_ROUNDS + 1)]
        return [fmean(chain(*self.turns[start:end])) for start, end in pairwise(ends)]

    @property
    def typical_mean(self) -> float:
        """It counts a stall that keeps coming back, as when a cache grows, and not a few interruptions."""
        return median(self._means)

    def over(self, other: "Series") -> Estimate:
        """Turn by turn, so that whatever slows both cancels; or in longer parts, if only those show a stall."""
        by_turn = [median(ours) / median(theirs) for ours, theirs in zip(self.turns, other.turns, strict=True)]
        by_part = [ours / theirs for ours, theirs in zip(self._means, other._means, strict=True)]
        fine, coarse = (percentile(ratios, 0.5, RATIO_CONFIDENCE) for ratios in (by_turn, by_part))
        return coarse if coarse.interval and coarse.interval[0] > fine.value * _STALL else fine

    def warm_up(self, seconds: float) -> None:
        """Until it stops getting faster. The first call may compile, so it is not compared."""
        self._call()
        self.warmups, before = 1, float("inf")
        for _ in range(_MOST_WARMUPS):
            calls = self._run_for(seconds)
            self.warmups += len(calls)
            self._is_brief = median(calls) < _TURN_SECONDS
            if median(calls) * _WARMUP_GAIN > before:
                return
            before = median(calls)

    def take_turn(self, seconds: float, *, is_cold: bool) -> None:
        if is_cold and self._is_brief:  # other work has pushed it out of the processor's caches
            self._call()
        start, computed = time.perf_counter(), time.thread_time()
        self.turns.append(self._run_for(seconds))
        self._computed += time.thread_time() - computed
        self._passed += time.perf_counter() - start

    @property
    def computing_share(self) -> float:
        return min(self._computed / self._passed, 1)

    def _run_for(self, seconds: float) -> list[float]:
        end, calls = time.perf_counter() + seconds, [self._call()]
        while time.perf_counter() < end:
            calls.append(self._call())
        return calls

    @property
    def unsettled_turns(self) -> int:
        """How many at the start were all slower than it is now, as when a warm-up pauses for a while."""
        medians = [median(turn) for turn in self.turns]
        now = median(medians[-max(3, len(medians) // 4) :])
        slower = next(index for index, seconds in enumerate(medians) if seconds <= now * _WARMUP_GAIN)
        return slower + (slower > 0)  # and the turn in which it settled

    def forget(self, count: int) -> None:
        self.warmups += sum(map(len, self.turns[:count]))
        del self.turns[:count]


def _rounds(targets: Sequence[Series], yardsticks: Mapping[str, Series]) -> Iterator[None]:
    """Always in one order, since a target that ran twice in a row would find the caches warmer than the others do."""
    start, on_yardsticks, last = time.perf_counter(), 0.0, None
    followers = cycle(targets)
    follower = next(followers)
    while True:
        for series in targets:
            now = time.perf_counter()
            if series is follower and on_yardsticks <= _YARDSTICK_SHARE * (now - start):
                for last in yardsticks.values():
                    last.take_turn(_TURN_SECONDS / 2, is_cold=True)
                on_yardsticks, follower = on_yardsticks + time.perf_counter() - now, next(followers)
            series.take_turn(_TURN_SECONDS, is_cold=series is not last)
            last = series
        yield


def sample(
    targets: Sequence[Series], yardsticks: Mapping[str, Series], seconds: float, patience: Callable[[], float]
) -> None:
    """Until every median is tight or `seconds` have passed, and for at least `patience()` times as long."""
    gc.collect()  # or the garbage of a check would be collected inside a sample
    for series in (*targets, *yardsticks.values()):
        series.warm_up(_WARMUP_SECONDS if series in targets else 0)
    start, next_look = time.perf_counter(), _LEAST_ROUNDS
    for _ in _rounds(targets, yardsticks):
        rounds, elapsed = len(targets[0].turns), time.perf_counter() - start
        if elapsed < min(_LEAST_SECONDS, seconds) or rounds < (next_look if elapsed < seconds else _LEAST_ROUNDS):
            continue
        unsettled = max(series.unsettled_turns for series in targets)
        for series in (*targets, *yardsticks.values()):
            series.forget(unsettled * len(series.turns) // rounds)
        rounds -= unsettled
        is_loose = any(series.median.width > TIGHT for series in targets)
        has_enough = rounds >= _LEAST_ROUNDS and all(len(each.samples) >= each.least_samples for each in targets)
        if has_enough and elapsed >= seconds * max(patience(), is_loose):
            return
        next_look = max(_LEAST_ROUNDS, int(rounds * _LOOK_AGAIN_AFTER) + 1)

"""Timing a subject's calls, and saying where their time and memory go."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from .devices import can_compute
from .errors import Unsupported

if TYPE_CHECKING:
    from .protocol import Adapter, Session

Phase = Literal["prefill", "decode"]
Part = Literal["norms", "attention", "feed_forward", "other"]
Mark = tuple[float, Part, bool]  # when a part started (True) or ended
PARTS: dict[str, Part] = {
    "norm": "norms",
    "self-attention": "attention",
    "cross-attention": "attention",
    "feed-forward": "feed_forward",
}
_WATCHED_CALLS = 3
_SOURCE_LENGTH = 32


class Shape(NamedTuple):
    batch: int
    prompt: int
    steps: int  # after so many, decoding starts again from the prompt


class Usage(NamedTuple):
    peak_bytes: int | None = None
    seconds: dict[Part, float] | None = None


class Stopwatch:
    """Adds up the time that it is open, from an idle device to an idle device."""

    def __init__(self, device: str) -> None:
        self._device, self._seconds = None if device == "cpu" else torch.device(device), 0.0
        self.laps = 0

    def __enter__(self) -> None:
        self._start = self.now()

    def __exit__(self, *_: object) -> None:
        self.add(self.now() - self._start)

    def now(self) -> float:
        if self._device:
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        self.laps += 1

    def read(self) -> float:
        """And start again from zero."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds


class Timer:
    """One subject at one shape. This one times the protocol's calls whole, with any copies that they make."""

    waits = True  # for the device, through torch; other runtimes do so themselves

    def __init__(self, adapter: "Adapter", shape: Shape) -> None:
        self.adapter, self.shape = adapter, shape
        device = adapter.traits.device
        self.stopwatch = Stopwatch(device if self.waits and can_compute(device) else "cpu")
        width = adapter.traits.memory_width
        self.memory = self._normal(shape.batch, _SOURCE_LENGTH, width) if width else None
        self._session: Session | None = None
        self._past = 0
        try:
            self._start()
            self.has_cache = True
        except Unsupported:
            self.has_cache = False

    def prefill(self) -> float:
        """The seconds that the prompt takes, on an empty cache."""
        if self.has_cache:
            self._session = None  # or two caches would be held at once
            self._session, self._past = self._start(), 0
        return self._feed(self.shape.prompt)

    def decode(self) -> float:
        """The seconds that the next token takes. With no cache, that is a whole pass."""
        if not self.has_cache:
            return self._feed(self.shape.prompt + 1)
        if self._past in (0, self._x.shape[1]):
            self.prefill()
        return self._feed(self._past + 1)

    @property
    def phases(self) -> dict[Phase, Callable[[], float]]:
        return {"prefill": self.prefill, "decode": self.decode}

    def usage(self) -> dict[Phase, Usage]:
        """Measured in calls of their own, since watching slows them."""
        return {}

    def calls_to_watch(self, phase: Phase) -> Iterator[Callable[[], float]]:
        """A few, each of which does nothing but that phase."""
        self.prefill()
        for _ in range(min(_WATCHED_CALLS, self.shape.steps)):
            yield self.phases[phase]

    @property
    def notes(self) -> list[str]:
        notes = ["It has no cache, so each token takes a whole pass."] * (not self.has_cache)
        notes += [f"The source has {_SOURCE_LENGTH} positions."] * (self.memory is not None)
        return notes + ["Its adapter has no timer, so any copies that it makes are timed too."] * (type(self) is Timer)

    def _feed(self, end: int) -> float:
        x = self._x[:, self._past : end].clone()
        self.stopwatch.read()
        self._call(x, self._session)
        self._past = end if self._session else 0
        return self.stopwatch.read()

    def _start(self) -> "Session":
        return self.adapter.session(self.shape.batch, self.memory)

    def _call(self, x: Tensor, session: "Session | None") -> None:
        with torch.no_grad(), self.stopwatch:
            session.step(x) if session else self.adapter.forward(x, None, self.memory)

    @cached_property
    def _x(self) -> Tensor:
        """Tokens from all over the vocabulary, so that every expert gets some."""
        traits, grid = self.adapter.traits, (self.shape.batch, self.shape.prompt + self.shape.steps)
        if not traits.vocab:
            return self._normal(*grid, traits.input_width or 0)
        ids = torch.tensor([token for token in range(traits.vocab) if token not in traits.limits.reserved_ids])
        return ids[torch.randint(len(ids), grid, generator=torch.Generator())]

    def _normal(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=torch.Generator()).to(self.adapter.traits.dtype)


def allocated_by(call: Callable[[], object], device: str) -> tuple[int, int]:
    """The most bytes that torch had allocated for it at once, and how many stayed allocated."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before, torch.cuda.memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    totals = [0, *accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
    return max(totals), totals[-1]


def seconds_by_part(marks: Iterable[Mark], total: float) -> dict[Part, float] | None:
    """A norm inside a sublayer counts as a norm. None unless attention could be told apart."""
    seconds: dict[Part, float] = dict.fromkeys(PARTS.values(), 0.0)
    running: set[Part] = set()
    before = 0.0
    for now, part, starts in marks:
        if running:
            seconds[next(each for each in seconds if each in running)] += now - before
        (running.add if starts else running.discard)(part)
        before = now
    if not seconds["attention"]:
        return None
    return seconds | {"other": max(total - sum(seconds.values()), 0.0)}

"""How long a decoder took, as plain data."""

from typing import Literal

from pydantic import BaseModel, PositiveFloat

Phase = Literal["prefill", "decode"]
Interval = tuple[float, float]
Quartiles = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class Ratio(BaseModel):
    """A row's time over another's, so above 1 is slower."""

    to: str  # the first target, or the baseline's file
    value: float
    interval: Interval | None = None


class Bytes(BaseModel):
    weights: int
    activations: int
    cache: int

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.cache


class Shares(BaseModel):
    """Of the time, adding up to 1."""

    attention: float
    feed_forward: float
    norms: float
    other: float  # such as the embedding and the head


class Latency(BaseModel):
    """One phase of one subject at one shape. A percentile or interval that the samples cannot support is null."""

    subject: str
    dtype: str
    device: str
    phase: Phase
    batch: int
    prompt: int
    kernel_size: int | None = None  # of a head, or of a norm
    conformance: Literal["pass", "fail", "error"]
    p50_ms: PositiveFloat
    p50_interval_ms: Interval | None = None
    p90_ms: float | None = None
    p90_interval_ms: Interval | None = None
    p99_ms: float | None = None
    p99_interval_ms: Interval | None = None
    tokens_per_second: float
    samples: int
    warmups: int
    cache_speedup: float | None = None  # over recomputing the prompt
    peak_bytes: int | None = None
    predicted_bytes: Bytes | None = None
    shares: Shares | None = None
    ratios: list[Ratio] = []
    quartiles_ms: Quartiles  # of the means of its turns, which show how it wandered
    yardsticks_ms: dict[str, Quartiles] = {}  # the same for fixed work, timed between those turns
    computing_share: float = 1  # of its time, as opposed to waiting; 1 where other processes may do the work
    notes: list[str] = []

    @property
    def shape(self) -> str:
        return f"batch {self.batch}, prompt {self.prompt}"

"""Percentiles and their confidence intervals. Nothing is assumed of the distribution."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
_RUNS = 10


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None: there are too few samples for one

    @property
    def width(self) -> float:
        """As a share of the value."""
        return (self.interval[1] - self.interval[0]) / self.value if self.interval and self.value else math.inf


def percentile(samples: Sequence[float], share: float, confidence: float = CONFIDENCE) -> Estimate:
    """Its interval lies between two of the samples, which are in the order in which they were taken."""
    values, count, tail = np.asarray(samples), len(samples), (1 - confidence) / 2
    value = float(np.quantile(values, share))
    if max(share, 1 - share) ** count > tail:  # all of them could too easily lie on one side of it
        return Estimate(value, None)
    spread = NormalDist().inv_cdf(1 - tail) * math.sqrt(count * share * (1 - share) * _clustering(values > value))
    ranks = [max(math.floor(count * share - spread) - 1, 0), min(math.ceil(count * share + spread), count - 1)]
    low, high = np.sort(values)[ranks].tolist()
    return Estimate(value, (low, high))


def _clustering(above: np.ndarray) -> float:
    """How many samples are worth one independent sample. A machine is slow for spells, not for single calls."""
    size = len(above) // _RUNS
    if size < 2 or not above.var():
        return 1.0
    runs = above[-size * _RUNS :].reshape(_RUNS, size).mean(1)
    return max(1.0, float(size * runs.var(ddof=1) / above.var()))

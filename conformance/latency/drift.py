"""Comparing a time with a stored one, when the machine itself may have changed in between."""

import math

from ..reports import Latency, Machine
from ..reports.latency import Quartiles
from .statistics import Estimate

_SPREADS = 2  # times the distance from the median to a quartile
_MARGIN, _CACHE_MARGIN = 2, 3
_LEAST_WAVERING = 0.01  # a few turns may agree by luck


def ratio(now: Latency, then: Latency) -> Estimate:
    """Each run is one draw of a level that wanders, so more samples do not narrow the interval."""
    value = now.quartiles_ms[1] / then.quartiles_ms[1]
    (below_now, above_now), (below_then, above_then) = _spreads(now.quartiles_ms), _spreads(then.quartiles_ms)
    down, up = math.hypot(below_now, above_then), math.hypot(above_now, below_then)
    return Estimate(value, (value * math.exp(-_SPREADS * down), value * math.exp(_SPREADS * up)))


def explained(now: Latency, then: Latency) -> tuple[float, float]:
    """The least and the most ratio that the machine alone could give, going by the fixed work in both runs."""
    ratios = []
    for name in now.yardsticks_ms.keys() & then.yardsticks_ms.keys():
        change = now.yardsticks_ms[name][1] / then.yardsticks_ms[name][1]
        least, most = sorted(_following(row, name) for row in (now, then))
        if name.startswith("cache") and change > 1:  # products suffer more from losing a cache than a plain read does
            most *= _CACHE_MARGIN
        ratios += [change**least, change**most]
    return min(ratios, default=1), max([1, *ratios])  # a time that has not grown is never called a slowdown


def _following(row: Latency, yardstick: str) -> float:
    """From 0 to 1. A time that is spent waiting, or holds steady while a yardstick wavers, does not depend on it."""
    wavering = max(sum(_spreads(row.yardsticks_ms[yardstick])), _LEAST_WAVERING)
    steadiness = sum(_spreads(row.quartiles_ms)) / wavering
    return min(1, _MARGIN * steadiness, _MARGIN * row.computing_share)


def _spreads(quartiles: Quartiles) -> tuple[float, float]:
    low, middle, high = quartiles
    return math.log(middle / low), math.log(high / middle)


def difference(then: Latency, there: Machine | None, now: Latency, here: Machine | None) -> str | None:
    if then.kernel_size != now.kernel_size:
        return f"The kernels' first sizes differ: {then.kernel_size} and {now.kernel_size}."
    if now.device.startswith("cuda") and not (here and here.gpu):
        return "torch cannot name the GPU, so the machines may differ."
    if there == here and then.device.partition(":")[0] == now.device.partition(":")[0]:
        return None
    return (
        f"The machines differ: that ran on {then.device} ({there or 'not stated'}), and this on {now.device} ({here})."
    )

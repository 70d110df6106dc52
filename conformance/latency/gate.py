"""Whether a time has grown. A gate holds, fails, or says why it cannot tell."""

import math
from dataclasses import dataclass

from ..reports import Latency, Result, Status
from ..reports.wording import figure
from .sampling import TIGHT
from .statistics import Estimate


@dataclass(frozen=True)
class Gate:
    """It tells no slowdown from one of twice the `limit`, and draws the line between them."""

    to: str
    ratio: Estimate
    limit: float  # such as 0.05
    drift: tuple[float, float] | None = None  # between two runs: the least and the most ratio that the machine explains
    incomparable: str | None = None

    @property
    def status(self) -> Status:
        if self.incomparable or not self.ratio.interval:
            return "error"
        (low, high), (faster, slower) = self.ratio.interval, self.drift or (1, 1)
        if self.ratio.value / math.sqrt(faster * slower) > 1 + self.limit:
            return "fail" if low / slower > 1 + self.limit / 2 else "error"
        return "pass" if high / faster < 1 + 2 * self.limit else "error"

    @property
    def is_settled(self) -> bool:
        """More samples would not change it."""
        if not self.ratio.interval or self.status == "error":
            return False
        return self.ratio.width < TIGHT or not self.ratio.interval[0] < 1 + self.limit < self.ratio.interval[1]

    def result(self, row: Latency) -> Result:
        unit = "A prefill" if row.phase == "prefill" else "A decoding step"
        return Result(
            law=f"latency.{row.phase}",
            statement=f"{unit} at {row.shape} must not take over {100 * self.limit:g}% longer.",
            subject=row.subject,
            dtype=row.dtype,
            status=self.status,
            reason=None if self.status == "pass" else self._reason(row),
            longest=row.prompt,
        )

    def _reason(self, row: Latency) -> str:
        interval = self.ratio.interval
        found = f"Its time is {self.ratio.value - 1:+.1%} on {self.to}"
        found += f" ({interval[0] - 1:+.1%} to {interval[1] - 1:+.1%})" if interval else ""
        found += f", with a median of {figure(row.p50_ms)} ms."
        if self.status == "fail":
            return found
        if self.incomparable:
            return f"{found} {self.incomparable} Take a baseline here, or time both versions in one run."
        if self.drift is None:
            return f"{found} The noise is too high to tell. Quieten the machine, or raise --max-seconds."
        drift = max(self.drift, key=lambda each: abs(math.log(each))) - 1
        machine = f", and the machine alone may account for {drift:+.0%}" * (abs(drift) > self.limit / 2)
        return f"{found} The noise is too high to tell{machine}. Time both versions in one run, or on a quiet machine."

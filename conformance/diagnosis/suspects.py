"""Finding the suspect, and the amount of it, that leaves the least of an error unexplained."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.devices import CheckedLookups
from ..causes import Explanation
from ..faults import FAULTS, Fault

CLEAR = 3  # times rounding, for an error to have a signature
_EXACT = 1e-4  # of the error
_LEFT_OVER = 0.02  # what a signature may leave unexplained, besides rounding
_AT_MOST = 0.35  # with rounding
_STEPS, _NUDGE = 8, 1e-2


@dataclass(frozen=True)
class Suspect:
    fault: Fault
    amount: Any
    layer: int | None
    when_warm: bool = False  # on a warm cache alone
    only: str = ""  # the one part of the block, by name

    @classmethod
    def all_of(cls, fault: Fault, layer: int | None, *, when_warm: bool = False) -> list["Suspect"]:
        return [cls(fault, each, layer, when_warm) for each in getattr(fault.part, "amounts", [None]) if fault.cause]

    @contextmanager
    def planted(self, module: nn.Module) -> Iterator[None]:
        with (
            self.fault.planted(module, self.layer, self.amount, when_warm=self.when_warm, only=self.only),
            CheckedLookups() if torch.cuda.is_initialized() else nullcontext(),
        ):
            yield

    @property
    def explanation(self) -> Explanation:
        assert self.fault.cause
        measure = getattr(self.fault.part, "measure", None)
        details = [measure and measure.format(self.amount), "on a warm cache only" * self.when_warm]
        return Explanation(self.fault.cause, ", ".join(filter(None, details)) or None)


Left = Callable[[Suspect], Tensor | None]  # what a suspect leaves of the error; None if it cannot be tried


def is_explained(left: Tensor | None, size: float, noise: float) -> bool:
    return left is not None and bool(left.norm() <= min(_LEFT_OVER * size + 2 * noise, _AT_MOST * size))


def suspects_in(part: type) -> list[Suspect]:
    return [each for fault in FAULTS.values() if fault.original is part for each in Suspect.all_of(fault, None)]


def best_explanation(suspects: Iterable[Suspect], left: Left, size: float, noise: float) -> Explanation | None:
    best = closest(suspects, left, size)
    return best[0].explanation if best and is_explained(best[1], size, noise) else None


def closest(suspects: Iterable[Suspect], left: Left, size: float) -> tuple[Suspect, Tensor] | None:
    nearest: dict[type, tuple[Suspect, Tensor]] = {}
    for suspect in suspects:
        rest = left(suspect)
        if rest is None or not rest.isfinite().all():
            continue
        if rest.norm() < _EXACT * size:
            return suspect, rest
        if suspect.fault.part not in nearest or rest.norm() < nearest[suspect.fault.part][1].norm():
            nearest[suspect.fault.part] = suspect, rest
    free = [each for each in nearest.values() if isinstance(each[0].amount, float)]
    fitted = [_refined(*each, left) for each in free]
    # A free amount fits a little better by chance, so it must do much better than a fault that has none.
    ranked = [(each[1].norm(), each) for each in nearest.values()] + [(2 * each[1].norm(), each) for each in fitted]
    return min(ranked, key=lambda each: each[0])[1] if ranked else None


def _refined(suspect: Suspect, rest: Tensor, left: Left) -> tuple[Suspect, Tensor]:
    """Gauss-Newton on the amount's logarithm: project what is left onto the way that the amount moves it."""
    for _ in range(_STEPS):
        nudged = left(replace(suspect, amount=suspect.amount * math.exp(_NUDGE)))
        if nudged is None or not (slope := (rest - nudged) / _NUDGE).norm() > 0:
            break
        step = float((rest @ slope / (slope @ slope)).clamp(-2, 2))
        other = replace(suspect, amount=suspect.amount * math.exp(step))
        if (less := left(other)) is None or not less.norm() < rest.norm():
            break
        is_settled = less.norm() > 0.9 * rest.norm()
        suspect, rest = other, less
        if is_settled:
            break
    return suspect, rest

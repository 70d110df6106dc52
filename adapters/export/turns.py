"""The sizes past which a branch that a trace has frozen would go the other way."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

_DOUBLINGS = [2**power for power in range(2, 21)]


class Sizes(NamedTuple):
    batch: int
    length: int
    past: int


@dataclass
class Turns:
    lengths: set[int] = field(default_factory=set)
    batches: set[int] = field(default_factory=set)

    def look_for(self, holds: Callable[[Sizes], bool]) -> None:
        """As a pass grows, as decoding goes on, and as rows are added."""
        with suppress(ZeroDivisionError):
            self.lengths |= _turn(lambda size: holds(Sizes(2, size, 0)))
            self.lengths |= _turn(lambda size: holds(Sizes(2, 1, size - 1)))
            self.batches |= _turn(lambda size: holds(Sizes(size, 3, 2)))


def _turn(holds: Callable[[int], bool]) -> set[int]:
    usual = holds(_DOUBLINGS[0])
    other = next((size for size in _DOUBLINGS if holds(size) != usual), None)
    if other is None:
        return set()
    return {bisect_left(range(other), True, other // 2, key=lambda size: holds(size) != usual) - 1}

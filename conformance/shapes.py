"""The structures that Hypothesis draws. Once for a seed, as that costs more than a small law's calls do."""

from functools import lru_cache
from typing import NamedTuple

import hypothesis
from hypothesis import strategies


class Shape(NamedTuple):
    length: int
    cuts: list[int]
    left: tuple[int, ...]  # pads, by row
    right: tuple[int, ...]


@lru_cache(maxsize=8)
def draw_shapes(seed: int, count: int) -> list[Shape]:
    shapes: list[Shape] = []

    # Every bound is below 100. Above that, Hypothesis mixes in constants from whichever modules are
    # loaded, and the same seed would give different cases in different programs.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.integers(1, 4), strategies.integers(1, 40), strategies.data())
    def draw(batch: int, length: int, data: strategies.DataObject) -> None:
        places = strategies.integers(0, length - 1)
        pads = strategies.tuples(*[strategies.just(0) | places] * batch)
        cuts = data.draw(strategies.lists(places, min_size=1, max_size=5))
        shapes.append(Shape(length, cuts, data.draw(pads), data.draw(pads)))

    draw()
    return shapes[1 : count + 1]  # the first is the simplest, which the boundaries cover

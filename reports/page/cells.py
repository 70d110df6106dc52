"""How a picture's cells are drawn: a class for the mark, and a level from 0 to 10 for the size."""

import math
from typing import NamedTuple

from ..picture import BROKEN, FREE, HELD, MISSING, Line, Picture

_CLASSES = {FREE: "free", HELD: "held", BROKEN: "broken", MISSING: "missing"}
_LEVELS = 10
_DECADES = {"influence": 2, "error": 8}  # below the largest size, before a cell is at its faintest


class Cell(NamedTuple):
    column: str
    mark: str
    level: int
    size: str


def largest(picture: Picture) -> float:
    return max((size for line in picture.lines for size in line.sizes if isinstance(size, float)), default=0.0)


def of(picture: Picture, line: Line) -> list[Cell]:
    top = largest(picture)

    def level(size: float | str | None) -> int:
        if isinstance(size, str):
            return _LEVELS
        if not size or size < 0:
            return 0
        return max(1, round(_LEVELS * (1 + (math.log10(size) - math.log10(top)) / _DECADES[picture.kind])))

    return [
        Cell(column, _CLASSES[mark], level(size), f"{size:.3g}" if isinstance(size, float) else size or "")
        for column, size, mark in zip(picture.columns, line.sizes, line.marks, strict=True)
    ]


def scale(picture: Picture) -> str:
    means = "Shades" if picture.kind == "influence" else "Bars"
    span = f"{means} are logarithmic, over {_DECADES[picture.kind]} decades up to {largest(picture):.3g}"
    return f"{span} times the output's RMS." if largest(picture) else ""


def key(picture: Picture) -> list[tuple[str, str]]:
    """The classes of the cells that it has, with their meanings."""
    if picture.kind == "error":
        meanings = {"held on": "within the law", "broken on": "breaks the law", "free off": "not compared"}
    else:
        meanings = {
            "free on": "moves, and may",
            "held on": "moves, as it must",
            "held off": "must not move, and does not",
        }
        meanings |= {"broken on": "moves, and must not", "missing off": "must move, and does not"}
    drawn = [cell for line in picture.lines for cell in of(picture, line)]
    used = {f"{cell.mark} {'on' if cell.level or (picture.kind == 'error' and cell.size) else 'off'}" for cell in drawn}
    return [(name, meaning) for name, meaning in meanings.items() if name in used]

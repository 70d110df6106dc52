"""What a failure looks like, as a grid of plain data."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, model_validator

FREE, HELD, BROKEN, MISSING = ".", "-", "X", "?"


def _spelt_out(value: object) -> object:
    """JSON has no number for NaN or infinity."""
    return str(abs(value)) if isinstance(value, float) and not math.isfinite(value) else value


Size = Annotated[float | Literal["nan", "inf"] | None, BeforeValidator(_spelt_out)]


class Line(BaseModel):
    """A row of cells. Each has a size relative to the output's RMS, null if it was not measured, and a mark.

    The marks are `.` where the law asks nothing, `-` where it holds, `X` where the size breaks it,
    and `?` where it asks for an influence and there is none.
    """

    label: str
    sizes: list[Size]
    marks: str


class Picture(BaseModel):
    """`influence`: how far each column's input moves each line's output. `error`: each line's error by position."""

    kind: Literal["influence", "error"]
    case: str  # the one measured, which is often larger than the smallest
    across: str  # what the columns are
    down: str  # what the lines are
    columns: list[str]
    lines: list[Line]
    notes: list[str] = []  # such as what was cropped or binned

    @model_validator(mode="after")
    def _is_a_grid(self) -> "Picture":
        for line in self.lines:
            if {len(line.sizes), len(line.marks)} != {len(self.columns)} or line.marks.strip(".-X?"):
                raise ValueError("Each line needs a size and one of the marks . - X ? for every column.")
        return self

    @property
    def shows_a_breach(self) -> bool:
        return any(mark in line.marks for line in self.lines for mark in (BROKEN, MISSING))

"""Relative positions depend on distances alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from .. import floors
from ..adapters import Unsupported
from ..adapters.protocol import Layout
from ..cases import Plan
from ..claims import Claim, Close, Floor, Output, rms
from ..trial import Trial, steady_length
from .registry import law

_FAR = 5000  # float16 cannot count past 2,048


def _room(trial: Trial) -> int:
    """The largest shift inside the limits."""
    subject = trial.subject
    with suppress(Unsupported):  # a position argument that raises fails here, whatever the scheme
        trial.adapter.arranged(Layout(shift=torch.zeros(1, dtype=torch.long)))
    scheme = subject.declared("positions")
    if not (scheme in ("rope", "alibi", "none") if scheme else subject.traits.relative_positions):
        raise Unsupported("Its positions are not declared to be relative. If they are, give them in --spec.")
    wanted = min(filter(None, (_FAR, subject.declared("max_length"), steady_length(subject))))
    room = trial.adapter.farthest(wanted) - trial.case.length
    if room < 1:
        raise Unsupported("It takes no positions past the length of the call.")
    return room


def _with_float32_angles(trial: Trial, output: Output, end: int) -> Output:
    """An angle of up to `end` radians, rounded to float32, is off by up to `end` rounding steps of a unit."""

    def floor() -> Floor:
        # A float64 copy keeps tables that were rounded to the dtype, and a shift reads other rows of them.
        plain = floors.of_dtype(output.values, trial.subject.eps) if trial.case.wide else output.floor()
        return Floor(plain.size + rms(output.values) * end * floors.FLOAT32_EPS, f"{plain.source}, and float32 angles")

    return replace(output, floor=floor)


@law("position.shift", Plan(min_length=2, regimes=("random",), reach="short", other_lengths=True))
def shift(trial: Trial) -> Iterator[Claim]:
    """Relative positions must ignore a shift that all the tokens of a row share, near or far."""
    room, rows = _room(trial), torch.arange(trial.case.batch)

    def shifted(by: torch.Tensor) -> Output:
        return trial.forward(replace(trial.inputs, layout=Layout(shift=by)))

    # The floor is that of the unshifted call, or angles that lose precision would excuse themselves.
    unshifted = shifted(0 * rows)
    for most in dict.fromkeys([min(room, 3), min(room, 300), room]):
        expected = _with_float32_angles(trial, unshifted, most + trial.case.length)
        yield Close(shifted((most - rows).clamp(min=0)), expected, f"shifted by up to {most:,}")

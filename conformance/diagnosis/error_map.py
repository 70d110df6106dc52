"""A law's error at each position: by site where its claims name sites, and otherwise as layers are added."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..adapters import Unsupported
from ..claims import THRESHOLD, Close, Holds, Identical, Output, distance, rms
from ..examination import examine
from ..reports.picture import BROKEN, FREE, HELD, Line, Picture
from ..subject import Subject
from ..trial import Trial
from .stand_ins import with_only
from .symptoms import Symptom

_COLUMNS, _LINES = 32, 12


class _Cell(NamedTuple):
    position: int
    size: float
    is_broken: bool


def error_map(subject: Subject, symptom: Symptom, layer: int | None) -> Picture | None:
    """`layer` is the first wrong one."""
    if symptom.finding.floor_source == "the bit width":  # a mean over all positions
        return None
    found, notes = _cells_by_label(subject, symptom), []
    if not (broken := [index for index, cells in enumerate(found.values()) if any(each.is_broken for each in cells)]):
        return None
    if len(found) > _LINES:
        start = max(0, min(broken[0] - _LINES // 3, len(found) - _LINES))
        notes.append(f"Cropped to {_LINES} of {len(found)} comparisons.")
        found = dict(list(found.items())[start : start + _LINES])
    elif layer is not None and symptom.finding.site is None and not symptom.is_not_finite:
        with suppress(Unsupported):
            if shallower := dict(_by_depth(subject, symptom, layer)):
                found = shallower | {"all layers" + f", {label}" * (len(found) > 1): found[label] for label in found}
                notes.append("A line that ends at a layer has the later layers silenced.")
    length = 1 + max(cell.position for cells in found.values() for cell in cells)
    step = math.ceil(length / _COLUMNS)
    if step > 1:
        notes.append(f"Each column has the worst of {step} positions, from the one named.")
    if symptom.case.batch > 1:
        notes.append("Each position has the worst of the rows that were compared.")
    starts = range(0, length, step)
    return Picture(
        kind="error",
        case=symptom.described(subject),
        across="position",
        down="what was compared",
        columns=[str(start) for start in starts],
        lines=[_line(label, cells, starts) for label, cells in found.items()],
        notes=notes,
    )


def _by_depth(subject: Subject, symptom: Symptom, first_wrong: int) -> Iterator[tuple[str, list[_Cell]]]:
    """Each depth costs a copy of the weights, so only the two on either side of the fault are run."""
    every = subject.adapter.structure().sublayers
    if symptom.law.plan.against and len(subject.oracle.decoder("own", wide=False).structure().sublayers) != len(every):
        return
    for last in range(max(first_wrong - 1, 0), first_wrong + 1):
        live = [index for index, each in enumerate(every) if (each.exit.layer or 0) <= last]
        if len(live) < len(every):
            found = _cells_by_label(with_only(subject, live), symptom)
            yield f"to layer {last}", [cell for cells in found.values() for cell in cells]


def _cells_by_label(subject: Subject, symptom: Symptom) -> dict[str, list[_Cell]]:
    trial, claims = Trial(subject, symptom.case), []
    for claim in symptom.law.claims(trial):
        if isinstance(claim, Holds) and not claim.fact:  # what follows it may rely on it
            break
        if isinstance(claim, Close):
            claims.append(claim)
    found: dict[str, list[_Cell]] = {}
    for claim in claims:
        if cells := _cells(claim, trial, symptom):
            found.setdefault(str(claim.site or claim.what or "the output"), []).extend(cells)
    return found


def _cells(claim: Close, trial: Trial, symptom: Symptom) -> list[_Cell]:
    observed, expected = claim.observed.values if isinstance(claim.observed, Output) else claim.observed, claim.expected
    if observed.shape != expected.values.shape:
        return []
    error, scale = distance(observed, expected.values), rms(expected.values)
    finite = error.isfinite()
    broken = ~finite
    if isinstance(claim, Identical) and not (symptom.finding.ratio or trial.subject.traits.routes):
        broken = error != 0
    else:
        alone = replace(symptom.law, claims=lambda _: [Close(observed[finite], expected[finite])])
        for ratios in examine(alone, trial).ratios.values():
            broken[finite] = ratios > THRESHOLD
    sizes = (error / scale).where(finite & (error != 0), error)
    return list(map(_Cell, *(each.flatten().tolist() for each in (expected.places[..., 1], sizes, broken))))


def _line(label: str, cells: Sequence[_Cell], starts: range) -> Line:
    worst: dict[int, _Cell] = {}
    for cell in sorted(cells, key=lambda cell: (cell.is_broken, math.inf if math.isnan(cell.size) else cell.size)):
        worst[cell.position // starts.step] = cell
    shown = [worst.get(column) for column in range(len(starts))]
    return Line(
        label=label,
        sizes=[float(f"{cell.size:.3g}") if cell else None for cell in shown],
        marks="".join(FREE if cell is None else BROKEN if cell.is_broken else HELD for cell in shown),
    )

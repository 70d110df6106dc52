"""The rows of a batch have no effect on one another."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..adapters.protocol import Layout
from ..cases import Plan
from ..claims import Claim, Close, Identical, Witness
from ..trial import Trial
from .cache import continues
from .registry import law

_RUNNING = Plan(cuts="steps", min_batch=2, regimes=("random",), reach="short", widen=True, optional=True)


@law("batch.rows", Plan(min_batch=2))
def rows(trial: Trial) -> Iterator[Claim]:
    """Other rows' tokens must not move a row's outputs."""
    inputs, before = trial.inputs, trial.forward(trial.inputs)
    for row in (0, trial.case.batch - 1):
        others = torch.arange(trial.case.batch) != row
        changed = trial.changed(inputs, others[:, None].expand_as(trial.positions))
        if inputs.memory is not None:
            changed = replace(changed, memory=torch.where(others[:, None, None], -inputs.memory, inputs.memory))
        after = trial.forward(changed)
        yield Identical(after[~others], before[~others], "among other rows")
        yield Witness(after.values[others], before.values[others])


@law(
    "batch.positions", Plan(min_batch=2, min_length=4, regimes=("random",), reach="short", effort="few", optional=True)
)
def check_row_positions(trial: Trial) -> Iterator[Claim]:
    """Other rows' position ids must not move a row's outputs."""
    # Repeated ids change distances, unlike a shift. The largest id, on which scaled RoPE depends, stays the same.
    # Both calls have repeats, since a decoder may take another code path for consecutive ids.
    for row in (0, trial.case.batch - 1):
        others = torch.arange(trial.case.batch) != row
        layouts = (Layout(positions=trial.positions.clamp(min=others[:, None] * first_id)) for first_id in (1, 2))
        before, after = (trial.forward(replace(trial.inputs, layout=layout)) for layout in layouts)
        yield Identical(after[~others], before[~others], "with other position ids in the other rows")
        yield Witness(after.values[others], before.values[others])


@law("batch.order", Plan(min_batch=2, regimes=("random",), reach="short", widen=True))
def order(trial: Trial) -> Iterator[Claim]:
    """Reordering the rows must only reorder the outputs."""
    rolled = torch.arange(trial.case.batch).roll(1)
    yield Close(trial.forward(trial.inputs.rows(rolled)), trial.forward(trial.inputs)[rolled], "one row further down")


@law("batch.alone", Plan(min_batch=2, widen=True))
def alone(trial: Trial) -> Iterator[Claim]:
    """A row alone must give the outputs that it has in a batch."""
    yield Close(trial.forward(trial.inputs.rows([-1])), trial.forward(trial.inputs)[-1:], "alone")


@law("batch.leave", _RUNNING)
def leave(trial: Trial) -> Iterator[Claim]:
    """When rows leave a running batch, the others must continue as they would have."""
    cut, staying = trial.case.cuts[0], torch.arange(trial.case.batch)
    staying = staying[staying % 3 != 0]
    session = trial.session(trial.inputs)
    trial.decode(trial.inputs.span(0, cut), [cut], session)
    session.reorder(staying)
    yield continues(trial, session, trial.inputs.rows(staying), cut, f"with only rows {staying.tolist()} left")


@law("batch.join", _RUNNING)
def join(trial: Trial) -> Iterator[Claim]:
    """When rows join a running batch, each must continue from its own past, longer or shorter."""
    case, traits, cut = trial.case, trial.subject.traits, trial.case.cuts[0]
    groups = slice(0, case.batch // 2), slice(case.batch // 2, None)
    # One group has had fewer tokens, where the decoder can tell each row its own position.
    lag = min(cut - (trial.subject.declared("prefix") or 1), case.length % 3)
    if not (traits.masks_padding and traits.aligns_padding):
        lag = 0
        trial.notes.append("Only pasts of one length are joined, as the decoder lacks a mask or position_ids.")
    lags = (0, lag) if case.batch % 2 == 0 else (lag, 0)
    pasts = [trial.inputs.rows(group).span(start, None) for group, start in zip(groups, lags, strict=True)]
    running = trial.session(pasts[0])
    newcomers = running.newcomers(len(pasts[1].x), pasts[1].copied(trial.dtype)[2])
    for session, past, start in zip((running, newcomers), pasts, lags, strict=True):
        trial.decode(past, [cut - start], session)
    running.join(newcomers)
    decoded, _ = trial.decode(trial.inputs.span(cut, None), [1] * (case.length - cut), running)
    for group, past, start, who in zip(groups, pasts, lags, ("running", "new"), strict=True):
        what = f"in the {who} rows, after a past of {cut - lags[1]} joined one of {cut - lags[0]}"
        yield Close(decoded[group], trial.forward(past)[:, cut - start :], what)

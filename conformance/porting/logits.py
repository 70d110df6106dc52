"""Logits that differ and still give the same distribution."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters import Adapter, Unsupported
from ..claims import THRESHOLD, Floor, Output, distance

SHIFTED = (
    "Its logits are the source's plus a constant at each position, which changes no probability. That is taken off."
)
_UNRELATED = 0.2  # a cosine


class Aligned(NamedTuple):
    observed: Tensor
    truth: Output
    notes: list[str]


def padding_note(ours: int, theirs: int) -> str:
    if ours > theirs:
        return f"Its vocabulary is padded from {theirs:,} to {ours:,}. Only the source's tokens are compared."
    return f"It has {ours:,} of the source's {theirs:,} tokens. The rest are padding, and are not compared."


def real_tokens(source: Adapter) -> int:
    """How many tokens a port must have: all but those that its tokenizer lacks, or whose embeddings are zeros."""
    counts = [source.traits.vocab or 0]
    with suppress(Unsupported):
        counts.append(source.count_tokens())
    with suppress(Unsupported):
        weights = source.named_weights()[0]
        tables = [weights[name] for name in source.structure().token_table & weights.keys()]
        counts += [int(each.any(1).nonzero().max()) + 1 for each in tables if len(each) == counts[0] and each.any()]
    return min(counts)


def aligned(observed: Tensor, truth: Output, vocab: int, eps: float) -> Aligned:
    """Cut to the `vocab` tokens that both have, and rid of a shift that rounding does not explain."""
    widths, notes = (observed.shape[-1], truth.values.shape[-1]), []
    if widths[0] != widths[1] and min(widths) >= vocab:
        observed, truth = observed[..., :vocab], replace(truth, values=truth.values[..., :vocab])
        notes.append(padding_note(*widths))
    if observed.shape != truth.values.shape or not observed.numel():
        return Aligned(observed, truth, notes)
    shift = observed.mean(-1, dtype=torch.float64) - truth.values.mean(-1, dtype=torch.float64)
    if not (shift.abs() > THRESHOLD * truth.floor().size).any():
        return Aligned(observed, truth, notes)
    # Larger logits are rounded more coarsely.
    floor = Floor(torch.fmax(truth.floor().size, shift.abs() * eps / 2), truth.floor().source)
    observed, truth = observed - shift[..., None], replace(truth, floor=lambda: floor)
    # Any error has a mean, which is no shift to speak of.
    is_shift = bool(shift.abs().median() > THRESHOLD * distance(observed, truth.values).median())
    is_shift |= bool((distance(observed, truth.values) <= THRESHOLD * floor.size).all())
    return Aligned(observed, truth, notes + [SHIFTED] * is_shift)


def are_unrelated(ours: Tensor, theirs: Tensor) -> bool:
    """Whether neither's logits say anything of the other's."""
    width = min(ours.shape[-1], theirs.shape[-1])
    a, b = (each[..., :width].double().nan_to_num(0, 0, 0) for each in (ours, theirs))
    a, b = ((each - each.mean(-1, keepdim=True)).flatten() for each in (a, b))
    return bool(a @ b < _UNRELATED * a.norm() * b.norm())

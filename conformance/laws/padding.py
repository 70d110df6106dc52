"""Pads, and other documents in the row, have no effect on real tokens."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import NotApplicable
from ..adapters.probing import SPECIAL_IDS
from ..adapters.protocol import Layout
from ..cases import Plan
from ..claims import Claim, Close, Identical, Moves, Witness
from ..trial import Inputs, Trial
from .registry import law

_BY_LENGTHS = Plan(
    min_batch=2, min_length=4, regimes=("random",), reach="short", effort="few", optional=True, other_lengths=True
)


@law("padding.contents", Plan(padding="any", regimes=("random", "own", "huge_scores")))
def contents(trial: Trial) -> Iterator[Claim]:
    """What the pads hold must not move a real token's output."""
    inputs = trial.inputs
    before, after = trial.forward(inputs), trial.forward(trial.changed(inputs, ~inputs.real))
    yield Identical(after[inputs.real], before[inputs.real], "with other pads")


@law("padding.amount", Plan(padding="aligned", widen=True, other_lengths=True))
def amount(trial: Trial) -> Iterator[Claim]:
    """A padded row must give the outputs that it gives with no pads."""
    case, padded = trial.case, trial.forward(trial.inputs)
    if not trial.subject.aligns_padding:
        trial.notes.append(
            "Pads on the left may shift positions, as the decoder takes no position_ids, so their amount is not "
            "checked. If they must not, give counts_pads = false in --spec."
        )
    for row, (left, right) in enumerate(zip(case.left, case.right, strict=True)):
        alone = replace(trial.inputs.rows([row]).span(left, case.length - right), keep=None)
        yield Close(trial.forward(alone), padded[row : row + 1, left : case.length - right], "without its pads")


@law("padding.ids", Plan(min_length=2, max_length=3, regimes=("random",), reach="short", effort="few", optional=True))
def ids(trial: Trial) -> Iterator[Claim]:
    """A token that the mask calls real must be seen, even if it has the id of a pad."""
    traits, inputs = trial.subject.traits, trial.inputs
    if not (traits.masks_padding and traits.vocab):
        raise NotApplicable("It applies to decoders that take tokens and a padding mask.")

    def real_and_masked(token: int) -> tuple[Tensor, Tensor]:
        x = inputs.x.masked_fill(trial.positions == 0, token)
        real, masked = (trial.forward(replace(inputs, x=x, keep=trial.positions >= pads)) for pads in (0, 1))
        return real.values[:, 1], masked.values[:, 1]

    ordinary = real_and_masked(int(inputs.x[0, 0]))
    yield Witness(*ordinary)
    if (ordinary[0] != ordinary[1]).any(-1).all():
        for token in sorted({*range(min(SPECIAL_IDS, traits.vocab)), *traits.pad_ids}):
            message = f"a first token of id {token} has the same effect whether the mask calls it real or a pad"
            yield Moves(*real_and_masked(token), message)


@law("padding.lengths", _BY_LENGTHS)
def check_lengths(trial: Trial) -> Iterator[Claim]:
    """A row that a lengths argument marks as padded on the right must give the outputs that it gives with no pads."""
    batch_size, length = trial.case.batch, trial.case.length
    # One row is full, since a decoder may size its mask by the largest length.
    lengths = torch.linspace(length, max(2, length // 2), batch_size).long()
    inputs = replace(trial.inputs, layout=Layout(lengths=lengths))
    outputs = {str(lengths.tolist()): trial.forward(inputs)}
    with suppress(RuntimeError, AssertionError, ValueError):  # pack_padded_sequence may require descending lengths
        reverse = torch.arange(batch_size).flip(0)
        outputs[str(lengths[reverse].tolist())] = trial.forward(inputs.rows(reverse))[reverse]
    for row in {0, batch_size - 1}:
        token_count = int(lengths[row])
        expected = trial.forward(trial.inputs.rows([row]).span(0, token_count))
        for order, padded in outputs.items():
            yield Close(padded[row : row + 1, :token_count], expected, f"with lengths {order}")


def _packed(trial: Trial) -> Inputs:
    """Odd rows hold the documents in the opposite order, so that the rows' boundaries differ."""
    sizes = torch.tensor(trial.case.chunks)
    orders = [torch.repeat_interleave(each) + 1 for each in (sizes, sizes.flip(0))]
    return replace(trial.inputs, layout=Layout(documents=torch.stack(orders)[torch.arange(trial.case.batch) % 2]))


@law("padding.documents", Plan(cuts="documents", regimes=("random", "huge_scores"), optional=True))
def documents(trial: Trial) -> Iterator[Claim]:
    """Other documents packed into its row must never move a document's outputs."""
    inputs = _packed(trial)
    before, numbers = trial.forward(inputs), inputs.layout.given["documents"]
    for number in range(2, len(trial.case.chunks) + 1):
        own = numbers == number
        after = trial.forward(trial.changed(inputs, ~own))
        yield Identical(after[own], before[own], "among other documents")
        yield Witness(after.values[~own], before.values[~own])


@law("padding.packed", Plan(cuts="documents", regimes=("random",), widen=True, optional=True))
def packed(trial: Trial) -> Iterator[Claim]:
    """A document packed into a row must give the outputs that it gives alone."""
    inputs, chunks = _packed(trial), trial.case.chunks
    together, rows = trial.forward(inputs), torch.arange(trial.case.batch)[:, None]
    for index in dict.fromkeys([len(chunks) - 1, 1]):
        starts = torch.where(rows % 2 == 0, sum(chunks[:index]), sum(chunks[index + 1 :]))
        own = rows, starts + torch.arange(chunks[index])
        yield Close(trial.forward(replace(trial.inputs, x=inputs.x[own])), together[own], "alone")

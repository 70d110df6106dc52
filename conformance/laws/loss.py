"""The loss that a decoder returns for labels agrees with its own logits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..adapters import Adapter, AdapterError, Misbehaviour, Unsupported
from ..adapters.probing import SPECIAL_IDS
from ..adapters.training import Mode, ModeRunner
from ..cases import Plan
from ..claims import Claim, Close, Floor, Holds, Output, rms
from ..trial import Trial
from . import gradients
from .registry import law

_FIT_LENGTH, _MAX_SHORT_LENGTH, _MAX_WEIGHTS = 5, 12, 1.5e8
_CLASS_COUNT = 3  # two changes of one label show whether the loss is linear in its logit
_IGNORE_INDICES = (-100, -1)
_RESOLUTION = 1e-5  # relative; an epsilon added to the count of labels has a smaller effect
_MAX_RESIDUAL = 1e-8  # relative; a loose fit could match an auxiliary term by chance


@dataclass(frozen=True)
class _Batch:
    """Inputs on which labels are varied. Terms that read no label, such as a z-loss, cancel in each difference."""

    adapter: Adapter
    runner: ModeRunner
    x: Tensor
    memory: Tensor | None
    classes: Tensor  # token ids
    choices: Tensor  # `[B, T]` or `[B, T - 1]`: each label's index in `classes`, or a negative ignore index
    seed: int

    def build_labels(self, offset: Tensor | int = 0) -> Tensor:
        return self.classes[(self.choices + offset) % _CLASS_COUNT].where(self.choices >= 0, self.choices)

    def compute_losses(self, labels: Tensor) -> Tensor:
        return self.runner.compute_losses(self.x, labels, self.memory, self.seed)[0]

    def compute_with_logits(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses, logits = self.runner.compute_losses(self.x, labels, self.memory, self.seed, needs_logits=True)
        assert logits is not None
        return losses, logits


@dataclass(frozen=True)
class _Convention:
    loss_index: int
    shift: int  # the label at position t is scored by the logits at t - shift
    applies_softmax_twice: bool
    weight: float  # of one label
    label_count: int  # in each row, when `weight` was measured


def _fit_convention(batch: _Batch, loss_index: int | None = None) -> _Convention:
    """From the middle and the last label of row 0, each changed alone to both other classes."""
    labels = batch.build_labels()
    (losses, logits), length = batch.compute_with_logits(labels), labels.shape[1]
    indices = torch.arange(labels.numel()).view_as(labels)
    changes = [(t, batch.build_labels(offset * (indices == t))) for t in (length // 2, length - 1) for offset in (1, 2)]
    observed = torch.stack([batch.compute_losses(other) - losses for _, other in changes]).T.reshape(-1, 2, 2)
    for shift, is_softmax in ((0, False), (1, False), (2, False), (0, True), (1, True)):
        scores = logits[0].softmax(-1) if is_softmax else logits[0]
        expected = torch.stack(
            [scores[t - shift, labels[0, t]] - scores[t - shift, other[0, t]] for t, other in changes]
        ).view(2, 2)
        weights = (observed * expected).sum(-1) / expected.square().sum(-1)
        residuals = (observed - weights[..., None] * expected).norm(dim=(1, 2))
        for index in range(len(losses)) if loss_index is None else [loss_index]:
            is_linear = residuals[index] <= _MAX_RESIDUAL * observed[index].norm()
            if is_linear and (loss_index is not None or weights[index, 0]):
                return _Convention(index, shift, is_softmax, float(weights[index, 0]), length - shift)
    raise Unsupported("No returned loss depends on each label through one logit alone, as a cross-entropy does.")


def _ignore_prompts(batch: _Batch, loss_index: int) -> _Batch | None:
    """With another count of leading labels ignored in each row. None if each ignore index raises or is a token."""
    row_count, length = batch.choices.shape
    is_prompt = torch.arange(length) < (length // 3 + 1 + torch.arange(row_count)[:, None]).clamp(max=length - 2)
    for ignore_index in _IGNORE_INDICES:
        masked = replace(batch, choices=batch.choices.masked_fill(is_prompt, ignore_index))
        labels = masked.build_labels()
        with suppress(Unsupported):
            wrapped = labels % (batch.adapter.traits.output_width or batch.adapter.traits.vocab or 1)
            loss, *as_tokens = (batch.compute_losses(ids)[loss_index] for ids in (labels, wrapped, labels.clamp(min=0)))
            if loss not in as_tokens:
                return masked
    return None


def _check_weights(trial: Trial, batch: _Batch, convention: _Convention, *, checks_gradient: bool) -> Iterator[Claim]:
    labels, shift = batch.build_labels(), convention.shift
    # A learned prefix scores the first label with logits that are not returned, so that label stays.
    other_labels = batch.build_labels((torch.arange(labels.shape[1]) >= shift).long())
    losses, logits = batch.compute_with_logits(labels)
    is_scored, log_probabilities = labels[:, shift:] >= 0, logits[:, : labels.shape[1] - shift].log_softmax(-1)
    terms, other_terms = (
        -log_probabilities.gather(-1, ids[:, shift:, None].clamp(min=0))[..., 0].where(is_scored, 0)
        for ids in (labels, other_labels)
    )
    change = (batch.compute_losses(other_labels) - losses)[convention.loss_index]
    # A sum; a mean over all labels, within each row, or over all positions; without the first label and with it.
    reductions: list[float | Tensor] = [1.0]
    for start in {shift, 0}:
        counts = (labels[:, start:] >= 0).sum(1, keepdim=True).double()
        fitted_count = convention.label_count + shift - start
        reductions += [fitted_count / count for count in (counts.mean(), counts, labels.shape[1] - start)]
    weights = min(
        (convention.weight * reduction for reduction in reductions),
        key=lambda weights: float((change - (weights * (other_terms - terms)).sum()).abs()),
    )
    changes = weights * (other_terms - terms)
    # The sum may be near zero by chance, so the norm of its terms sets the scale.
    observed, expected = (torch.stack([total, changes.norm()]).view(1, 1, 2) for total in (change, changes.sum()))
    if not torch.allclose(observed, expected, rtol=_RESOLUTION):
        _fit_convention(batch, convention.loss_index)  # raises if a multi-token term starts only at this length
    description = batch.runner.description + (f", some of them {int(labels.min())}" if labels.min() < 0 else "")
    yield Close(
        observed,
        Output.of(expected, lambda: Floor(rms(expected) * _RESOLUTION, "the loss in float64")),
        f"{description}, the loss, against a sum or mean that weighs all labels equally",
    )
    # An auxiliary term may stop gradients by design.
    if checks_gradient and torch.isclose(losses[convention.loss_index], (weights * terms).sum(), rtol=_RESOLUTION):
        try:
            mode = Mode(batch.runner.is_training, batch.seed, labels, convention.loss_index)
            yield from _check_gradient(batch, mode, description)
        except Unsupported as error:
            trial.notes.append(f"The gradient of the loss {batch.runner.description} is not checked. {error}")


def _check_gradient(batch: _Batch, mode: Mode, description: str) -> Iterator[Claim]:
    training, outer = batch.adapter.training().in_mode(mode), gradients.outer(batch.adapter)
    names = [*outer, *(name for _, names in gradients.groups(batch.adapter) for name in names)]
    result = training.gradients(batch.x, batch.memory, torch.clone, names)
    excluded = batch.adapter.traits.inexact_gradients | training.find_quantized_weights(batch.x, batch.memory)
    excluded |= {name for name in outer if not result.weights[name].any()}  # a fixed table may not be frozen
    directions = {
        name: gradients.direction(training.trainable()[name], batch.seed + 2 * index + 1)
        for index, name in enumerate(names)
        if name not in excluded
    }
    if directions:
        run = partial(training.outputs, batch.x, batch.memory)
        claim = gradients.slope_equals(result.weights, directions, run, result.outputs, torch.clone, None)
        yield replace(claim, what=f"{description}, the gradient of the loss, against its own slope")


def _check_mode(trial: Trial, batch: _Batch) -> Iterator[Claim]:
    label_count, description = _FIT_LENGTH - batch.runner.omits_last_label, batch.runner.description
    convention = _fit_convention(
        replace(batch, x=batch.x[:, :_FIT_LENGTH].contiguous(), choices=batch.choices[:, :label_count])
    )
    yield Holds(convention.shift < 2, f"{description}, the loss scores each label against the logits 2 positions back")
    yield Holds(not convention.applies_softmax_twice, f"{description}, the loss takes probabilities for logits")
    is_short = trial.case.length <= _MAX_SHORT_LENGTH
    masked = _ignore_prompts(batch, convention.loss_index) if is_short else None
    yield from _check_weights(trial, batch, convention, checks_gradient=is_short and not masked)
    if masked:
        yield from _check_weights(trial, masked, convention, checks_gradient=True)


@law("grad.loss", Plan(min_length=_FIT_LENGTH, regimes=("random",), reach="far", effort="costly", optional=True))
def check_loss(trial: Trial) -> Iterator[Claim]:
    """A loss that is returned for labels must weigh all of them equally, and have the gradient of its value."""
    try:
        indices = [index for index, runner in enumerate(trial.adapter.get_mode_runners()) if runner.takes_labels]
    except (AdapterError, Misbehaviour) as error:
        raise Unsupported(f"It needs the calls of causal.training to run: {error}") from error
    if not indices:
        raise Unsupported("The decoder takes no label for each position. Accept `labels` or `targets` in forward.")
    if trial.subject.declared("prefix"):
        raise Unsupported("The loss may leave out the labels of the declared prefix.")
    gradients.require_at_most(trial, _MAX_WEIGHTS)
    adapter, token_ids = trial.subject.variants.get(trial.case.regime, wide=True).fresh(), trial.subject.token_ids
    if len(token_ids) < 2 * SPECIAL_IDS + _CLASS_COUNT:
        raise Unsupported(f"A vocabulary of {len(token_ids)} may have no {_CLASS_COUNT} ordinary tokens.")
    # A loss may mask special tokens, which have the lowest and the highest ids.
    classes = token_ids[len(token_ids) // 2 - 1 :][:_CLASS_COUNT]
    x, memory = gradients.arguments(trial, adapter)
    x = x[:, : (x.shape[1] - 1) | 1]  # an odd length, since chunks that divide it evenly hide unequal weights
    x = classes[(1 + x % 2).cumsum(1) % _CLASS_COUNT]  # adjacent tokens differ, so their logits tell the shift
    choices = torch.randint(_CLASS_COUNT, x.shape, generator=torch.Generator().manual_seed(trial.case.seed))
    reasons = []
    for index in indices:
        runner = adapter.get_mode_runners()[index]
        own_choices = choices[:, : x.shape[1] - runner.omits_last_label]
        try:
            yield from _check_mode(trial, _Batch(adapter, runner, x, memory, classes, own_choices, trial.case.seed))
        except Unsupported as error:
            reasons.append(f"The loss {runner.description} is not checked. {error}")
    if len(reasons) == len(indices):
        raise Unsupported(reasons[0])
    trial.notes += reasons

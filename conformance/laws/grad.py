"""Gradients reach every layer, come from no later token, and are right."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import floors
from ..adapters import Adapter, Site, Unsupported
from ..adapters.training import Gradients, Mode, Training
from ..cases import Plan
from ..claims import Claim, Close, Finite, Identical, Moves, Output, Witness, rms
from ..trial import Trial
from . import gradients
from .gradients import arguments, direction, folded, length, projection, require_at_most, slope_equals
from .registry import law

_SHORT = Plan(min_length=3, max_length=7, regimes=("random",), reach="short", effort="costly")
_MOST_WEIGHTS, _MOST_WIDENED, _MOST_TRAINED = 1e9, 1.5e8, 2e7
_TRAINING_SEEDS = 3
Groups = list[tuple[Site | None, list[str]]]


@law("grad.future", Plan(cuts="changes", regimes=("random",), reach="short", effort="few"))
def future(trial: Trial) -> Iterator[Claim]:
    """No gradient from an output may reach a later token's input."""
    training = trial.adapter.training()
    if trial.subject.traits.by_prefixes:
        raise Unsupported("Only the last position is returned, so no token is later than an output.")
    for cut in trial.case.cuts:
        found = training.gradients(*arguments(trial, trial.adapter), projection(trial, cut), ()).inputs
        if found is None:
            raise Unsupported("The tokens' embeddings were not found. Look them up with an nn.Embedding.")
        yield Witness(found[:, :cut], torch.zeros_like(found[:, :cut]))
        # Zero has no scale, so the size of the earlier tokens' gradients stands beside each.
        scale = rms(found[:, :cut].flatten()).expand(*found.shape[:2], 1)
        observed, zero = (torch.cat([each.to(scale), scale], -1) for each in (found, torch.zeros_like(found)))
        expected = trial.by_formula(zero, scale[..., 0])
        yield Identical(observed[:, cut:], expected[:, cut:], f"the gradient from the outputs before {cut}")


@law("grad.layers", replace(_SHORT, widen=True))
def layers(trial: Trial) -> Iterator[Claim]:
    """Every sublayer that is not frozen must get a finite gradient that is not zero, and so must the inputs."""
    training, given = trial.adapter.training(), arguments(trial, trial.adapter)
    require_at_most(trial, _MOST_WEIGHTS)
    weights, sublayers = training.trainable(), gradients.sublayers(trial.adapter)
    names = [[name for name in each.weights if name in weights] for each in sublayers]
    found, lengths = gradients.summarised(trial, names, length)
    sizes: list[tuple[Site | None, str, Tensor]] = []
    for sublayer, own, size in zip(sublayers, names, lengths, strict=True):
        # An adapter that evaluation mode has merged into frozen weights takes no part in the pass.
        is_idle = not size and len(own) < len(sublayer.weights)
        if is_idle and (
            not own or training.outputs(*given, {name: weights[name] for name in own}).equal(found.outputs)
        ):
            continue
        sizes.append((sublayer.entry, "the sublayer's weights", size))
    if found.inputs is not None and training.trains_inputs():
        sizes.append((None, "the inputs", length([found.inputs])))
    for site, what, size in sizes:
        yield Finite(bool(size.isfinite()), f"the gradient of {what} is not finite", site)
        yield Moves(size.view(1), torch.zeros(1), f"no gradient reaches {what}", site)


@law("grad.backward", replace(_SHORT, widen=True))
def backward(trial: Trial) -> Iterator[Claim]:
    """The backward pass must give the slopes that the forward pass has, through every norm, sublayer and table."""
    trial.adapter.training()  # with none, this says why
    require_at_most(trial, _MOST_WIDENED)
    wide = trial.subject.variants.get(trial.case.regime, wide=True).fresh()
    training, given, loss, seed = wide.training(), arguments(trial, wide), projection(trial), trial.case.seed
    weights, groups = training.trainable(), gradients.groups(wide)
    outer = gradients.outer(wide)
    found = training.gradients(*given, loss, [*outer, *(name for _, names in groups for name in names)])
    if outer := [name for name in outer if found.weights[name].any()]:  # a fixed table may never have been frozen
        groups.append((None, outer))

    def alone(site: Site, x: Tensor, shifts: Mapping[str, Tensor]) -> Tensor:
        return wide.run_site(site, x + shifts.get("x", 0), {})

    for norm in wide.structure().norms[::-1] if training.trains_inputs() else ():
        x = trial.normal(1, 3, norm.width).double()
        gradient, run = training.site_gradient(norm.site, x, loss), partial(alone, norm.site, x)
        yield slope_equals(
            {"x": gradient}, {"x": gradients.noise(x.shape, seed + 1).double()}, run, run({}), loss, norm.site
        )
    yield from _check_slopes(trial, wide, training, found, groups)
    try:
        yield from _check_training_slopes(trial, wide, found, groups)
    except Unsupported as error:
        with suppress(Unsupported):  # a backward pass that raises is a fault only in the subject's own dtype
            own_training = trial.adapter.training().in_mode(Mode(True, seed))
            own_training.gradients(*arguments(trial, trial.adapter), loss, list(weights))
        trial.notes.append(f"grad.backward leaves out training mode. {error}")


def _check_slopes(
    trial: Trial, wide: Adapter, training: Training, result: Gradients, groups: Groups
) -> Iterator[Close]:
    inputs, weights, loss = arguments(trial, wide), training.trainable(), projection(trial)
    # A quantized weight that gets no gradient has no straight-through estimator.
    estimated = {
        name
        for name in training.find_quantized_weights(*inputs)
        if name in result.weights and result.weights[name].any()
    }
    if estimated:
        trial.notes.append("grad.backward leaves out the weights that the forward pass quantizes.")
    for site, names in groups:
        names = [name for name in names if name not in wide.traits.inexact_gradients and name not in estimated]
        along = {name: direction(weights[name], trial.case.seed + 2 * index + 1) for index, name in enumerate(names)}
        if along:
            yield slope_equals(result.weights, along, partial(training.outputs, *inputs), result.outputs, loss, site)


def _check_training_slopes(trial: Trial, wide: Adapter, evaluation: Gradients, groups: Groups) -> Iterator[Claim]:
    """Every pass of one seed has the same random draws. Stochastic depth may skip a group, which gets another seed."""
    for seed in range(trial.case.seed, trial.case.seed + _TRAINING_SEEDS):
        training = wide.training().in_mode(Mode(True, seed))
        names = [name for _, names in groups for name in names]
        result = training.gradients(*arguments(trial, wide), projection(trial), names)
        has_same_outputs = result.outputs.equal(evaluation.outputs)
        if has_same_outputs and all(result.weights[name].equal(evaluation.weights[name]) for name in names):
            return
        for claim in _check_slopes(trial, wide, training, result, groups):
            yield replace(claim, what=f"in training mode, {claim.what}")
        if not (groups := [group for group in groups if not any(result.weights[name].any() for name in group[1])]):
            return


@law("grad.parity", replace(_SHORT, against=True))
def parity(trial: Trial) -> Iterator[Claim]:
    """The norm of each sublayer's gradient must equal the reference's, or the other decoder's."""
    trial.adapter.training()
    require_at_most(trial, _MOST_WIDENED)
    places = gradients.paired(trial)

    def of(adapter: Adapter) -> Tensor:
        """The gradients folded, each to an RMS of its norm. The floor is then that of the whole gradient."""
        matrices = gradients.matrices(adapter)
        names = [name for place in places for name in matrices[place]]
        found = adapter.training().gradients(*arguments(trial, adapter), projection(trial), names).weights
        each = [[found[name] for name in matrices[place]] for place in places]
        folds, norms = torch.stack(list(map(folded, each))), torch.stack(list(map(length, each)))
        return (folds * (norms / rms(folds).clamp(min=torch.finfo(folds.dtype).tiny))[:, None])[None]

    observed = rms(of(trial.adapter))[..., None]
    truth, sublayers = gradients.from_oracle(trial, of), gradients.sublayers(trial.adapter)
    expected = replace(truth, values=rms(truth.values)[..., None])
    for index, place in enumerate(places):
        at = slice(None), slice(index, index + 1)
        yield Close(observed[at], expected[at], "the gradient's norm", sublayers[place].entry)


@law("grad.checkpointing", replace(_SHORT, widen=True))
def checkpointing(trial: Trial) -> Iterator[Claim]:
    """Checkpointing must not change the gradients, in training mode and on the same random draws."""
    trial.adapter.training()
    require_at_most(trial, _MOST_WEIGHTS)
    if not (groups := gradients.groups(trial.adapter)):
        raise Unsupported("Every weight in its blocks is frozen. Call requires_grad_() to have gradients compared.")

    def of(*, checkpointing: bool) -> tuple[Tensor, bool]:
        found, folds = gradients.summarised(trial, [names for _, names in groups], folded, checkpointing)
        return torch.stack(folds), found.recomputed

    without, _ = of(checkpointing=False)
    if not without.isfinite().all():
        raise Unsupported("The gradients are not finite even without checkpointing.")
    with_it, recomputed = of(checkpointing=True)
    if not recomputed and with_it.equal(without):
        raise Unsupported("Switching checkpointing on made no module run again, so the law could not have failed.")
    for (site, _), observed, plain in zip(groups, with_it[:, None, None], without[:, None, None], strict=True):
        expected = Output.of(plain, partial(floors.of_dtype, plain, trial.eps))
        yield Close(observed, expected, "the gradient under checkpointing", site)


@law("grad.training", replace(_SHORT, against=True))
def training(trial: Trial) -> Iterator[Claim]:
    """A few AdamW steps on the blocks' matrices must track the reference's loss, or the other decoder's."""
    trial.adapter.training()
    require_at_most(trial, _MOST_TRAINED)
    places, width = gradients.paired(trial), trial.adapter.structure().width or 1

    def losses(adapter: Adapter) -> Tensor:
        """`[1, step, position]`"""
        matrices = gradients.matrices(adapter)
        names = [name for place in places for name in matrices[place]]
        (x, memory), loss, update = arguments(trial, adapter), gradients.objective(trial), gradients.AdamW(width)
        return torch.stack(adapter.training().losses(x, memory, loss, names, update, gradients.STEPS))[None]

    observed = losses(trial.adapter)
    truth = gradients.from_oracle(trial, losses)
    yield Witness(truth.values[:, -1], truth.values[:, 0])
    for step in range(gradients.STEPS + 1):
        at = slice(None), slice(step, step + 1)
        yield Close(observed[at], truth[at], f"the loss at step {step}")

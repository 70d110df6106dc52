"""What the `grad` laws share: losses, groups of weights, and slopes measured without a backward pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from ..adapters import Adapter, Site, Sublayer, Unsupported
from ..adapters.training import Gradients, Loss
from ..claims import Close, Floor, Output, rms
from ..floors import Compute
from ..trial import Trial

STEP = 2.0**-26  # the root of float64's epsilon, where a difference's rounding and its curvature balance
_ROUNDINGS = 17  # the most that the outputs of correct shallow models were measured to lose
_FOLD = 251  # a prime, so that no row or column of a matrix falls on one entry
_RATES = (0.5, 1.0, 0.5)  # a linear warm-up, then a cosine
_PASSES_IF_LARGE = 8
STEPS = len(_RATES)


def require_at_most(trial: Trial, weights: float) -> None:
    if trial.subject.traits.weights > weights:
        raise Unsupported(
            f"It would take too much time and memory past {weights / 1e6:,.0f} million weights. "
            "Check the same code at a smaller size."
        )


def arguments(trial: Trial, adapter: Adapter) -> tuple[Tensor, Tensor | None]:
    x, _, memory = trial.inputs.copied(adapter.traits.dtype)
    return x, memory


def noise(shape: Iterable[int], seed: int) -> Tensor:
    """Standard normal values that every dtype holds exactly. torch would draw others while a float64 copy runs."""
    values = torch.from_numpy(
        numpy.asarray(numpy.random.default_rng(seed).standard_normal(tuple(shape), numpy.float32))
    )
    return values.mul(32).round().div(32)


def projection(trial: Trial, before: int | None = None) -> Loss:
    """The outputs along a random direction, so that no part of the gradient cancels. It is linear."""
    direction = cache(lambda shape: noise(shape, trial.case.seed) * 2.0 ** -round(math.log2(shape[-1]) / 2))
    banned = trial.banned

    def loss(outputs: Tensor) -> Tensor:
        outputs = _shared(trial, outputs, banned)
        return (outputs * direction(outputs.shape).to(outputs))[:, :before]

    return loss


def objective(trial: Trial) -> Loss:
    """At each position, the cross-entropy of a random class, which suits logits and hidden states alike."""
    banned = trial.banned

    def loss(outputs: Tensor) -> Tensor:
        outputs = _shared(trial, outputs, banned)
        classes = noise(outputs.shape, trial.case.seed).argmax(-1).to(outputs.device)
        scores = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return functional.cross_entropy(scores.flatten(0, 1), classes.flatten(), reduction="none")

    return loss


def _shared(trial: Trial, outputs: Tensor, banned: Tensor | None) -> Tensor:
    """What the logits have in common with an oracle's: no banned tokens, and for a port no padding or shift."""
    if (
        banned is not None
        and outputs.ndim == 3
        and (len(outputs), outputs.shape[-1]) == (len(banned), banned.shape[-1])
    ):
        outputs = outputs.masked_fill(banned[:, -outputs.shape[1] :].to(outputs.device), 0)
    source, vocab = trial.subject.source, trial.subject.vocab
    if not (source and vocab) or source.shares_weights or outputs.shape[-1] < vocab:
        return outputs
    return outputs[..., :vocab] - outputs[..., :vocab].mean(-1, keepdim=True)


def summarised(
    trial: Trial,
    groups: Sequence[list[str]],
    summary: Callable[[Iterable[Tensor]], Tensor],
    checkpointing: bool | None = None,
) -> tuple[Gradients, list[Tensor]]:
    """A summary of each group's gradients. A large decoder has room for only some of them in one backward pass."""
    training, given = trial.adapter.training(), arguments(trial, trial.adapter)
    at_once = -(-len(groups) // _PASSES_IF_LARGE) if trial.subject.traits.is_large else len(groups)
    summaries = []
    for start in range(0, max(1, len(groups)), max(1, at_once)):
        some = groups[start : start + at_once]
        found = training.gradients(
            *given, projection(trial), [name for names in some for name in names], checkpointing=checkpointing
        )
        summaries += [summary(found.weights[name] for name in names) for names in some]
        found = found._replace(weights={})
    return found, summaries


def sublayers(adapter: Adapter) -> list[Sublayer]:
    """Last first, as gradients flow: a fault spoils all those before it, so the first finding names its site."""
    found = [each for block in adapter.structure().blocks for each in block.sublayers if each.weights]
    if not found:
        raise Unsupported("No sublayer with parameters of its own was found. Hold each sublayer's weights separately.")
    return found[::-1]


def groups(adapter: Adapter) -> list[tuple[Site | None, list[str]]]:
    """The blocks' trainable weights, last first. A norm goes with the sublayer that it feeds, to show its input's."""
    trainable = adapter.training().trainable()

    def inside(site: Site) -> list[str]:
        return [name for name in trainable if name.startswith(f"{site.name}." if site.name else "")]

    norm_weights = {norm.site.name: [name for _, name in norm.weights] for norm in adapter.structure().norms}
    found: list[tuple[Site | None, list[str]]] = []
    waiting: list[str] = []
    for block in adapter.structure().blocks:
        for step in block.steps:
            waiting += (
                step.weights
                if isinstance(step, Sublayer)
                else inside(step.site) or norm_weights.get(step.site.name, ())
            )
            if isinstance(step, Sublayer):
                found.append((step.entry, waiting))
                waiting = []
        if not block.sublayers:
            found.append((block.site, [*waiting, *inside(block.site)]))
            waiting = []
    if not found:
        raise Unsupported("No blocks were found: no sublayer adds to a residual stream.")
    found = [(site, [name for name in dict.fromkeys(names) if name in trainable]) for site, names in found]
    return [(site, names) for site, names in found[::-1] if names]


def outer(adapter: Adapter) -> list[str]:
    """The trainable weights outside the blocks, but for the token table, whose pad row may be cut by design."""
    structure, weights = adapter.structure(), adapter.named_weights()[0]
    apart = {id(weights[name]) for name in structure.token_table & weights.keys()}
    sites = [*structure.sites, *(each.entry for each in structure.sublayers)]
    inside = tuple(f"{site.name}." if site.name else "" for site in sites)
    apart |= {id(weights[name]) for each in structure.sublayers for name in each.weights if name in weights}
    trainable = adapter.training().trainable()
    # Tied weights go by one name.
    return list(
        {
            id(weights[name]): name
            for name in trainable
            if id(weights[name]) not in apart and not name.startswith(inside)
        }.values()
    )


def paired(trial: Trial) -> list[int]:
    """The places in `sublayers` at which the subject and its oracle train the same matrices."""
    if trial.subject.traits.quantisation:
        raise Unsupported("A quantised decoder's gradients are not its source's.")
    if trial.case.wide and trial.subject.is_half:
        raise Unsupported("Constants that were rounded to half precision move ReLU's kinks, and so the gradients.")
    sides = trial.adapter, trial.oracle_decoder(wide=False)
    ours, theirs = (matrices(each) for each in sides)
    eps = max(torch.finfo(each.traits.dtype).eps for each in sides)
    eps = max(eps, trial.subject.eps) ** 0.5
    if len(ours) != len(theirs):
        raise Unsupported("The two decoders' sublayers cannot be paired, as their numbers differ.")
    # Fusing or transposing matrices keeps their size and norm. Folding a scale into them changes the gradient.
    places = [
        place
        for place, pair in enumerate(zip(ours, theirs, strict=True))
        if all(pair)
        and len({sum(map(Tensor.numel, each.values())) for each in pair}) == 1
        and math.isclose(*(float(length(each.values())) for each in pair), rel_tol=eps)
    ]
    if (source := trial.subject.source) and not source.shares_weights:
        places = [place for place in places if all(map(source.weights.ours.is_exact, ours[place]))]
    if not places:
        raise Unsupported("The two decoders' sublayers cannot be paired, as their matrices are frozen or differ.")
    return places


def matrices(adapter: Adapter) -> list[dict[str, Tensor]]:
    """For each sublayer. It has none if one is frozen, or is shared and so sums several sublayers' gradients."""
    weights, trainable = adapter.named_weights()[0], adapter.training().trainable()
    found = [{name: weights[name] for name in each.weights if weights[name].ndim > 1} for each in sublayers(adapter)]
    uses = Counter(id(weight) for each in found for weight in each.values())
    return [each if all(name in trainable and uses[id(each[name])] == 1 for name in each) else {} for each in found]


def from_oracle(trial: Trial, compute: Compute) -> Output:
    truth = trial.from_willing_oracle(compute, "There are no gradients to compare with. ")
    return replace(truth, places=torch.zeros_like(truth.places))


def folded(gradients: Iterable[Tensor]) -> Tensor:
    """Many numbers summed into few, such that a change in any of them shows."""
    total = torch.zeros(_FOLD, dtype=torch.float64)
    for gradient in gradients:
        flat = gradient.flatten().to(torch.promote_types(gradient.dtype, torch.float32))
        spare = len(flat) % _FOLD
        total += flat[spare:].view(-1, _FOLD).sum(0)
        total[:spare] += flat[:spare]
    return total


def length(tensors: Iterable[Tensor]) -> Tensor:
    """Of all their entries together. Rows are summed first, since one long float32 sum would drift."""
    rows = [rms(torch.atleast_1d(each)).double().square().sum().cpu() * (each.shape or [1])[-1] for each in tensors]
    return sum(rows, torch.zeros((), dtype=torch.float64)).sqrt()


def direction(like: Tensor, seed: int) -> Tensor:
    """Of about its size. For a matrix it is an outer product, which is as telling and far cheaper to draw."""
    size = float(length([like])) / like.numel() ** 0.5 or 1.0
    if like.ndim < 2:
        return noise(like.shape, seed).double() * size
    return noise([*like.shape[:-1], 1], seed).double() * (noise(like.shape[-1:], seed + 1).double() * size)


def slope_equals(
    gradients: Mapping[str, Tensor],
    directions: Mapping[str, Tensor],
    shifted: Callable[[Mapping[str, Tensor]], Tensor],
    outputs: Tensor,
    loss: Loss,
    site: Site | None,
) -> Close:
    """The gradient along a direction, against how the loss changes over a small step."""

    def slope(step: float) -> Tensor:
        return loss(shifted({name: each * step for name, each in directions.items()}) - outputs).sum() / step

    stated = sum(torch.dot(gradients[name].flatten(), each.flatten()) for name, each in directions.items())
    usual = length(
        length([gradients[name]]) * length([each]) / each.numel() ** 0.5 for name, each in directions.items()
    )
    ahead = slope(STEP)

    def floor() -> Floor:
        # A kink or a change of experts within the step makes the two sides differ by as much as it adds.
        rounding = length([loss(outputs.clamp(-1 / STEP, 1 / STEP))]) * STEP * _ROUNDINGS
        return Floor(((ahead - slope(-STEP)).abs() + rounding).view(1, 1), "a step the other way")

    # A slope may be near zero by chance, so its usual size stands beside it to set the scale.
    observed, expected = (torch.stack([torch.as_tensor(each), usual]).view(1, 1, 2) for each in (stated, ahead))
    return Close(observed, Output.of(expected, floor), "the gradient, against the forward pass's own slope", site)


class AdamW:
    """Loshchilov and Hutter 2019, after clipping to a norm of 1. Importing torch's own takes seconds."""

    def __init__(self, width: int) -> None:
        self.rate, self.step = 1 / (8 * width), 0
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}

    def __call__(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        rate, self.step = self.rate * _RATES[self.step], self.step + 1
        clip = 1 / max(1.0, float(length(gradients.values())))
        # As large as a usual gradient. With 1e-8, one that is all rounding would take a full step.
        eps = sum(each.numel() for each in weights.values()) ** -0.5
        for name, weight in weights.items():
            mean, square = self.moments.setdefault(name, (torch.zeros_like(weight), torch.zeros_like(weight)))
            gradient = gradients[name] * clip
            mean.lerp_(gradient, 1 - 0.9)
            square.lerp_(gradient.square(), 1 - 0.95)
            size = (square / (1 - 0.95**self.step)).sqrt() + eps
            weight.mul_(1 - 0.1 * rate).addcdiv_(mean, size, value=-rate / (1 - 0.9**self.step))

"""A wrong norm's signature, which needs no weights but its own."""

from functools import partial

import torch
from torch import Tensor, nn

from ..adapters import NormSite
from ..causes import Explanation
from ..laws.norm import run_norm, usual_size
from ..reference import Spec
from ..reference.norms import Norm
from ..subject import Subject
from ..trial import Trial
from .suspects import CLEAR, Suspect, best_explanation, suspects_in
from .symptoms import Symptom

_EPSILONS_SHARE = 1e-4  # of the output, at most, on large inputs


def explain_norm(subject: Subject, symptom: Symptom) -> Explanation | None:
    norm = next((each for each in subject.norms if each.site == symptom.finding.site), None)
    if norm is None:
        return None
    trial = Trial(subject, symptom.case)
    x, gain, bias = trial.normal(2, 4, norm.width) + 0.5, 1 + trial.normal(norm.width) / 4, trial.normal(norm.width) / 2
    gain, bias = gain if norm.has_gain else torch.ones_like(gain), bias * norm.has_bias
    # Epsilon is left out of it first, so that a norm with two oddities is named by the greater.
    large = torch.tensor([8.0, usual_size(trial)]).repeat_interleave(4)
    for sizes in [large, *[torch.logspace(-1, 2, 8) * (norm.eps or 0) ** 0.5] * bool(norm.eps)]:
        inputs = x * sizes.view(2, 4, 1).to(x)
        seen, plain = run_norm(trial, norm, inputs, gain, bias).double(), _reference(norm, gain, bias)
        size, noise = float((seen - plain(inputs.double())).norm()), float(seen.norm()) * trial.eps
        if size > CLEAR * noise + _EPSILONS_SHARE * float(seen.norm()) * (sizes is large):
            return best_explanation(suspects_in(Norm), partial(_left, plain, inputs.double(), seen), size, noise)
    return None


def _left(plain: Norm, x: Tensor, seen: Tensor, suspect: Suspect) -> Tensor:
    with suspect.planted(plain):
        return (seen - plain(x)).flatten()


def _reference(norm: NormSite, gain: Tensor, bias: Tensor) -> Norm:
    kind, offset = "layer" if norm.centres else "rms", int(norm.gain_offset)
    reference = Norm(Spec.of({"norm": kind, "norm_eps": norm.eps or 1e-30, "gain_offset": offset}), norm.width)
    reference.gain = nn.Parameter(gain.double() - offset, requires_grad=False)
    reference.bias = nn.Parameter(bias.double(), requires_grad=False)
    return reference

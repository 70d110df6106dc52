"""What a kernel must return, in float64, and how far rounding can move that.

A trusted run would be a poor floor here. Sound kernels round in different places, and where two scores nearly tie,
one run's error says little about another's. So each floor is the formula's own sensitivity to rounding.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .claims import rms
from .reference.norms import normalise
from .reference.positions import frequencies, rotate

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_TAIL = 3  # roundings that push two scores towards each other


class Expected(NamedTuple):
    values: Tensor
    floor: Tensor  # an RMS over the last axis


def _running_sum(terms: int) -> float:
    """The relative error of adding terms one by one in float32: a fifth of an epsilon each, on half of the sum."""
    return _FLOAT32_EPS / 5 * math.sqrt(terms / 2)


def attention(q: Tensor, k: Tensor, v: Tensor, eps: float) -> Expected:
    """All are `[B, T, heads, d]`. The queries are the sequence's last tokens."""
    group, size = q.shape[2] // k.shape[2], q.shape[3]
    q, k, v = (each.double().transpose(1, 2) for each in (q, k, v))
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    slots = torch.arange(k.shape[2])
    scores = q @ k.mT / math.sqrt(size)
    log_weights = scores.masked_fill(slots[-q.shape[2] :, None] < slots, -math.inf).log_softmax(-1)
    weights = log_weights.exp()
    output = weights @ v

    score_error = (scores.square() + q.square() @ k.square().mT / size).sqrt() * (eps / 3 + _running_sum(size))
    reach = _TAIL * (score_error + score_error.gather(-1, log_weights.argmax(-1, keepdim=True)))
    weight_error = (log_weights + reach).clamp(max=0).exp() * score_error.clamp(max=1)
    by_scores = (weight_error * torch.cdist(output, v)).square().sum(-1) / size
    operands = (weights.square() @ rms(v).square()[..., None])[..., 0] + rms(output).square()
    floor = (by_scores + operands * (eps / 3 + _running_sum(len(slots))) ** 2).sqrt()
    return Expected(output.transpose(1, 2), floor.transpose(1, 2))


def cancellation(x: Tensor, *, centres: bool) -> Tensor:
    """Subtracting a mean magnifies rounding by the input's size over its spread."""
    x = x.double()
    return rms(x) / rms(x - x.mean(-1, keepdim=True) * centres)


def estimate_norm_error(width: int, eps: float) -> float:
    """The relative error of a norm of `width` channels: one rounding at `eps`, plus a sequential float32 sum."""
    return eps + _running_sum(width)


def cancelling_offset(eps: float) -> int:
    """At which a one-pass variance keeps a digit or so, and a sound one half of its digits."""
    return round(eps**-0.5 / 4)


def norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, eps: float, *, centres: bool) -> Expected:
    output = normalise(x.double(), epsilon, centre=centres) * gain.double() + (0 if bias is None else bias.double())
    size = torch.maximum(rms(gain) * cancellation(x, centres=centres), rms(output))
    return Expected(output, size * estimate_norm_error(x.shape[-1], eps))


def rope(x: Tensor, positions: Tensor, base: float, eps: float, *, adjacent: bool) -> Expected:
    """`x` is `[B, T, heads, d]`. An angle may be rounded to float32, and no further."""
    size = x.shape[-1]
    order = torch.arange(size).view(-1, 2).T.flatten() if adjacent else torch.arange(size)
    angle = positions[..., None] * frequencies(size, base)
    turned = rotate(x.double()[..., order].transpose(1, 2), angle).transpose(1, 2)
    error = eps / 2 + _FLOAT32_EPS * angle[:, :, None]
    return Expected(turned[..., order.argsort()], rms(torch.hypot(*turned.chunk(2, -1)) * error))

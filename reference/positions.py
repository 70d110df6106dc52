"""Sinusoidal positions (Vaswani et al. 2017, section 3.5), RoPE (Su et al. 2021) and ALiBi (Press et al. 2022)."""

import math

import torch
from torch import Tensor

from .norms import at_least_float32
from .spec import Spec


def frequencies(size: int, base: float) -> Tensor:
    return base ** (-torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size)


def angles(positions: Tensor, frequencies: Tensor, like: Tensor) -> Tensor:
    """`[B, T]` positions to `[B, T, size / 2]` angles."""
    return positions[..., None] * frequencies.to(at_least_float32(like.new_empty(0)))


def sinusoidal(positions: Tensor, like: Tensor, *, halves: bool = False) -> Tensor:
    """Sines on the even channels and cosines on the odd ones, or in the first half and the second."""
    width = like.shape[-1]
    angle = angles(positions, frequencies(width, 10_000.0), like)
    return torch.stack([angle.sin(), angle.cos()], -2 if halves else -1).flatten(-2)[..., :width].to(like.dtype)


def rope_frequencies(spec: Spec, length: int) -> Tensor:
    """In radians a position, for a sequence of this total length."""
    size, base, factor, trained = spec.rotary_width, spec.rope_base, spec.rope_factor, spec.trained_length or 0
    if spec.rope_scaling == "dynamic_ntk":
        factor = factor * max(length / trained, 1) - (factor - 1)
    if "ntk" in spec.rope_scaling:  # the base at which the slowest pair slows by the factor
        return frequencies(size, base * factor ** (size / (size - 2)))
    plain = frequencies(size, base)
    if spec.rope_scaling == "none":
        return plain
    slowed = torch.ones_like(plain)  # linear: Chen et al. 2023
    if spec.rope_scaling == "llama3":  # pairs that turn under once in the trained length, and none that turn 4 times
        slowed = (4 - plain * trained / (2 * math.pi)) / 3
    if spec.rope_scaling == "yarn":  # Peng et al. 2023: likewise from once to 32 times, in a line over the pairs
        fast, slow = (size * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(base)) for turns in (32, 1))
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        slowed = (slowed.cumsum(0) - 1 - first) / (last - first or 0.001)
    return torch.lerp(plain, plain / factor, slowed.clamp(0, 1))


def rope_magnitude(spec: Spec) -> float:
    """YaRN also sharpens attention, by lengthening what it turns."""
    return 1 + 0.1 * math.log(spec.rope_factor) if spec.rope_scaling == "yarn" else 1.0


def rotate(x: Tensor, angle: Tensor, *, adjacent: bool = False, magnitude: float = 1.0) -> Tensor:
    """Turn a pair of channels by each angle, in each head of `[B, heads, T, d]`. Channels to spare stay as they are."""
    cos, sin = ((wave[:, None] * magnitude).to(x.dtype) for wave in (angle.cos(), angle.sin()))
    size = 2 * angle.shape[-1]
    first, second = (x[..., 0:size:2], x[..., 1:size:2]) if adjacent else x[..., :size].chunk(2, -1)
    pairs = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*([torch.stack(pairs, -1).flatten(-2)] if adjacent else pairs), x[..., size:]], -1)


def alibi_slopes(heads: int) -> Tensor:
    """A geometric series down to 1/256. Heads past a power of two take the slopes in between."""
    whole = 2 ** int(math.log2(heads))
    steps = torch.arange(1, whole + 1, dtype=torch.float64, device="cpu")
    return 2 ** (-8 * torch.cat([steps, steps[: heads - whole] - 0.5]) / whole)

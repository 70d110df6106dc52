"""Weight regimes. Stock weights hide faults: attention is near uniform, gains are one and biases zero."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from .large import Pools, is_large

RoleKind = Literal["embedding", "matrix", "attention_in", "attention_out", "gain", "bias", "other"]
_MATRICES = ("embedding", "matrix", "attention_in", "attention_out")


@dataclass(frozen=True)
class Role:
    kind: RoleKind
    fan_in: int = 1
    gain_offset: float = 0.0


@dataclass(frozen=True)
class Quantisation:
    bits: int
    group: int | None  # how many of a channel's weights share a scale; None: the whole matrix
    embeddings: bool = False  # the embedding table or the head too
    couples_tokens: bool = False  # activations get one scale, taken from all the tokens of a call
    floating: bool = False  # its levels are float8's
    levels: tuple[float, ...] = ()  # ascending, in units of a group's largest magnitude, if not evenly spaced
    coupling_allowed: bool = False
    miscalibrated: bool = False  # an activation's stored range wastes most of its bits, so its rounding is no excuse

    def __str__(self) -> str:
        scales = f"one scale for up to {self.group}" if self.group else "one scale a matrix"
        activations = ", and one scale for each call's activations" * self.couples_tokens
        return f"{self.bits}-bit weights with {scales}{activations}"

    def rounded(self, role: Role, weight: Tensor) -> Tensor:
        """To the nearest level, which any sound method of this bit width matches or beats."""
        if (
            weight.ndim < 2
            or role.kind in ("gain", "bias", "other")
            or (role.kind == "embedding" and not self.embeddings)
        ):
            return weight
        along = -1 if weight.shape[-1] == role.fan_in else -2
        groups = weight.float().split(self.group, along) if self.group else [weight.float()]
        levels = []
        for group in groups:
            step = group.abs().amax(along if self.group else (), keepdim=True).clamp(min=1e-30) / 2 ** (self.bits - 1)
            levels.append(self._round_to_level(group / step) * step)
        return torch.cat(levels, along).to(weight)

    def _round_to_level(self, scaled: Tensor) -> Tensor:
        """The largest magnitude in `scaled` is 2 ** (bits - 1)."""
        if self.levels:
            levels = scaled.new_tensor(self.levels) * 2 ** (self.bits - 1)
            return levels[torch.bucketize(scaled.contiguous(), (levels[1:] + levels[:-1]) / 2)]
        return scaled.to(torch.float8_e4m3fn).float() if self.floating else scaled.round()


@dataclass(frozen=True)
class WeightRule:
    """New weights from a seed, a name and a role alone, so that it can be applied a tensor at a time."""

    seed: int | None = None  # redraw, at a scale that keeps activations near unit variance
    score_scale: float = 1.0
    input_scale: float = 1.0
    nudge: bool = False  # move each weight up or down by about one rounding step
    quantise: Quantisation | None = None
    zeroed: frozenset[str] = frozenset()  # by name
    rounded: Mapping[str, torch.dtype] = field(default_factory=dict, hash=False)  # by name

    def apply(self, name: str, role: Role, weight: Tensor, pools: Pools | None = None) -> Tensor:
        """With `pools`, large matrices of one size share most of their memory."""
        pools = pools if is_large(weight) else None
        if self.zeroed and name not in self.zeroed:
            return weight
        if self.zeroed:
            return pools.window(weight, 0.0, 0, 0) if pools else torch.zeros_like(weight)
        if self.rounded:
            return weight.to(self.rounded.get(name, weight.dtype)).to(weight.dtype)
        if self.quantise:
            return self.quantise.rounded(role, weight)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed}:{name}".encode()))
        if self.nudge and role.kind != "other":
            signs = torch.randint(2, weight.shape, generator=generator).to(weight) * 2 - 1
            return weight + weight * signs * torch.finfo(weight.dtype).eps
        if self.seed is not None and pools and role.kind in _MATRICES:
            weight = pools.window(weight, _spread(role)[1], self.seed, generator.initial_seed())
        elif self.seed is not None:
            weight = _redraw(role, weight, generator).to(weight)
        scale = {
            "attention_in": self.score_scale**0.5,
            "attention_out": self.score_scale**-0.5,
            "embedding": self.input_scale,
            "bias": self.input_scale,
        }.get(role.kind, 1.0)
        return weight if scale == 1.0 else pools.scaled(weight, scale) if pools else weight * scale


def _redraw(role: Role, weight: Tensor, generator: torch.Generator) -> Tensor:
    if role.kind == "other":
        # Its valid range is unknown, so it stays, unless it is a gate that starts out shut.
        return weight if weight.any() else torch.full_like(weight, 0.5)
    return torch.empty(weight.shape, dtype=torch.float32).normal_(*_spread(role), generator=generator)


def _spread(role: Role) -> tuple[float, float]:
    """A mean and a deviation."""
    return {
        "gain": (1.0 - role.gain_offset, 0.2),
        "bias": (0.0, 0.2),
        # Between what suits models that scale embeddings by sqrt(width) and models that do not.
        "embedding": (0.0, role.fan_in**-0.25),
    }.get(role.kind, (0.0, role.fan_in**-0.5))

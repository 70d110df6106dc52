"""LayerNorm (Ba et al. 2016) and RMSNorm (Zhang and Sennrich 2019)."""

import torch
from torch import Tensor, nn

from .spec import Spec


def at_least_float32(x: Tensor) -> Tensor:
    """Statistics and angles overflow or lose their meaning in half precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalise(x: Tensor, eps: float, *, centre: bool) -> Tensor:
    if centre:
        x = x - x.mean(-1, keepdim=True)
    return x / torch.sqrt(x.square().mean(-1, keepdim=True) + eps)


class Norm(nn.Module):
    def __init__(self, spec: Spec, width: int | None = None) -> None:
        super().__init__()
        width = width or spec.width
        self.eps, self.centre, self.gain_offset = spec.norm_eps, spec.norm == "layer", spec.gain_offset
        self.gain = nn.Parameter(torch.full([width], 1.0 - spec.gain_offset))
        self.bias = nn.Parameter(torch.zeros(width)) if self.centre and spec.norm_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.affine(self.normalise(x).to(x.dtype))

    def normalise(self, x: Tensor) -> Tensor:
        return normalise(at_least_float32(x), self.eps, centre=self.centre)

    def affine(self, x: Tensor) -> Tensor:
        x = x * (self.gain + 1 if self.gain_offset else self.gain)
        return x if self.bias is None else x + self.bias

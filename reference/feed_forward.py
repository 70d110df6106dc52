"""The position-wise network (Vaswani et al. 2017, section 3.3), its gated forms (Shazeer 2020), and experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from .norms import at_least_float32
from .spec import Activation, Spec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "glu": torch.sigmoid,
    "geglu": functional.gelu,
    "geglu_tanh": partial(functional.gelu, approximate="tanh"),
    "swiglu": functional.silu,
}


class FeedForward(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.gate = nn.Linear(spec.width, spec.inner_width, spec.ff_bias) if spec.is_gated else None
        self.up = nn.Linear(spec.width, spec.inner_width, spec.ff_bias)
        self.down = nn.Linear(spec.inner_width, spec.width, spec.ff_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))

    def activation(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.spec.activation](x)


class Experts(nn.Module):
    """The sum over experts of softmax(top k of x W) times the expert's output (Shazeer et al. 2017)."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.router = nn.Linear(spec.width, spec.experts or 1, spec.ff_bias)
        self.experts = nn.ModuleList(FeedForward(spec) for _ in range(spec.experts or 1))

    def forward(self, x: Tensor) -> Tensor:
        shares = self.shares(at_least_float32(self.router(x))).to(x.dtype)
        return (shares[..., None] * torch.stack([expert(x) for expert in self.experts], -2)).sum(-2)

    def shares(self, scores: Tensor) -> Tensor:
        best, chosen = scores.topk(self.spec.active_experts)
        shares = best.softmax(-1) if self.spec.renormalise_experts else scores.softmax(-1).gather(-1, chosen)
        return torch.zeros_like(scores).scatter(-1, chosen, shares)

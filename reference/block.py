"""One layer: its sublayers, and how they join the residual stream."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .attention import CrossAttention, SelfAttention
from .context import Context
from .feed_forward import Experts, FeedForward
from .norms import Norm
from .spec import Spec

Step = Callable[[Tensor], Tensor]


class Block(nn.Module):
    """Beside a sublayer `name` stand `name_norm`, and in a sandwich `name_output_norm`. ReZero has `name_gate`."""

    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.spec, placement = spec, spec.norm_placement
        sublayers: dict[str, nn.Module] = {"attention": SelfAttention(spec, layer)}
        if spec.cross_attention:
            sublayers["cross_attention"] = CrossAttention(spec)
        sublayers["feed_forward"] = Experts(spec) if spec.experts else FeedForward(spec)
        for name, sublayer in sublayers.items():
            self.add_module(name, sublayer)
            if placement == "rezero":
                self.register_parameter(f"{name}_gate", nn.Parameter(torch.zeros(1)))
            elif name == "attention" or not (placement == "parallel" and spec.shared_norm):
                self.add_module(f"{name}_norm", Norm(spec))
            if placement == "sandwich":
                self.add_module(f"{name}_output_norm", Norm(spec))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        sublayers = self.sublayers(context)
        if self.spec.norm_placement == "parallel":  # Wang and Komatsuzaki 2021
            shared = self.part("attention_norm")(x) if self.spec.shared_norm else None
            return sum(
                (f(self.part(f"{name}_norm")(x) if shared is None else shared) for name, f in sublayers),
                self.scale_skip(x),
            )
        for name, sublayer in sublayers:
            x = self.residual(x, sublayer, name)
        return x

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        if self.spec.norm_placement == "rezero":  # Bachlechner et al. 2020
            return self.scale_skip(x) + getattr(self, f"{name}_gate") * sublayer(x)
        norm = self.part(f"{name}_norm")
        if self.spec.norm_placement == "post":
            return norm(self.scale_skip(x) + sublayer(x))
        if self.spec.norm_placement == "sandwich":  # Ding et al. 2021
            return self.scale_skip(x) + self.part(f"{name}_output_norm")(sublayer(norm(x)))
        return self.scale_skip(x) + sublayer(norm(x))

    def scale_skip(self, x: Tensor) -> Tensor:
        """DeepNorm: Wang et al. 2022."""
        return x if self.spec.skip_scale == 1 else x * self.spec.skip_scale

    def sublayers(self, context: Context) -> list[tuple[str, Step]]:
        given: dict[str, dict[str, object]] = {"attention": {"context": context}}
        if self.spec.cross_attention:
            given["cross_attention"] = {"memory": context.memory, "memory_keep": context.memory_keep}
        given["feed_forward"] = {}
        return [(name, partial(self.part(name), **keywords)) for name, keywords in given.items()]

    def part(self, name: str) -> Step:
        return getattr(self, name)

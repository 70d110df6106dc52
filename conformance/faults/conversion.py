"""Faults in how a checkpoint's matrices were converted."""

import copy
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from ..causes import Cause
from ..reference.attention import SelfAttention
from ..reference.context import Context
from .fault import fault

Projections = dict[str, Callable[[Tensor], Tensor]]


class _OtherProjections(SelfAttention):
    def projections(self) -> Projections:
        raise NotImplementedError

    def forward(self, x: Tensor, context: Context) -> Tensor:
        other = copy.copy(self)
        vars(other).update(self.projections())
        return SelfAttention.forward(other, x, context)


@fault(Cause.TRANSPOSED, "parity.forward")
class ProjectionTransposed(_OtherProjections):
    """A square matrix is applied as [in, out], and was stored as [out, in]."""

    amount, amounts, measure = "output", ("output", "query", "key", "value"), "the {} projection"

    def projections(self) -> Projections:
        linear = getattr(self, self.amount)
        return {self.amount: lambda x: functional.linear(x, linear.weight.T, linear.bias)}


@fault(Cause.SWAPPED, "parity.forward")
class ProjectionsSwapped(_OtherProjections):
    """A fused matrix is split in another order than it was joined in."""

    amount, amounts = "key and value", ("key and value", "query and key", "query and value")
    measure = "the {} projections"

    def projections(self) -> Projections:
        first, second = self.amount.split(" and ")
        return {first: getattr(self, second), second: getattr(self, first)}

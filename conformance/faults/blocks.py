"""Faults in how a block joins its sublayers."""

from torch import Tensor

from ..causes import Cause
from ..reference.block import Block, Step
from ..reference.context import Context
from .fault import fault


@fault(Cause.NO_SKIP, "residual.identity", "residual.equation")
class NoSkip(Block):
    """The feed-forward has no skip connection."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        return sublayer(self.part(f"{name}_norm")(x)) if name == "feed_forward" else super().residual(x, sublayer, name)


@fault(Cause.SKIP_AFTER_NORM, "residual.identity", base="gpt2")
class SkipTakenAfterNorm(Block):
    """The skip connection starts at the norm's output."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        x = self.part(f"{name}_norm")(x)
        return x + sublayer(x)


@fault(Cause.SKIP_TOO_EARLY, "residual.equation")
class SkipsFromBlockInput(Block):
    """The feed-forward's output is added to the block's input, so attention's is lost."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        h = x
        for name, sublayer in self.sublayers(context):
            h = x + sublayer(self.part(f"{name}_norm")(h))
        return h


@fault(Cause.TERM_SCALED, "residual.equation", base="original")
class HalvedSublayer(Block):
    """Each sublayer's output is halved."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        return super().residual(x, lambda h: sublayer(h) / 2, name)


@fault(Cause.TERM_SCALED, "residual.identity")
class SkipAddedTwice(Block):
    """Both the sublayer's caller and the block add the skip connection."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        return x + super().residual(x, sublayer, name)


@fault(Cause.NORM_SKIPPED, "norm.applied", base="original", cross_attention=True)
class SkipsOneNorm(Block):
    """The norm after cross-attention is left out."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        return x + sublayer(x) if name == "cross_attention" else super().residual(x, sublayer, name)


@fault(Cause.NORM_SKIPPED, "norm.applied", base="gemma2")
class SkipsOutputNorms(Block):
    """A sandwich block is run as a pre-norm one."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        return x + sublayer(self.part(f"{name}_norm")(x))


@fault(Cause.NORM_ORDER, "norm.applied", base="gpt2")
class NormsAfterwards(Block):
    """A pre-norm block is run as a post-norm one."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        return self.part(f"{name}_norm")(x + sublayer(x))


@fault(Cause.NORM_ORDER, "norm.applied", base="original")
class NormsBeforehand(Block):
    """A post-norm block is run as a pre-norm one."""

    def residual(self, x: Tensor, sublayer: Step, name: str) -> Tensor:
        return x + sublayer(self.part(f"{name}_norm")(x))


@fault(Cause.STALE_STREAM, "residual.equation")
class RunsInParallel(Block):
    """The feed-forward reads the block's input."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return sum((f(self.part(f"{name}_norm")(x)) for name, f in self.sublayers(context)), x)


@fault(Cause.STALE_STREAM, "residual.equation", base="palm", shared_norm=False)
class RunsInSeries(Block):
    """A parallel block's feed-forward reads attention's result."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, sublayer in self.sublayers(context):
            x = self.residual(x, sublayer, name)
        return x

"""A decoder's residual stream, cut into stages that can each be run on any input.

A stage is a block, or one sublayer with its norm and its skip connection. The stream is what two implementations
share however they name, fuse or fold what lies between two of its points.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .errors import Unsupported
from .protocol import Adapter, Observation
from .sites import HEAD, Block, Site


class Stage(NamedTuple):
    block: Block
    sublayer: int | None  # its index; None for the whole block

    @property
    def site(self) -> Site:
        return self.block.site if self.sublayer is None else self.block.sublayers[self.sublayer].exit

    @property
    def others(self) -> list[Site]:
        """The sublayers that are silenced for it to run alone."""
        return [each.exit for index, each in enumerate(self.block.sublayers) if self.sublayer not in (None, index)]


class Stream:
    def __init__(self, adapter: Adapter, split: Sequence[bool], x: Tensor, memory: Tensor | None = None) -> None:
        """`split` says, for each block, whether its sublayers are stages."""
        self.adapter, self.x, self.memory = adapter, x, memory
        self.stages = stages_of(adapter.structure().blocks, split)

    def follow(self) -> list[Tensor]:
        """The stream before each stage, and after the last."""
        blocks = list(dict.fromkeys(stage.block.site for stage in self.stages))
        seen = self._observe(blocks, {}, [])
        points = {at: seen[stage.block.site].input for at, stage in enumerate(self.stages) if not stage.sublayer}
        for turn in self._turns():
            if inner := [at for at in turn if at + 1 < len(self.stages) and self.stages[at + 1].sublayer]:
                points |= {at + 1: after for at, after in self._run(inner, points).items()}
        return [*(points[at] for at in range(len(self.stages))), seen[blocks[-1]].output]

    def isolate(self, points: Sequence[Tensor]) -> list[Tensor]:
        """Its own embedding, and what each stage makes of the point before it."""
        outputs: dict[int, Tensor] = {}
        for turn in self._turns():
            outputs |= self._run(turn, dict(enumerate(points)))
        first = self.stages[0].block.site
        return [self._observe([first], {}, [])[first].input, *(outputs[at] for at in range(len(self.stages)))]

    def head(self, last: Tensor) -> Tensor:
        """The output for this end of the stream, which passes through the last block with every sublayer silenced."""
        block = self.stages[-1].block
        return self._observe([HEAD], {block.site: last}, [each.exit for each in block.sublayers])[HEAD].output

    def _turns(self) -> list[list[int]]:
        """One pass runs a stage of every block."""
        indices = [stage.sublayer or 0 for stage in self.stages]
        return [[at for at, index in enumerate(indices) if index == turn] for turn in range(max(indices) + 1)]

    def _run(self, turn: list[int], points: dict[int, Tensor]) -> dict[int, Tensor]:
        feed = {self.stages[at].block.site: points[at] for at in turn}
        seen = self._observe(list(feed), feed, [site for at in turn for site in self.stages[at].others])
        return {at: seen[self.stages[at].block.site].output for at in turn}

    def _observe(self, sites: list[Site], feed: dict[Site, Tensor], silence: list[Site]) -> dict[Site, Observation]:
        dtype = self.adapter.traits.dtype
        x, memory = (
            each.to(dtype if each.is_floating_point() else each.dtype, copy=True) if each is not None else None
            for each in (self.x, self.memory)
        )
        assert x is not None
        feed = {site: each.to(dtype) for site, each in feed.items()}
        seen = self.adapter.fresh().observe(x, sites, memory=memory, feed=feed, silence=silence)
        if missing := [site for site in sites if site not in seen]:
            raise Unsupported(f"{self.adapter.traits.name} does not show its {missing[0]}.")
        return seen


def stages_of(blocks: Sequence[Block], split: Sequence[bool]) -> list[Stage]:
    return [
        Stage(block, index)
        for block, is_split in zip(blocks, split, strict=True)
        for index in (range(len(block.sublayers)) if is_split else [None])
    ]


def only_adds(block: Block) -> bool:
    """Whether the stream passes unchanged through it once its sublayers are silenced."""
    return bool(block.sublayers) and not (block.opaque or block.learned_skip or any(n.replaces for n in block.norms))


def is_a_chain(block: Block) -> bool:
    """Whether each sublayer, run alone, gets and gives the very stream that it does in a whole pass."""
    in_turn = list(block.steps[::2]) == block.norms and list(block.steps[1::2]) == block.sublayers
    return only_adds(block) and in_turn and not any(norm.parallel for norm in block.norms)

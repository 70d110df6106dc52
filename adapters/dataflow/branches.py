"""Sublayers: what leaves the residual stream through a projection and comes back to it.

A skip connection is the thing under test, so a sublayer that lacks one is found too.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..sites import SiteKind
from .attention import is_attention_product, kind_of
from .nodes import RESHAPING, SCALING, Flow, Node, in_order, upstream
from .norms import FoundNorm


@dataclass(frozen=True, eq=False)
class Branch:
    reads: Node
    exit: Node
    join: Node | None  # adds it to the stream
    inside: tuple[Node, ...]
    kind: SiteKind


class BranchFinder:
    def __init__(self, flow: Flow, norms: Sequence[FoundNorm], output: Node) -> None:
        self.flow, self.norm_outputs = flow, {norm.output for norm in norms}
        self.used = flow.between([], output)
        self.cuts: set[Node] = set()  # the values that all paths pass through
        cut: Node | None = output
        while cut:
            self.cuts.add(cut)
            cut = flow.dominator(cut)
        self.stream: set[Node] = set()
        self.joins: dict[Node, Node] = {}  # with the operand that is not of the stream
        for node in self.used:
            self._place(node)
        widths = Counter(node.width for node in self.joins or self.used[:1])
        self.width = widths.most_common(1)[0][0]

    def _place(self, node: Node) -> None:
        sources = self.flow.sources[node]
        off = [source for source in sources if source not in self.stream]
        if node.op in ("add", "sub") and len(sources) == 2 and len(off) == 1:
            self.joins[node] = off[0]
        elif node.op == "add" and len(off) == 2 and node in self.cuts and len(list(self._terms(node))) > 1:
            self.joins[node] = node  # parallel sublayers with no skip connection
        if node in self.cuts or node in self.joins or not (off or node.matrices or is_attention_product(node)):
            self.stream.add(node)

    def branches(self) -> list[Branch]:
        joined = [self._branch(end, join) for join, operand in self.joins.items() for end in self._terms(operand)]
        found = sorted([*joined, *self._skipless(joined)], key=lambda branch: branch.exit.index)
        # A feed-forward with no skip that belongs to no attention is the decoder's own way in or out.
        return [
            branch
            for before, branch in zip([None, *found], found, strict=False)
            if branch.join
            or branch.kind != "feed-forward"
            or (before and (before.kind != "feed-forward" or branch is not found[-1]))
        ]

    def _terms(self, operand: Node) -> Iterator[Node]:
        """The ends of the sublayers in one operand, from before they are scaled or added to one another."""
        end = node = operand
        while node not in self.norm_outputs and len(self.flow.sources[node]) == 1 and not node.matrices:
            by_constant = len(node.parents) == 1 or self.flow.constant_of(node) is not None
            scales = node.op == "neg" or (node.op in SCALING and by_constant)
            if not scales and node.op not in RESHAPING:
                break
            node = self.flow.sources[node][0]
            end = node if scales else end
        terms = self.flow.sources[node]
        if node.op == "add" and len(terms) == 2 and node not in self.norm_outputs:
            first, second = (self.flow.between(self.stream, term) for term in terms)
            if set(first).isdisjoint(second) and kind_of(first) != kind_of(second):
                for term in terms:
                    yield from self._terms(term)
                return
        yield end

    def _branch(self, end: Node, join: Node | None, start: Node | None = None) -> Branch:
        own = self.flow.between([start] if start else self.stream, end)
        reads = {source for node in own for source in self.flow.sources[node]} - set(own)
        from_memory = upstream([end], reads, through_projections=True) - reads
        inside = tuple(in_order(node for node in from_memory if node.active and node.parents))
        read = in_order(reads)[-1]
        while read not in self.cuts and read not in self.joins and read not in self.norm_outputs:
            if (earlier := self.flow.dominator(read)) is None:  # past any choice or shift of tokens
                break
            read = earlier
        return Branch(self.flow.unshaped(read), end, join, inside, kind_of(inside))

    def _skipless(self, joined: list[Branch]) -> Iterator[Branch]:
        """Projections in a row that all paths pass through, and that come back to the stream's width."""
        claimed = {node for branch in joined for node in branch.inside}
        start: Node | None = None
        mixes = False
        for node in self.used:
            if node in self.joins:
                end = self.flow.dominator(node)
                if start and end and any(map(is_attention_product, self.flow.between([start], end))):
                    yield self._branch(self.flow.unshaped(end), None, start)  # it has no output projection
                start, mixes = None, False
            elif node in claimed or not self.flow.sources[node]:
                continue
            elif node.matrices and start is None:
                start = self.flow.sources[node][0]
                while start not in self.cuts and self.flow.sources[start]:
                    start = self.flow.sources[start][0]
            elif start and node in self.norm_outputs and node in self.cuts and not mixes:
                start = None  # a lone projection, into the stream's width
            elif start and node.matrices and mixes and node in self.cuts and node.width == self.width:
                yield self._branch(self.flow.unshaped(self._with_bias(node)), None, start)
                start, mixes = None, False
            elif start and not node.matrices and node.op not in RESHAPING | {"add", "rescale"}:
                mixes = True

    def _with_bias(self, node: Node) -> Node:
        while len(readers := self.flow.readers[node]) == 1 and (
            readers[0].op in RESHAPING or (readers[0].op in ("add", "rescale") and self.flow.constant_of(readers[0]))
        ):
            node = readers[0]
        return node

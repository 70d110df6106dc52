"""One pass as a graph of values. Operators go by torch's names, whatever ran them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

RESHAPING = {"view", "unsafe_view", "clone", "copy", "to_copy"}
SCALING = {"mul", "div"}


@dataclass(eq=False)
class Node:
    """A value, and the operator that made it."""

    index: int
    op: str
    parents: tuple["Node", ...] = ()
    active: bool = False  # depends on the input
    from_memory: bool = False
    parameters: frozenset[str] = frozenset()  # those it is made from, if it is not active
    matrices: frozenset[str] = frozenset()  # those it applies to the input, if it is a projection
    width: int = 0  # of its last axis; 0 unless it holds real numbers
    name: str = ""
    summed: int = 0  # the size of the axis that a batched product sums over, where that is known


def upstream(
    starts: Iterable[Node | None],
    stop: Collection[Node | None] = (),
    *,
    since: int = -1,
    through_projections: bool = False,
) -> set[Node]:
    """Every value that reaches `starts` with no projection on the way, looking no further than `stop`."""
    found: set[Node] = set()
    pending = [node for node in starts if node]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            if not (node in stop or (node.matrices and not through_projections) or node.index < since):
                pending += node.parents
    return found


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.index)


class Flow:
    """The hidden states that the input turns into, which leaves out masks, indices and the memory's own values."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.sources: dict[Node, list[Node]] = {}
        self.readers: dict[Node, list[Node]] = {}
        self._dominators: dict[Node, Node | None] = {}
        for node in nodes:
            sources = list(dict.fromkeys(parent for parent in node.parents if parent in self.sources))
            if node.width and (sources or (node.active and node.op in ("embedding", "input"))):
                self.sources[node], self.readers[node] = sources, []
                meeting = sources[0] if sources else None
                for source in sources[1:]:
                    meeting = self._meeting(meeting, source)
                self._dominators[node] = meeting
                for source in sources:
                    self.readers[source].append(node)

    def dominator(self, node: Node) -> Node | None:
        """The latest value that every path to `node` passes through."""
        return self._dominators[node]

    def _meeting(self, first: Node | None, second: Node | None) -> Node | None:
        while first and second and first is not second:
            if first.index > second.index:
                first = self._dominators[first]
            else:
                second = self._dominators[second]
        return first if first is second else None

    def between(self, starts: Collection[Node], end: Node) -> list[Node]:
        """What is computed from the input after `starts`, on the way to `end`."""
        found, pending = set(), [end]
        while pending:
            node = pending.pop()
            if node not in found and node not in starts:
                found.add(node)
                pending += self.sources[node]
        return in_order(found)

    def unshaped(self, node: Node) -> Node:
        """The same numbers, before any change of shape or dtype."""
        while node.op in RESHAPING and len(self.sources[node]) == 1:
            node = self.sources[node][0]
        return node

    def constant_of(self, node: Node) -> Node | None:
        """The other operand, where hidden states meet one value that does not come from the input."""
        others = [parent for parent in node.parents if not parent.active]
        return others[0] if len(others) == 1 and len(node.parents) == 2 else None

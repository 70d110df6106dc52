"""What each of a graph's weights does, so that it can be redrawn."""

from collections.abc import Iterator, Sequence

from ..dataflow.attention import score_roles
from ..dataflow.branches import Branch
from ..dataflow.nodes import Flow, Node
from ..dataflow.norms import FoundNorm
from ..weights import Role
from .trace import GraphTrace


def weight_uses(
    trace: GraphTrace, flow: Flow, norms: Sequence[FoundNorm], branches: Sequence[Branch]
) -> Iterator[tuple[str, Role]]:
    """A weight comes once for each use. Position tables that rotate, and masks, never come."""
    scores = {name: kind for branch in branches for name, kind in score_roles(branch.inside).items()}
    for node in trace.nodes.values():
        constant = flow.constant_of(node) if node in flow.sources else None
        if node.matrices:
            x = next(parent for parent in node.parents if parent.active)
            in_columns = x is not node.parents[0] and trace.graph.makers[node.name].op_type == "MatMul"
            fan_in = trace.shapes[x.name][-2:][0] if in_columns else x.width
            if node.op != "convolution":
                yield from ((name, Role(scores.get(name, "matrix"), fan_in)) for name in node.matrices)
            yield from (
                use for bias in node.parents[2:3] if node.op == "bmm" for use in _sole(trace, bias, Role("bias"))
            )
        elif node.op == "embedding" and node in flow.sources:
            yield from _sole(trace, node.parents[0], Role("embedding", node.width), axes=2)
        elif node.op == "add" and constant:
            source = flow.unshaped(flow.sources[node][0])
            if source.matrices:
                yield from _sole(trace, constant, Role("bias"))
            elif source.op == "embedding" and constant.width == node.width:
                yield from _sole(trace, constant, Role("embedding", node.width), axes=2)
    for branch in branches:
        for node in flow.readers[branch.exit]:
            if node.op == "mul" and (gate := flow.constant_of(node)):
                yield from ((name, Role("other")) for name in gate.parameters)
    for norm in norms:
        if norm.gain:
            adds_one = "add" in (norm.gain.op, *(parent.op for parent in norm.gain.parents))
            yield from _sole(trace, norm.gain, Role("gain", gain_offset=float(adds_one)))
        if norm.bias:
            yield from _sole(trace, norm.bias, Role("bias"))


def _sole(trace: GraphTrace, node: Node, role: Role, axes: int = 1) -> Iterator[tuple[str, Role]]:
    """The one weight that a value is made from, if it has that many axes of any size."""
    for name in node.parameters if len(node.parameters) == 1 else ():
        if sum(size > 1 for size in trace.shapes[name]) == axes:
            yield name, role
